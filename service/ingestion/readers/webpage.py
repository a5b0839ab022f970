"""HTML and EPUB. The converter gets a plain copy of each page: what a reader sees, with its tables and lists."""

import html
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, TreeBuilder

from docling.backend.epub_backend import EpubDocumentBackend
from docling.backend.html_backend import HTMLDocumentBackend
from docling.datamodel.backend_options import HTMLBackendOptions
from lxml import etree

from service.ingestion.readers.converter import Writer, convert
from service.ingestion.readers.decoding import decode_markup
from service.ingestion.readers.layout_tables import LAYOUT, mark_layout
from service.ingestion.readers.markdown import LINE_BREAK, PARAGRAPH_BREAK, Converted, numeral
from service.ingestion.readers.packages import repack
from service.ingestion.readers.records import UnreadableError
from service.ingestion.readers.scripts import LOWERED, RAISED, STRUCK, spelled
from service.ingestion.readers.styles import Style, StyleSheet, is_hidden, marks_of

_UNSEEN = re.compile("script|style|template|noscript|title|svg|iframe|nav|datalist|rp|annotation(-xml)?")
_KEPT = re.compile("h[1-6]|[uo]l|li|table|t[rhd]|pre")
_BLOCKS = re.compile(
    "p|div|blockquote|hr|section|article|aside|header|footer|main|figure|figcaption|address|form|fieldset|details"
    "|summary|center|d[ltd]|caption|legend|option|textarea|button"
)
_KEPT_ATTRIBUTES = ("rowspan", "colspan")
_MARKER = "its marker"  # an attribute that no page can have
_UNDER = "its heading's level"  # another, for a list of definitions that lies within one
_QUOTED = "is quoted"  # another
_QUOTE = "\ufddc\ufddd"  # noncharacters, which open and close one
_MOST_QUOTE_SIGNS = 8
_HEADINGS = {f"h{level}": level for level in range(1, 7)}
_LONG_DEFINITION = 200  # characters
_DEEPEST = 40  # of the tags that are kept, as the converter recurses
_AROUND: dict[str, Sequence[str]] = {
    "sup": RAISED,
    "sub": LOWERED,
    "s": STRUCK,
    "del": STRUCK,
    "strike": STRUCK,
    "rt": ("(", ")"),
    "q": ('"', '"'),
    "msqrt": ("√(", ")"),
    "mfenced": ("(", ")"),
    "mtr": ("", "; "),
    "mtd": ("", " "),
}
"""What is written before and after an element's content."""
_NOTHING = ("", "")
_AROUND_CHILDREN: dict[str, Sequence[Sequence[str]]] = {
    "mfrac": (("(", ")"), ("/(", ")")),
    "mroot": (("root(", ""), (", ", ")")),
    "msup": (_NOTHING, RAISED),
    "msub": (_NOTHING, LOWERED),
    "msubsup": (_NOTHING, LOWERED, RAISED),
    "mover": (_NOTHING, RAISED),
    "munder": (_NOTHING, LOWERED),
    "munderover": (_NOTHING, LOWERED, RAISED),
}
"""The same for each child of a MathML element."""
# Persian needs the joiners, and the converter drops them. So noncharacters stand in.
_HIDE_JOINERS = str.maketrans("\u200c\u200d", "\ufdd8\ufdd9")
_RESTORE_JOINERS = str.maketrans("\ufdd8\ufdd9", "\u200c\u200d")

_Pending = str | tuple[Element, int, str]
"""A text to put out, or an element to walk, with how many kept tags it is in and the marks around its text."""


def read_html(file: Path, encoding: str | None, warnings: list[str]) -> Converted:
    return read_page(decode_markup(file.read_bytes(), encoding, warnings, is_html=True))


def read_page(text: str, *, with_quotes: bool = False) -> Converted:
    """`with_quotes` opens each line of a block quote with ">", since in an e-mail that is another's text."""
    page = _parse(text)
    if with_quotes:
        for quote in page.iter("blockquote"):
            quote.set(_QUOTED, "")
    in_pictures = {id(title) for picture in page.iter("svg") for title in picture.iter("title")}
    title = next(("".join(one.itertext()) for one in page.iter("title") if id(one) not in in_pictures), "")
    options = HTMLBackendOptions(add_title=False, infer_furniture=False)
    document = convert(_plain(page, ""), "html", HTMLDocumentBackend, options)
    return Converted(_with_quote_signs(_written(document)), " ".join(title.split()) or None)


