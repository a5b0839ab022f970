"""OpenDocument's texts, sheets and slides."""

import posixpath
import re
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Any

from docling.backend.opendocument_backend import OdpDocumentBackend, OdsDocumentBackend, OdtDocumentBackend
from docling.datamodel.backend_options import OdsBackendOptions
from docling_core.types import doc as tree
from lxml import etree

from service.ingestion.readers.converter import Writer, convert
from service.ingestion.readers.markdown import Converted
from service.ingestion.readers.opendocument_numbers import without_marks, write_numbers
from service.ingestion.readers.packages import repack
from service.ingestion.readers.records import UnreadableError
from service.ingestion.readers.word_numbers import attribute

_BACKENDS = {"odt": OdtDocumentBackend, "ods": OdsDocumentBackend, "odp": OdpDocumentBackend}
_UNTITLED = "\ufdda"  # a slide without a title gets its name as one, such as "page2"
_REPEATED = re.compile(r"number-(rows|columns)-repeated$")
_BY_PERCENT = re.compile(rb'(?<=text-position=")(-?)[\d.]*[1-9][\d.]*%')  # the converter knows only "super" and "sub"
_PARSER = etree.XMLParser(resolve_entities=False, huge_tree=True)


def read_opendocument(file: Path, kind: str) -> Converted:
    parts: dict[str, bytes] = {}

    def note(name: str, content: bytes, _: Collection[str]) -> bytes:
        if name == "styles.xml" or name.endswith("/content.xml"):
            parts[name] = content
        return b""

    repack(file, kind, note)
    document = convert(repack(file, kind, partial(_rewrite, parts)), kind, _BACKENDS[kind])
    writer = Writer(document, with_notes=kind == "odp", with_scripts=True)
    if kind == "odp":
        slides = (without_marks(writer.text(child.resolve(document))) for child in document.body.children)
        return Converted.of_pages(slide.removeprefix(f"# {_UNTITLED}") for slide in slides)
    for group in document.groups:
        if group.name.startswith("sheet: "):
            group.label = tree.GroupLabel.SHEET
    return Converted(Converted.of_pages([without_marks(writer.text(document.body))]).text)


def _rewrite(parts: dict[str, bytes], name: str, content: bytes, _: Collection[str]) -> bytes:
    """`parts` has the styles, and the content of each object within the file."""
    if name == "META-INF/manifest.xml" and b"encryption-data" in content:
        raise UnreadableError("is encrypted; save a copy without a password")
    if name in ("content.xml", "styles.xml"):
        content = _BY_PERCENT.sub(lambda found: b"sub" if found[1] else b"super", content)
    if name != "content.xml":
        return content
    root = etree.fromstring(content, _PARSER)
    etree.strip_elements(root, "{*}image", "{*}tracked-changes", with_tail=False)
    _write_formulas(root, parts)
    _move_text_boxes(root)
    write_numbers(root, etree.fromstring(parts.get("styles.xml", b"<none/>"), _PARSER))
    for annotation in root.findall(".//{*}table-cell/{*}annotation"):
        annotation.getparent().remove(annotation)
    for page in root.iterfind("{*}body/{*}presentation/{*}page"):
        page.set(f"{{{etree.QName(page).namespace}}}name", _UNTITLED)
    for number, note in enumerate(root.iter("{*}note"), 1):
        note.tail = f"[^{number}]{note.tail or ''}"
        for paragraph in note.findall("{*}note-body//{*}p")[:1]:
            paragraph.text = f"[^{number}]: {paragraph.text or ''}"
    most = OdsBackendOptions().max_repeated_cells
    if _repeated_cells(root) > most:  # the converter would leave some out
        raise UnreadableError(f"repeats over {most:,} cells; split it")
    return bytes(etree.tostring(root, encoding="utf-8", xml_declaration=True))


def _write_formulas(root: Any, parts: dict[str, bytes]) -> None:
    for embedded in root.findall(".//{*}frame/{*}object"):
        name = posixpath.normpath(posixpath.join(attribute(embedded, "href") or "", "content.xml"))
        if b"Math/MathML" not in parts.get(name, b"")[:500]:
            continue
        formula = etree.fromstring(parts[name], _PARSER)
        if etree.QName(formula).localname != "math":  # a chart declares every namespace
            continue
        from service.ingestion.readers.webpage import read_page  # slow to import

        for element in formula.iter("{*}*"):
            element.tag = etree.QName(element).localname
        frame = embedded.getparent()
        frame.tail = read_page(etree.tostring(formula, encoding="unicode")).text + (frame.tail or "")
        frame.remove(embedded)


def _move_text_boxes(root: Any) -> None:
    """A text's go behind the paragraph that they are tied to. The converter would run them into it, or drop them."""
    for body in root.iterfind("{*}body/{*}text"):
        for box in reversed(list(body.iter("{*}text-box", "{*}custom-shape"))):
            anchor = next(box.iterancestors("{*}p", "{*}h"), None)
            if anchor is None:
                anchor = next((outer for outer in box.iterancestors() if outer.getparent() is body), box)
            for block in reversed(list(box.iterchildren("{*}p", "{*}h", "{*}list", "{*}table"))):
                anchor.addnext(block)


def _repeated_cells(root: Any) -> int:
    """Up to each row's last cell with content."""
    count = 0
    for row in root.iter("{*}table-row"):
        cells = list(row)
        while cells and not len(cells[-1]):
            cells.pop()
        count += _repeats(row) * sum(map(_repeats, cells)) - len(cells)
    return count


def _repeats(element: Any) -> int:
    return next((int(value) for name, value in element.items() if _REPEATED.search(name)), 1)
