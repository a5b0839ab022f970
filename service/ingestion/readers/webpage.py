"""HTML and EPUB. The converter gets a plain copy of each page: what a reader sees, with its tables and lists."""

import html
import re
from collections.abc import Collection, Iterator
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
from service.ingestion.readers.styles import StyleSheet, is_hidden, marks_of

_UNSEEN = re.compile("script|style|template|noscript|title|svg|iframe|nav|datalist|rp|annotation(-xml)?")
_KEPT = re.compile("h[1-6]|[uo]l|li|table|t[rhd]|pre")
_BLOCKS = re.compile(
    "p|div|blockquote|hr|section|article|aside|header|footer|main|figure|figcaption|address|form|fieldset|details"
    "|summary|center|d[ltd]|caption|legend|option|textarea|button"
)
_KEPT_ATTRIBUTES = ("rowspan", "colspan")
_MARKER = "its marker"  # an attribute that no page can have
_UNDER = "its heading's level"  # another, for a list of definitions that lies within one
_HEADINGS = {f"h{level}": level for level in range(1, 7)}
_LONG_DEFINITION = 200  # characters
_DEEPEST = 40  # of the tags that are kept, as the converter recurses
_AROUND = {
    **{"sup": RAISED, "sub": LOWERED, "s": STRUCK, "del": STRUCK, "strike": STRUCK},
    **{"rt": "()", "q": '""', "msqrt": ("√(", ")"), "mfenced": "()", "mtr": ("", "; "), "mtd": ("", " ")},
}
_AROUND_CHILDREN = {
    **{"mfrac": ("()", ("/(", ")")), "mroot": (("root(", ""), (", ", ")"))},
    **{"msup": ("  ", RAISED), "msub": ("  ", LOWERED), "msubsup": ("  ", LOWERED, RAISED)},
    **{"mover": ("  ", RAISED), "munder": ("  ", LOWERED), "munderover": ("  ", LOWERED, RAISED)},
}
_JOINERS = "\u200c\u200d", "\ufdd8\ufdd9"  # Persian needs them, and the converter drops them. These stand in.


def read_html(file: Path, encoding: str | None, warnings: list[str]) -> Converted:
    return read_page(decode_markup(file.read_bytes(), encoding, warnings, is_html=True))


def read_page(text: str) -> Converted:
    page = _parse(text)
    in_pictures = {id(title) for picture in page.iter("svg") for title in picture.iter("title")}
    title = next(("".join(one.itertext()) for one in page.iter("title") if id(one) not in in_pictures), "")
    options = HTMLBackendOptions(add_title=False, infer_furniture=False)
    document = convert(_plain(page, ""), "html", HTMLDocumentBackend, options)
    return Converted(_written(document), " ".join(title.split()) or None)


def read_epub(file: Path, warnings: list[str]) -> Converted:
    sheets, titles = list[str](), list[str]()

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
    return spelled(Writer(document).text(document.body)).translate(str.maketrans(*_JOINERS[::-1]))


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
    return "".join(
        ["<html><head><meta charset='utf-8'/></head><body>", *_walk(page, styles), "</body></html>"]
    ).encode()


def _walk(page: Element, styles: StyleSheet) -> Iterator[str]:
    """With a stack, because unclosed tags nest deeper than Python recurses. Marks go around each piece of text."""
    stack: list[str | tuple[Element, int, str]] = [(page, 0, "")]
    level = 1
    while stack:
        if isinstance(top := stack.pop(), str):
            yield top
            continue
        node, depth, struck = top
        style = styles.style_of(node)
        hidden = node.get("hidden", "until-found") != "until-found" or (
            is_hidden(style) and node.tag not in ("html", "body")
        )
        if hidden or _UNSEEN.fullmatch(node.tag) or node.get("role") == "navigation":
            yield "<td></td>" * (node.tag in ("td", "th") and style.get("visibility") == "hidden")  # it keeps its place
            continue
        if node.tag == "table":
            mark_layout(node)
        if node.tag in _HEADINGS and _UNDER not in node.attrib:
            level = _HEADINGS[node.tag]
        elif node.tag == "dl" and not depth:
            _head_definitions(node, int(node.get(_UNDER, level)))
        elif node.tag == "ol":
            _number_items(node)
        elif node.tag == "table" and (caption := node.find("caption")) is not None:
            node.remove(caption)
            stack += [top, (caption, depth, struck)]
            continue
        opening, closing = _AROUND.get(node.tag) or marks_of(style) or ("", "")
        if opening == STRUCK[0]:  # it may hold whole paragraphs
            opening, closing, struck = "", "", STRUCK
        if _KEPT.fullmatch(node.tag) and depth < _DEEPEST and LAYOUT not in node.attrib:
            own = "".join(f' {name}="{html.escape(value)}"' for name, value in node.items() if name in _KEPT_ATTRIBUTES)
            own += f' style="list-style-type: &quot;{node.get(_MARKER)}. &quot;"' if _MARKER in node.attrib else ""
            opening, closing, depth = f"<{node.tag}{own}>{opening}", f"{closing}</{node.tag}>", depth + 1
        elif _KEPT.fullmatch(node.tag) or _BLOCKS.fullmatch(node.tag) or style.get("display") in ("block", "flex"):
            edge = LINE_BREAK if depth else PARAGRAPH_BREAK
            opening, closing = edge + opening, closing + edge
        elif node.tag in ("br", "input"):
            opening = LINE_BREAK if node.tag == "br" else html.escape(_filled_in(node))
        children = [one for one in node if "selected" in one.attrib] if node.tag == "select" else []
        parts: list[str | tuple[Element, int, str]] = [opening, _escaped(node.text, struck)]
        for index, child in enumerate(children or node):
            around = _AROUND_CHILDREN.get(node.tag, ())
            before, after = around[index] if index < len(around) else ("", "")
            parts += [
                before.strip(),
                (child, depth, struck),
                after.strip(),
                "" if around else _escaped(child.tail, struck),
            ]
        stack += reversed([*parts, closing])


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
        return int(found[0]) if (found := re.match(r"\s*-?[0-9]{1,9}", node.get(name, ""))) else default

    items, step, kind = listed.findall("li"), -1 if "reversed" in listed.attrib else 1, listed.get("type", "1")
    number = given(listed, "start", len(items) if step < 0 else 1) - step
    for item in items:
        number = given(item, "value", number + step)
        item.set(_MARKER, numeral(number, kind))


def _escaped(text: str | None, marks: str) -> str:
    text = html.escape(text or "", quote=False).translate(str.maketrans(*_JOINERS))
    return f"{marks[0]}{text}{marks[1]}" if marks and text.strip() else text


def _filled_in(field: Element) -> str:
    if (kind := field.get("type", "text").lower()) in ("checkbox", "radio"):
        return " [x] " if "checked" in field.attrib else " [ ] "
    return "" if kind in ("hidden", "password", "submit", "button", "reset") else f" {field.get('value', '')} "
