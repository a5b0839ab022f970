"""The title and visible text of an HTML file."""

import codecs
import re
from pathlib import Path

from bs4 import BeautifulSoup, Tag
from bs4.dammit import EncodingDetector
from bs4.element import NavigableString, PageElement, PreformattedString

from service.ingestion.readers.decoding import open_text

_UNSEEN = frozenset({"script", "style", "template", "noscript", "title", "svg", "iframe"})
_PARAGRAPHS = re.compile(
    "p|div|h[1-6]|ul|ol|dl|table|pre|blockquote|hr|section|article|aside|header|footer|main|nav|figure|figcaption"
    "|address|form|fieldset|details|summary|center"
)
_LINES = frozenset({"li", "dt", "dd", "tr", "caption", "option"})
_SPACE = re.compile(r"[ \t\n\f]+")


def read_html(file: Path, encoding: str | None) -> tuple[str, str | None]:
    with open_text(file, encoding or _declared_encoding(file)) as stream:
        # The doctype keeps Beautiful Soup from warning about pages that look like XML or a file name.
        page = BeautifulSoup("<!doctype html><html>" + stream.read(), "html.parser")
    title = next((tag.get_text() for tag in page.find_all("title") if not tag.find_parent("svg")), "")
    return _visible_text(page), " ".join(title.split()) or None


def _declared_encoding(file: Path) -> str | None:
    """Only a code page counts. Unicode and Western encodings are detected, as their labels are often stale."""
    with file.open("rb") as raw:
        label = EncodingDetector.find_declared_encoding(raw.read(4096), is_html=True, search_entire_document=True)
    try:
        name = codecs.lookup(label or "ascii").name
    except LookupError:
        return None
    return None if name.startswith("utf") or name in ("ascii", "iso8859-1") else name


def _visible_text(page: Tag) -> str:
    parts: list[str] = []
    gap = ""  # the widest break owed before the next text
    # A stack, because unclosed tags nest deeper than Python recurses. It holds (node or break, is preformatted).
    stack: list[tuple[PageElement | str, bool]] = [(page, False)]
    while stack:
        node, verbatim = stack.pop()
        if isinstance(node, Tag):
            if node.name == "br":
                gap = "\n\n" if "\n" in gap else "\n"
            elif node.name not in _UNSEEN:
                inside = verbatim or node.name == "pre"
                edge = (_edge(node), inside)
                stack += [edge, *((child, inside) for child in reversed(node.contents)), edge]
        elif not isinstance(node, NavigableString):
            gap = _wider(gap, str(node))
        elif not isinstance(node, PreformattedString):  # which are comments and declarations
            text = str(node) if verbatim else _SPACE.sub(" ", node)
            if not verbatim and text.startswith(" "):
                gap = _wider(gap, " ")
            if words := text if verbatim else text.strip(" "):
                parts += [gap if parts else "", words]
                gap = " " if text.endswith(" ") and not verbatim else ""
    return "".join(parts).strip("\n")


def _edge(tag: Tag) -> str:
    if _PARAGRAPHS.fullmatch(tag.name):
        return "\n\n"
    return "\n" if tag.name in _LINES else " | " if tag.name in ("td", "th") else ""


def _wider(*gaps: str) -> str:
    return max(gaps, key=("", " ", " | ", "\n", "\n\n").index)
