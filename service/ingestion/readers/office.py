"""Word, PowerPoint and Excel files. What the converter would flatten is first written into their text."""

import posixpath
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from pkgutil import resolve_name
from typing import Any
from urllib.parse import unquote

from lxml import etree

from service.ingestion.readers.charts import label_values
from service.ingestion.readers.converter import Writer, convert
from service.ingestion.readers.markdown import Converted
from service.ingestion.readers.number_formats import BUILT_IN, REGIONAL, shown
from service.ingestion.readers.packages import repack
from service.ingestion.readers.scripts import LOWERED, RAISED, STRUCK, spelled, within
from service.ingestion.readers.word_numbers import Numbering, attribute

_BACKENDS = {
    "docx": "docling.backend.msword_backend:MsWordDocumentBackend",
    "pptx": "service.ingestion.readers.slides:SlideBackend",
    "xlsx": "docling.backend.msexcel_backend:MsExcelDocumentBackend",
}
_SCRIPTS = {"superscript": RAISED, "subscript": LOWERED}
_OFF = ("0", "false", "off", "noStrike")
_SHIFTED_CHARACTERS = 4  # a longer run that is moved off the line is layout
_LONGEST_FORMAT = 255  # as in Excel
_NOTES = {"footnote": "", "endnote": "e"}
_DOCUMENT = re.compile(r"word/document\d*\.xml")
_CHART = re.compile(r"(word|ppt)/charts/chart\d*\.xml")
_REWRITTEN = re.compile(
    r"(word/(document\d*|footnotes|endnotes)|ppt/(notesS|s)lides/[^/]+|xl/(sharedStrings|styles|(worksheets|drawings)/[^/]+))"
    r"\.xml|.*\.rels"
)
_PARSER = etree.XMLParser(resolve_entities=False, huge_tree=True)


def read_office(file: Path, kind: str, warnings: list[str]) -> Converted:
    styles = _Styles()
    repack(file, kind, styles.note)
    document = convert(repack(file, kind, styles.rewrite), kind, resolve_name(_BACKENDS[kind]))
    if styles.unsaved_formulas:
        warnings.append("has formulas without saved results, which are read as empty; open it and save it again")
    writer = Writer(document, with_notes=kind == "pptx")
    if kind != "pptx":
        return Converted(spelled(writer.text(document.body)))
    groups = (child.resolve(document) for child in document.body.children)
    return Converted.of_pages(writer.text(group) for group in groups if getattr(group, "name", "").startswith("slide"))


def _marks(properties: Iterable[Any]) -> list[str]:
    """For a run's properties or a font. Word and Excel give them as children, and PowerPoint as attributes."""
    found: dict[str, str | None] = {}
    for own in properties:
        for child in own.iterchildren("{*}vertAlign"):
            found["script"] = _SCRIPTS.get(attribute(child) or "")
        for child in own.iterchildren("{*}strike", "{*}dstrike"):
            found[child.tag] = None if attribute(child) in _OFF else STRUCK
        baseline = own.get("baseline", "0").rstrip("%")
        if baseline.strip("-0."):  # it is not zero
            found["script"] = LOWERED if baseline.startswith("-") else RAISED
        if own.get("strike", "0") not in _OFF:
            found["strike"] = STRUCK
    return sorted(set(filter(None, found.values())))


def _remove_broken_links(root: Any, name: str, members: Collection[str]) -> None:
    """Those to members that the package lacks, as it now does its pictures."""
    folder = posixpath.dirname(posixpath.dirname(name))
    for link in list(root.iter("{*}Relationship")):
        target = posixpath.normpath(posixpath.join("/", folder, link.get("Target", ""))).lstrip("/")
        if link.get("TargetMode") != "External" and target not in members and unquote(target) not in members:
            root.remove(link)