def read_epub(file: Path, warnings: list[str]) -> Converted:
    sheets: list[str] = []
    titles: list[str] = []

    def note(name: str, content: bytes, _: Collection[str]) -> bytes:
        if name.endswith(".css"):
            sheets.append(content.decode(errors="replace"))
        elif name.endswith(".opf"):
            package = etree.fromstring(content, etree.XMLParser(resolve_entities=False))
            titles.append(package.findtext("{*}metadata/{*}title") or "")
        elif name == "META-INF/encryption.xml" and re.search(rb"""URI=["'][^"']*\.x?html?["']""", content):
            raise UnreadableError("is encrypted; use a copy without DRM")
        return b""

    def rewrite(name: str, content: bytes, _: Collection[str]) -> bytes:
        if not re.search(rb"(?i)<html", content[:4096].replace(b"\0", b"")):
            return content
        text = decode_markup(content, None, warnings, is_html=True)
        # As HTML, an empty <title/> or <script/> would never end.
        text = re.sub(r"<(\w+)(\s[^<>]*+)?(?<=/)>|<(\w+)/>", _opened_and_closed, text)
        return _plain(_parse(text), "\n".join(sheets))

    repack(file, "epub", note)
    document = convert(repack(file, "epub", rewrite), "epub", EpubDocumentBackend)
    return Converted(_written(document), " ".join("".join(titles[:1]).split()) or None)


def _written(document: Any) -> str:
    return spelled(Writer(document).text(document.body)).translate(_RESTORE_JOINERS)


def _with_quote_signs(text: str) -> str:
    if _QUOTE[0] not in text:
        return text
    lines = []
    depth = 0
    for line in text.split("\n"):
        depth += line.count(_QUOTE[0])
        words = re.sub(f"[{_QUOTE}] ?", "", line).rstrip()
        lines.append("> " * min(depth, _MOST_QUOTE_SIGNS) + words if words else "")
        depth -= line.count(_QUOTE[1])
    return re.sub(r"\n{3,}", "\n\n", "\n".join(lines)).strip("\n")


def _opened_and_closed(tag: re.Match[str]) -> str:
    name = tag[1] or tag[3]
    return tag[0] if name == "br" else f"{tag[0][:-2]}></{name}>"


class _Tree(TreeBuilder):
    """lxml's own tree drops what lies below some depth, which unclosed tags reach."""

    def start(self, tag: Any, attributes: Any) -> Element:
        return super().start(tag, dict(attributes))

    comment = pi = None  # type: ignore[assignment]


def _parse(text: str) -> Element:
    parser = etree.HTMLParser(target=_Tree(), encoding="utf-8", huge_tree=True)
    # Browsers show what follows these tags.
    page: Element = etree.fromstring(b"<html>" + re.sub(r"(?i)</(body|html)>", "", text).encode(), parser)
    return page


def _plain(page: Element, sheet: str) -> bytes:
    styles = StyleSheet("\n".join([sheet, *(one.text or "" for one in page.iter("style"))]))
    body = "".join(_walk(page, styles))
    return f"<html><head><meta charset='utf-8'/></head><body>{body}</body></html>".encode()


