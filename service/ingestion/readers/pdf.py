"""The text of a PDF file, from PDFium's characters and their places."""

import ctypes
import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from itertools import groupby
from pathlib import Path
from typing import Any

import pypdfium2 as pdfium
import pypdfium2.raw as api

from service.ingestion.readers import ocr
from service.ingestion.readers.markdown import Converted
from service.ingestion.readers.page_layout import Block, Box, Glyph, blocks_of
from service.ingestion.readers.page_tables import is_right_to_left
from service.ingestion.readers.page_text import pages_named, written
from service.ingestion.readers.records import UnreadableError
from service.ingestion.readers.scan_layout import blocks_of_scan, has_lost_text

_THICKEST_RULE = 5  # points. PDFium counts a stroke's width on both sides.
_UNKNOWN = "\ufffd"
_MARGIN = 0.15  # of a page's height, at each end
_FEW_CHARACTERS = 40  # between the margins, on a scan
_NO_TEXT = "has no text on {}"
_LITTLE_TEXT = "has a picture with next to no text on {}"
_MOST_SCALE = 300 / 72  # a small page is drawn at 300 dpi
_SPELLED = {
    **{code: unicodedata.normalize("NFKC", chr(code)) for code in range(0xFB00, 0xFB07)},  # ligatures
    **{0xF02B: "+", 0xF02D: "\u2212", 0xF0B0: "°", 0xF0B1: "±", 0xF0B7: "•"},  # the Symbol font's, in the private range
    **{0: _UNKNOWN, 2: "-", 0xFFFE: "-", 0xAD: "-"},  # PDFium has codes of its own for a hyphen at a line's end
}
_NO_TITLE = re.compile(
    r"(?i)(sheet|slide|page|book|document|presentation)? ?\d{0,3}|powerpoint presentation|untitled.*|\(anonymous\)"
    r"|.*\.(docx?|pptx?|xlsx?|odt|rtf|pdf|dvi|tex|txt|html?|indd)"
)
_LIGATURE_IN_ORDER = re.compile("\u0644[\u0622\u0623\u0625\u0627]|\u0627\u0644\u0644\u0647")  # lam-alef, and Allah


def read_pdf(file: Path, warnings: list[str]) -> Converted:
    with file.open("rb") as raw:
        try:
            with closing(pdfium.PdfDocument(raw)) as document:
                document.init_forms()
                title = " ".join(document.get_metadata_value("Title").split())
                pages: list[list[Block]] = []
                flaws: list[str] = []
                for index in range(len(document)):
                    blocks, flaw = _read_page(document, index, pages[-1] if pages else [])
                    pages.append(blocks)
                    flaws.append(flaw)
                for index in _scans(flaws):
                    pages[index], flaws[index] = _read_scan(document, index, pages[index])
        except pdfium.PdfiumError as error:
            if error.err_code in (api.FPDF_ERR_PASSWORD, api.FPDF_ERR_SECURITY):
                raise UnreadableError("is encrypted; save a copy without the password") from error
            raise UnreadableError(f"is damaged or is not a PDF file ({error})") from error
    advice = "; OCR finds none either" if ocr.is_installed() else f"; if that is a scan, it needs {ocr.EXTRA}"
    if not any(pages):
        raise UnreadableError(f"has no text{advice}")
    numbers = defaultdict[str, list[int]](list)
    for number, flaw in enumerate(flaws, 1):
        if flaw:
            numbers[flaw + advice if flaw in (_NO_TEXT, _LITTLE_TEXT) else flaw].append(number)
    warnings += [flaw.format(pages_named(own)) for flaw, own in numbers.items()]
    return Converted.of_pages(written(pages), None if _NO_TITLE.fullmatch(title) else title)


def _scans(flaws: list[str]) -> list[int]:
    """The pages that go through OCR."""
    indexes = [index for index, flaw in enumerate(flaws) if flaw in (_NO_TEXT, _LITTLE_TEXT) and ocr.is_installed()]
    if len(indexes) > ocr.MAX_PAGES:
        raise UnreadableError(f"has over {ocr.MAX_PAGES:,} scanned pages; split it")
    return indexes


def _read_scan(document: Any, index: int, typed: list[Block]) -> tuple[list[Block], str]:
    """As `_read_page`. `typed` is what the page has as text, such as a stamp, which stays even if OCR misreads it."""
    with closing(document[index]) as page:
        scale = min(_MOST_SCALE, ocr.scale_for(*page.get_size()))
        picture = page.render(scale=scale).to_pil()
    darkest, lightest = picture.convert("L").getextrema()
    pieces = ocr.pieces_in(picture) if darkest < lightest else []
    blocks = blocks_of_scan(pieces)
    found = _letters("".join(block.text for block in blocks))
    if len(found) <= len(_letters("".join(block.text for block in typed))):
        blocks = typed
    else:
        blocks += [block for block in typed if _letters(block.text) not in found]
    if has_lost_text(pieces):
        return blocks, ocr.UNSURE
    return blocks, "" if blocks else _NO_TEXT


def _letters(text: str) -> str:
    return "".join(filter(str.isalnum, text))


