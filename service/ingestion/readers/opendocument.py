"""OpenDocument's texts, sheets and slides."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from docling.backend.opendocument_backend import OdpDocumentBackend, OdsDocumentBackend, OdtDocumentBackend
from docling.datamodel.backend_options import OdsBackendOptions
from docling_core.types import doc as tree
from lxml import etree

from service.ingestion.readers.converter import Writer, convert
from service.ingestion.readers.markdown import Converted
from service.ingestion.readers.packages import repack
from service.ingestion.readers.records import UnreadableError

_BACKENDS = {"odt": OdtDocumentBackend, "ods": OdsDocumentBackend, "odp": OdpDocumentBackend}
_UNTITLED = "\ufdda"  # a slide without a title gets its name as one, such as "page2"
_REPEATED = re.compile(r"number-(rows|columns)-repeated$")
_PARSER = etree.XMLParser(resolve_entities=False, huge_tree=True)


def read_opendocument(file: Path, kind: str) -> Converted:
    document = convert(repack(file, kind, _rewrite), kind, _BACKENDS[kind])
    writer = Writer(document, with_notes=kind == "odp", with_scripts=True)
    if kind == "odp":
        slides = (writer.text(child.resolve(document)) for child in document.body.children)
        return Converted.of_pages(slide.removeprefix(f"# {_UNTITLED}") for slide in slides)
    for group in document.groups:
        if group.name.startswith("sheet: "):
            group.label = tree.GroupLabel.SHEET
    return Converted(Converted.of_pages([writer.text(document.body)]).text)


def _rewrite(name: str, content: bytes, _: Collection[str]) -> bytes:
    if name == "META-INF/manifest.xml" and b"encryption-data" in content:
        raise UnreadableError("is encrypted; save a copy without a password")
    if name != "content.xml":
        return content
    root = etree.fromstring(content, _PARSER)
    etree.strip_elements(root, "{*}image", "{*}tracked-changes", with_tail=False)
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