def _walk(page: Element, styles: StyleSheet) -> Iterator[str]:
    """With a stack, because unclosed tags nest deeper than Python recurses. Marks go around each piece of text."""
    stack: list[_Pending] = [(page, 0, "")]
    level = 1
    while stack:
        top = stack.pop()
        if isinstance(top, str):
            yield top
            continue
        node, depth, struck = top
        style = styles.style_of(node)
        if _is_unseen(node, style):
            if node.tag in ("td", "th") and style.get("visibility") == "hidden":
                yield "<td></td>"  # it keeps its place
            continue
        if node.tag == "table":
            mark_layout(node)
        if node.tag in _HEADINGS and _UNDER not in node.attrib:
            level = _HEADINGS[node.tag]
        elif node.tag == "dl" and not depth:
            _head_definitions(node, int(node.get(_UNDER, level)))
        elif node.tag == "ol":
            _number_items(node)
        elif node.tag == "table":
            caption = node.find("caption")
            if caption is not None:  # it goes ahead of its table
                node.remove(caption)
                stack += [top, (caption, depth, struck)]
                continue
        opening, closing = _AROUND.get(node.tag) or marks_of(style) or _NOTHING
        if _QUOTED in node.attrib:
            opening, closing = _QUOTE[0], _QUOTE[1]
        if opening == STRUCK[0]:  # it may hold whole paragraphs
            opening, closing = _NOTHING
            struck = STRUCK
        if _KEPT.fullmatch(node.tag) and depth < _DEEPEST and LAYOUT not in node.attrib:
            opening = _start_tag(node) + opening
            closing = f"{closing}</{node.tag}>"
            depth += 1
        elif _KEPT.fullmatch(node.tag) or _BLOCKS.fullmatch(node.tag) or style.get("display") in ("block", "flex"):
            edge = LINE_BREAK if depth else PARAGRAPH_BREAK
            opening, closing = edge + opening, closing + edge
        elif node.tag == "br":
            opening = LINE_BREAK
        elif node.tag == "input":
            opening = html.escape(_filled_in(node))
        stack += reversed([opening, *_content(node, depth, struck), closing])


def _is_unseen(node: Element, style: Style) -> bool:
    if node.get("hidden", "until-found") != "until-found":
        return True
    if is_hidden(style) and node.tag not in ("html", "body"):
        return True
    return bool(_UNSEEN.fullmatch(node.tag)) or node.get("role") == "navigation"


def _start_tag(node: Element) -> str:
    attributes = "".join(f' {name}="{html.escape(value)}"' for name, value in node.items() if name in _KEPT_ATTRIBUTES)
    if _MARKER in node.attrib:
        attributes += f' style="list-style-type: &quot;{node.get(_MARKER)}. &quot;"'
    return f"<{node.tag}{attributes}>"


def _content(node: Element, depth: int, struck: str) -> list[_Pending]:
    """Its text and its children, in order. Of a <select>'s options only the selected ones count, if it has any."""
    selected = [one for one in node if "selected" in one.attrib] if node.tag == "select" else []
    around = _AROUND_CHILDREN.get(node.tag, ())
    parts: list[_Pending] = [_escaped(node.text, struck)]
    for index, child in enumerate(selected or node):
        before, after = around[index] if index < len(around) else _NOTHING
        parts += [before.strip(), (child, depth, struck), after.strip()]
        if not around:
            parts.append(_escaped(child.tail, struck))
    return parts


def _head_definitions(listed: Element, under: int) -> None:
    """Terms with long definitions become headings, so that each passage of a definition has its term."""
    if under >= len(_HEADINGS):
        return
    for inner in listed.iterfind(".//dl"):
        inner.set(_UNDER, str(under + 1))
    definitions = [*listed.iterfind("dd"), *listed.iterfind("div/dd")]
    if any(len("".join(one.itertext()).strip()) >= _LONG_DEFINITION for one in definitions):
        for term in [*listed.iterfind("dt"), *listed.iterfind("div/dt")]:
            term.tag = f"h{under + 1}"
            term.set(_UNDER, str(under))


def _number_items(listed: Element) -> None:
    def given(node: Element, name: str, default: int) -> int:
        found = re.match(r"\s*-?[0-9]{1,9}", node.get(name, ""))
        return int(found[0]) if found else default

    items = listed.findall("li")
    step = -1 if "reversed" in listed.attrib else 1
    kind = listed.get("type", "1")
    number = given(listed, "start", len(items) if step < 0 else 1) - step
    for item in items:
        number = given(item, "value", number + step)
        item.set(_MARKER, numeral(number, kind))


def _escaped(text: str | None, marks: str) -> str:
    text = html.escape(text or "", quote=False).translate(_HIDE_JOINERS)
    return f"{marks[0]}{text}{marks[1]}" if marks and text.strip() else text


def _filled_in(field: Element) -> str:
    kind = field.get("type", "text").lower()
    if kind in ("checkbox", "radio"):
        return " [x] " if "checked" in field.attrib else " [ ] "
    return "" if kind in ("hidden", "password", "submit", "button", "reset") else f" {field.get('value', '')} "