class _Styles:
    """The styles that raise, lower or strike text, number formats, and the notes' numbers as a reader sees them."""

    def __init__(self) -> None:
        self._character: dict[str | None, list[Any]] = {}
        self._struck_cells: set[str] = set()
        self._number_formats: dict[str, str] = {}
        self._codes: dict[str, str] = {}
        self._word_parts: dict[str, Any] = {}
        self.unsaved_formulas = False
        self._numbers: dict[str, dict[str | None, int]] = {kind: {} for kind in _NOTES}

    def note(self, name: str, content: bytes, _: Collection[str]) -> bytes:
        """The first pass over the members. It gathers what `rewrite` needs to know of the others."""
        if name == "word/numbering.xml":
            self._word_parts["numbering"] = etree.fromstring(content, _PARSER)
        elif name == "word/styles.xml":
            self._word_parts["styles"] = etree.fromstring(content, _PARSER)
            styles = self._word_parts["styles"].iterchildren("{*}style")
            self._character = {attribute(style, "styleId"): style.findall("{*}rPr") for style in styles}
        elif name == "xl/styles.xml":
            root = etree.fromstring(content, _PARSER)
            fonts = {str(n) for n, font in enumerate(root.iterfind("{*}fonts/{*}font")) if STRUCK in _marks([font])}
            formats = list(enumerate(root.iterfind("{*}cellXfs/{*}xf")))
            codes = {one.get("numFmtId"): one.get("formatCode", "") for one in root.iterfind("{*}numFmts/{*}numFmt")}
            self._codes = codes = BUILT_IN | codes
            self._number_formats = {str(n): codes.get(own.get("numFmtId"), "")[:_LONGEST_FORMAT] for n, own in formats}
            self._struck_cells = {str(n) for n, own in formats if own.get("fontId") in fonts}
        elif _DOCUMENT.fullmatch(name) and b"noteReference" in content:
            root = etree.fromstring(content, _PARSER)
            for kind in _NOTES:
                ids = dict.fromkeys(attribute(one, "id") for one in root.iter(f"{{*}}{kind}Reference"))
                self._numbers[kind] = {own: number for number, own in enumerate(ids, 1)}
        return b""

    def rewrite(self, name: str, content: bytes, members: Collection[str]) -> bytes:
        if not (_REWRITTEN.fullmatch(name) or _CHART.fullmatch(name)):
            return content
        root = etree.fromstring(content, _PARSER)
        if _CHART.fullmatch(name):
            label_values(root)
        for style in root.iterfind("{*}cellXfs/{*}xf"):
            if style.get("numFmtId") in REGIONAL.keys() - self._codes.keys():
                style.set("numFmtId", REGIONAL[style.get("numFmtId")])
        _remove_broken_links(root, name, members)
        etree.strip_elements(root, "{*}pic", "{*}moveFrom", with_tail=False)
        if name.startswith("xl/"):
            etree.strip_elements(root, "{*}blipFill", with_tail=False)
        if _DOCUMENT.fullmatch(name) and len(self._word_parts) == 2:
            Numbering(self._word_parts["numbering"], self._word_parts["styles"]).write_out(root)
        for control in root.iterfind(".//{*}p/{*}sdt"):
            if control.find("{*}sdtPr/{*}checkbox") is None:
                control[:] = control.findall("{*}sdtContent/*")
                control.tag = "unwrapped"
        etree.strip_tags(root, "unwrapped", "{*}moveTo", "{*}customXml", "{*}dir", "{*}bdo")
        if name.startswith("xl/"):
            for cell in root.iter("{*}c"):
                self._rewrite_cell(cell)
        for run in root.iter("{*}r"):
            self._mark(run)
        self._write_note_numbers(root)
        return bytes(etree.tostring(root, encoding="utf-8", xml_declaration=True))

    def _write_note_numbers(self, root: Any) -> None:
        """[^1] where a note is referred to, and [^1]: where it starts."""
        for kind, prefix in _NOTES.items():
            for one in list(root.iter(f"{{*}}{kind}Reference", f"{{*}}{kind}Ref")):
                note = next(one.iterancestors(f"{{*}}{kind}"), None)
                number = self._numbers[kind].get(attribute(one if note is None else note, "id"), "")
                one.tag = f"{{{etree.QName(one).namespace}}}t"
                one.text = f"[^{prefix}{number}]" if note is None else f"[^{prefix}{number}]:"
                one.attrib.clear()

    def _rewrite_cell(self, cell: Any) -> None:
        value = cell.findtext("{*}v")
        style = cell.get("s", "0")
        is_number = cell.get("t", "n") == "n"
        code = self._number_formats.get(style)
        if style in self._struck_cells:  # as text, a number or a date would lose its format
            cell[:] = []
        elif is_number and not value:
            if cell.find("{*}f") is not None:
                self.unsaved_formulas = True
        elif is_number and code:
            text = shown(value, code)
            if text:
                cell.set("t", "str")
                cell.find("{*}v").text = text

    def _mark(self, run: Any) -> None:
        named = [own for style in run.iterfind("{*}rPr/{*}rStyle") for own in self._character.get(attribute(style), ())]
        found = _marks([*named, *run.iterchildren("{*}rPr")])
        if not found and len("".join(run.itertext())) <= _SHIFTED_CHARACTERS:
            shifts = (attribute(one) or "0" for one in run.iterfind("{*}rPr/{*}position"))
            found = [LOWERED if shift.startswith("-") else RAISED for shift in shifts if shift.lstrip("-") not in "012"]
        for marks in found:
            for text in run.iterchildren("{*}t"):
                text.text = within(text.text or "", marks)
