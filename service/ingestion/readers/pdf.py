"""The text of a PDF file, from PDFium's characters and their places."""

import ctypes
import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from itertools import groupby
from pathlib import Path
from typing import Any

import pypdfium2 as pdfium
import pypdfium2.raw as api

from service.ingestion.readers import markdown
from service.ingestion.readers.markdown import Converted
from service.ingestion.readers.page_layout import Block, Box, Glyph, blocks_of
from service.ingestion.readers.page_tables import is_right_to_left
from service.ingestion.readers.records import UnreadableError

_HEADING_SIZE, _TITLE_SIZE, _LONGEST_HEADING = 1.15, 1.5, 200
_THICKEST_RULE = 5  # points. PDFium counts a stroke's width on both sides.
_UNKNOWN = "\ufffd"
_MARGIN, _FEW_CHARACTERS = 0.15, 40  # of a page's height, at each end; between those, on a scan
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
_TENS = ("twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety")
_BROKEN_WORD = re.compile(r"\b([^\W\d_]++)-\n([^\W\d_]++)(\S*+) ?")


def read_pdf(file: Path, warnings: list[str]) -> Converted:
    with file.open("rb") as raw:
        try:
            with closing(pdfium.PdfDocument(raw)) as document:
                document.init_forms()
                title = " ".join(document.get_metadata_value("Title").split())
                pages, flaws = list[list[Block]](), defaultdict[str, list[str]](list)
                for index in range(len(document)):
                    blocks, flaw = _read_page(document, index, pages[-1] if pages else [])
                    pages.append(blocks)
                    flaws[flaw].append(str(index + 1))
        except pdfium.PdfiumError as error:
            if error.err_code in (api.FPDF_ERR_PASSWORD, api.FPDF_ERR_SECURITY):
                raise UnreadableError("is encrypted; save a copy without the password") from error
            raise UnreadableError(f"is damaged or is not a PDF file ({error})") from error
    if not any(pages):
        raise UnreadableError("has no text; if it is a scan, run OCR on it first")
    for flaw, numbers in flaws.items():
        listed = ", ".join(numbers[:20]) + f" and {len(numbers) - 20} more" * (len(numbers) > 20)
        warnings += [flaw.format(f"page{'s' * (len(numbers) > 1)} {listed}")] * bool(flaw)
    return Converted.of_pages(_written(pages), None if _NO_TITLE.fullmatch(title) else title)


def _written(pages: list[list[Block]]) -> Iterator[str]:
    """Headings are told by their size, and a word that a line's end has broken by the words around it."""
    sizes, words = Counter[float](), set[str]()
    for block in (block for page in pages for block in page):
        sizes[round(block.size, 1)] += len(block.text)
        words.update(re.findall(r"\w+(?:-\w+)?", _BROKEN_WORD.sub(" ", block.text).lower()))
    usual = sizes.most_common(1)[0][0]

    def mend(found: re.Match[str]) -> str:
        first, second = found[1].lower(), found[2].lower()
        is_compound = f"{first}-{second}" in words or (first + second not in words and {first, second} <= words)
        if second in ("and", "or") and first + second not in words and not found[3]:
            return found[0]  # as in "pre- and post-war"
        hyphen = is_compound or first in _TENS or found[2][0].isupper() > found[1].isupper()
        return f"{found[1]}{'-' * hyphen}{found[2]}{found[3]}" + "\n" * found[0].endswith(" ")

    def write(block: Block) -> str:
        text = _BROKEN_WORD.sub(mend, block.text)
        if block.size >= _HEADING_SIZE * usual and len(text) <= _LONGEST_HEADING and not block.header:
            return markdown.heading(text, 1 if block.size >= _TITLE_SIZE * usual else 2)
        return text

    return ("\n\n".join(map(write, page)) for page in pages)


def _read_page(document: Any, index: int, before: list[Block]) -> tuple[list[Block], str]:
    """Its text, and a warning with a place for the pages that it is about, if any."""
    with closing(document[index]) as page, closing(page.get_textpage()) as text:
        paths = (Box(*one.get_bounds()) for one in page.get_objects([api.FPDF_PAGEOBJ_PATH], max_depth=1))
        rules, values = [box for box in paths if box.top - box.bottom < _THICKEST_RULE], []
        for kind, box, value in _annotations(document, page):
            if kind == api.FPDF_ANNOT_STRIKEOUT:
                rules.append(box)
            elif value.strip():
                values.append((box, " ".join(value.split())))
        blocks = blocks_of(_in_logical_order(glyphs := list(_glyphs(text))), rules, values, before)
        if not blocks:
            return blocks, "has no text on {}; if that is a scan, run OCR on it first"
        if _is_picture(page, text):
            return blocks, "has a picture with next to no text on {}; if that is a scan, run OCR on it first"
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
        area, picture = area * abs(matrix.a * matrix.d - matrix.b * matrix.c), picture.container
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
    box, matrix, x, y, spaced = api.FS_RECTF(), api.FS_MATRIX(), ctypes.c_double(), ctypes.c_double(), False
    for index in range(text.count_chars()):
        character = _SPELLED.get(code := api.FPDFText_GetUnicode(text, index)) or chr(min(code, 0x10FFFF))
        is_guessed = api.FPDFText_HasUnicodeMapError(text, index) == 1 and code != ord(" ")
        if unicodedata.category(chr(min(code, 0x10FFFF))) == "Cc" and (
            is_guessed or not (character.isspace() or code == 2)
        ):
            character = _UNKNOWN
        if character.isspace():
            spaced = spaced or character not in "\r\n"
            continue
        api.FPDFText_GetLooseCharBox(text, index, box)
        api.FPDFText_GetCharOrigin(text, index, x, y)
        api.FPDFText_GetMatrix(text, index, matrix)
        scale = math.hypot(matrix.a, matrix.b) or 1
        cos, sin = matrix.a / scale, matrix.b / scale
        ends = sorted((box.left * cos + box.bottom * sin, box.right * cos + box.top * sin))
        size = abs(api.FPDFText_GetFontSize(text, index) * (matrix.d * cos - matrix.c * sin)) or 1
        yield Glyph(character, ends[0], ends[1], y.value * cos - x.value * sin, size, spaced, is_guessed)
        spaced = False


def _annotations(document: Any, page: Any) -> Iterator[tuple[int, Box, str]]:
    """Each shown one's kind and place, and what was filled in or typed there."""
    form, rectangle = document.formenv, api.FS_RECTF()
    for index in range(api.FPDFPage_GetAnnotCount(page)):
        one, value = api.FPDFPage_GetAnnot(page, index), ""
        if (kind := api.FPDFAnnot_GetSubtype(one)) == api.FPDF_ANNOT_FREETEXT:
            value = _string(api.FPDFAnnot_GetStringValue, one, b"Contents")
        elif kind == api.FPDF_ANNOT_WIDGET and form:
            if api.FPDFAnnot_GetFormFieldType(form, one) in (
                api.FPDF_FORMFIELD_CHECKBOX,
                api.FPDF_FORMFIELD_RADIOBUTTON,
            ):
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
