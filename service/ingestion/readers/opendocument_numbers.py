"""The automatic numbers of OpenDocument's lists and headings. The converter counts each list anew, in digits."""

import re
from typing import Any

from service.ingestion.readers.markdown import numeral
from service.ingestion.readers.word_numbers import attribute

_NUMBERED = "\ufddb"  # a noncharacter ahead of a number that has been written out
_BULLET_AND_MARK = re.compile(f"(?:- )?{_NUMBERED}")
_DEEPEST = 10

Counts = dict[int, int]
"""The last number at each level."""


def write_numbers(content: Any, styles: Any) -> None:
    """They are the roots of those parts. The converter then takes every list for one with bullets."""
    roots = (styles, content)
    named = {attribute(one, "name"): one for root in roots for one in root.iter("{*}list-style")}
    counts_of: dict[str | None, Counts] = {}  # by a list's id, and by its style for the latest list
    counts: Counts = {}
    for listed in content.xpath("//*[local-name()='list'][not(parent::*[local-name()='list-item'])]"):
        name = attribute(listed, "style-name")
        continues = attribute(listed, "continue-numbering") == "true"
        continued = attribute(listed, "continue-list") or (f"style {name}" if continues else "")
        if not (_opens_with_a_sublist(listed) and "}list" in getattr(listed.getprevious(), "tag", "")):
            counts = counts_of.get(continued, {})
        counts_of[attribute(listed, "id")] = counts_of[f"style {name}"] = counts
        _number_list(listed, named, None, 1, counts)
    outline = styles.find(".//{*}outline-style")
    all_styles = (one for root in roots for one in root.iter("{*}style"))
    unnumbered = {attribute(one, "name") for one in all_styles if attribute(one, "list-style-name") == ""}
    unnumbered.add(None)  # a program wrote a heading without a style, and its template's numbering came along
    counts = {}
    for heading in content.iter("{*}h"):
        is_listed = heading.getparent().tag.endswith("}list-item")
        is_exempt = attribute(heading, "style-name") in unnumbered or attribute(heading, "is-list-header") == "true"
        if not is_listed and not is_exempt:
            _number(heading, heading, outline, int(attribute(heading, "outline-level") or 1), counts)


def without_marks(text: str) -> str:
    return _BULLET_AND_MARK.sub("", text)


def _opens_with_a_sublist(listed: Any) -> bool:
    """Then it goes on from the list before it. Slides are saved so."""
    return bool(len(listed) and len(listed[0]) and listed[0][0].tag == listed.tag)


def _number_list(listed: Any, named: dict[str | None, Any], style: Any, level: int, counts: Counts) -> None:
    style = named.get(attribute(listed, "style-name"), style)
    listed.attrib.clear()
    for item in listed.iterchildren("{*}list-item"):
        if len(item) and item[0].tag.endswith(("}p", "}h")):
            _number(item[0], item, style, level, counts)
        for inner in item.iterchildren("{*}list"):
            _number_list(inner, named, style, level + 1, counts)


def _number(paragraph: Any, item: Any, style: Any, level: int, counts: Counts) -> None:
    levels = {} if style is None else {attribute(one, "level"): one for one in style}

    def setting(depth: int, name: str) -> str:
        return attribute(levels.get(str(depth)), name) or ""

    def start(depth: int) -> int:
        return int(setting(depth, "start-value") or 1)

    if level > _DEEPEST:
        return
    for depth in range(1, level):
        counts.setdefault(depth, start(depth))
    for depth in range(level + 1, _DEEPEST + 1):
        counts.pop(depth, None)
    following = counts[level] + 1 if level in counts else start(level)
    counts[level] = int(attribute(item, "start-value") or following)
    if not setting(level, "num-format") or not "".join(paragraph.itertext()).strip():
        return
    first = max(1, level + 1 - int(setting(level, "display-levels") or 1))
    shown = (depth for depth in range(first, level + 1) if setting(depth, "num-format"))
    numbers = ".".join(numeral(counts[depth], setting(depth, "num-format")) for depth in shown)
    label = f"{setting(level, 'num-prefix')}{numbers}{setting(level, 'num-suffix')}".strip()
    paragraph.text = f"{_NUMBERED}{label} {paragraph.text or ''}"