def _read_page(document: Any, index: int, before: list[Block]) -> tuple[list[Block], str]:
    """Its text, and a warning with a place for the pages that it is about, if any."""
    with closing(document[index]) as page, closing(page.get_textpage()) as text:
        paths = (Box(*one.get_bounds()) for one in page.get_objects([api.FPDF_PAGEOBJ_PATH], max_depth=1))
        rules = [box for box in paths if box.top - box.bottom < _THICKEST_RULE]
        values = []
        for kind, box, value in _annotations(document, page):
            if kind == api.FPDF_ANNOT_STRIKEOUT:
                rules.append(box)
            elif value.strip():
                values.append((box, " ".join(value.split())))
        glyphs = list(_glyphs(text))
        blocks = blocks_of(_in_logical_order(glyphs), rules, values, before)
        if not blocks:
            return blocks, _NO_TEXT
        if _is_picture(page, text):
            return blocks, _LITTLE_TEXT
        if any(_UNKNOWN in glyph.text or glyph.is_guessed for glyph in glyphs):
            return blocks, "has characters on {} that its fonts give no meaning; check them, or run OCR on it"
        return blocks, ""


def _is_picture(page: Any, text: Any) -> bool:
    """Whether pictures cover half of it, and its text is little more than a header or a footer."""
    left, bottom, right, top = page.get_bbox()
    margin = _MARGIN * (top - bottom)
    if len("".join(text.get_text_bounded(left, bottom + margin, right, top - margin).split())) >= _FEW_CHARACTERS:
        return False
    return 2 * sum(map(_area, page.get_objects([api.FPDF_PAGEOBJ_IMAGE]))) > float((right - left) * (top - bottom))


def _area(picture: Any) -> float:
    """On the page. Stamping a scan often wraps it in a form, which has a scale of its own."""
    area = 1.0
    while picture is not None:
        matrix = picture.get_matrix()
        area *= abs(matrix.a * matrix.d - matrix.b * matrix.c)
        picture = picture.container
    return area


def _in_logical_order(glyphs: Iterable[Glyph]) -> Iterator[Glyph]:
    """PDFium turns right-to-left text round a character at a time, and so also the letters within one ligature."""
    for _, same in groupby(glyphs, lambda glyph: (glyph.left, glyph.right, glyph.baseline)):
        first, *others = same
        letters = "".join(glyph.text for glyph in (first, *others))
        if others and letters.isalpha() and is_right_to_left(letters) and not _LIGATURE_IN_ORDER.fullmatch(letters):
            yield first._replace(text=letters[::-1])
        else:
            yield from (first, *others)


def _glyphs(text: Any) -> Iterator[Glyph]:
    """In the order of the page's content. Places are turned so that each one's line runs from left to right."""
    box = api.FS_RECTF()
    matrix = api.FS_MATRIX()
    x, y = ctypes.c_double(), ctypes.c_double()
    spaced = False
    for index in range(text.count_chars()):
        code = api.FPDFText_GetUnicode(text, index)
        as_coded = chr(min(code, 0x10FFFF))
        character = _SPELLED.get(code) or as_coded
        is_guessed = api.FPDFText_HasUnicodeMapError(text, index) == 1 and code != ord(" ")
        is_control = unicodedata.category(as_coded) == "Cc"
        if is_control and (is_guessed or not (character.isspace() or code == 2)):
            character = _UNKNOWN
        if character.isspace():
            spaced = spaced or character not in "\r\n"
            continue
        api.FPDFText_GetLooseCharBox(text, index, box)
        api.FPDFText_GetCharOrigin(text, index, x, y)
        api.FPDFText_GetMatrix(text, index, matrix)
        scale = math.hypot(matrix.a, matrix.b) or 1
        cos, sin = matrix.a / scale, matrix.b / scale
        left, right = sorted((box.left * cos + box.bottom * sin, box.right * cos + box.top * sin))
        size = abs(api.FPDFText_GetFontSize(text, index) * (matrix.d * cos - matrix.c * sin)) or 1
        baseline = y.value * cos - x.value * sin
        yield Glyph(character, left, right, baseline, size, spaced, is_guessed)
        spaced = False


def _annotations(document: Any, page: Any) -> Iterator[tuple[int, Box, str]]:
    """Each shown one's kind and place, and what was filled in or typed there."""
    form, rectangle = document.formenv, api.FS_RECTF()
    for index in range(api.FPDFPage_GetAnnotCount(page)):
        one = api.FPDFPage_GetAnnot(page, index)
        kind = api.FPDFAnnot_GetSubtype(one)
        value = ""
        if kind == api.FPDF_ANNOT_FREETEXT:
            value = _string(api.FPDFAnnot_GetStringValue, one, b"Contents")
        elif kind == api.FPDF_ANNOT_WIDGET and form:
            field_type = api.FPDFAnnot_GetFormFieldType(form, one)
            if field_type in (api.FPDF_FORMFIELD_CHECKBOX, api.FPDF_FORMFIELD_RADIOBUTTON):
                value = "[x]" if api.FPDFAnnot_IsChecked(form, one) else "[ ]"
            else:
                value = _string(api.FPDFAnnot_GetFormFieldValue, form, one)
        shown = api.FPDFAnnot_GetRect(one, rectangle) and not api.FPDFAnnot_GetFlags(one) & api.FPDF_ANNOT_FLAG_HIDDEN
        api.FPDFPage_CloseAnnot(one)
        if shown:
            yield kind, Box(rectangle.left, rectangle.bottom, rectangle.right, rectangle.top), value


def _string(function: Callable[..., int], *arguments: Any) -> str:
    buffer = (ctypes.c_ushort * (function(*arguments, None, 0) // 2))()
    function(*arguments, buffer, ctypes.sizeof(buffer))
    return bytes(buffer).decode("utf-16-le", "replace").rstrip("\0")
