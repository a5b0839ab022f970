"""Word's automatic numbers in table cells, which the converter loses. It writes them into the text."""

import re
from collections import defaultdict
from typing import Any

from lxml import etree

from service.ingestion.readers.markdown import numeral

_KINDS = {"lowerLetter": "a", "upperLetter": "A", "lowerRoman": "i", "upperRoman": "I"}
_DEEPEST_STYLE = 10


def attribute(element: Any, name: str = "val") -> str | None:
    """In whatever namespace."""
    items = () if element is None else element.items()
    return next((value for key, value in items if key.rpartition("}")[2] == name), None)


class Numbering:
    def __init__(self, numbering: Any, styles: Any) -> None:
        """They are the roots of those parts."""
        self._lists = {attribute(one, "numId"): one for one in numbering.iterchildren("{*}num")}
        self._abstract = {attribute(one, "abstractNumId"): one for one in numbering.iterchildren("{*}abstractNum")}
        self._styles = {attribute(one, "styleId"): one for one in styles.iterchildren("{*}style")}

    def write_out(self, document: Any) -> None:
        """A list that has an item in a cell gets all its numbers here, or those outside would not count that item."""
        items = [(one, *place) for one in document.iter("{*}p") if (place := self._place(one))]
        in_cells = {self._counter(name) for one, name, _ in items if next(one.iterancestors("{*}tc"), None) is not None}
        counts, begun = defaultdict[str | None, dict[int, int]](dict), set[tuple[str, int]]()
        for paragraph, name, level in items:
            if (counter := self._counter(name)) in in_cells:
                own = counts[counter] = {depth: count for depth, count in counts[counter].items() if depth <= level}
                restart = None if (name, level) in begun else self._setting(name, level, "startOverride")
                own[level] = int(restart or own.get(level, self._start(name, level) - 1) + 1)
                begun.add((name, level))
                self._write(paragraph, name, level, own)

    def _place(self, paragraph: Any) -> tuple[str, int] | None:
        """Its list and its level, from itself or its styles."""
        holders, style = [paragraph], attribute(paragraph.find("{*}pPr/{*}pStyle"))
        while style in self._styles and len(holders) < _DEEPEST_STYLE:
            holders.append(self._styles[style])
            style = attribute(holders[-1].find("{*}basedOn"))
        name, level = (
            next(filter(None, (attribute(one.find(f"{{*}}pPr/{{*}}numPr/{{*}}{part}")) for one in holders)), "0")
            for part in ("numId", "ilvl")
        )
        return (name, int(level)) if name in self._lists else None

    def _counter(self, name: str) -> str | None:
        """Lists of one definition count on from each other."""
        return attribute(self._lists[name].find("{*}abstractNumId"))

    def _setting(self, name: str, level: int, part: str) -> str | None:
        definition = self._abstract.get(self._counter(name))
        holders = [*self._lists[name].iterchildren("{*}lvlOverride"), *(() if definition is None else definition)]
        found = (attribute(one.find(f".//{{*}}{part}")) for one in holders if attribute(one, "ilvl") == str(level))
        return next(filter(None, found), None)

    def _start(self, name: str, level: int) -> int:
        return int(self._setting(name, level, "start") or 1)

    def _write(self, paragraph: Any, name: str, level: int, counts: dict[int, int]) -> None:
        def spelled(found: re.Match[str]) -> str:
            count, kind = counts.get(depth := int(found[1]) - 1), self._setting(name, depth, "numFmt") or ""
            text = numeral(self._start(name, depth) if count is None else count, _KINDS.get(kind, "1"))
            return text.zfill(2 * (kind == "decimalZero"))

        if self._setting(name, level, "numFmt") in ("bullet", "none"):
            return
        word = f"{{{etree.QName(paragraph).namespace}}}"
        text = etree.SubElement(run := etree.Element(f"{word}r"), f"{word}t")
        text.text = re.sub(r"%([1-9])", spelled, self._setting(name, level, "lvlText") or "") + " "
        text.set("{http://www.w3.org/XML/1998/namespace}space", "preserve")
        etree.strip_elements(properties := paragraph.find("{*}pPr"), "{*}numPr")
        etree.SubElement(etree.SubElement(properties, f"{word}numPr"), f"{word}numId", {f"{word}val": "0"})
        properties.addnext(run)
