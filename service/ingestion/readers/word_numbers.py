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
        items = []
        in_cells = set()
        for paragraph in document.iter("{*}p"):
            place = self._place(paragraph)
            if place:
                name, level = place
                items.append((paragraph, name, level))
                if next(paragraph.iterancestors("{*}tc"), None) is not None:
                    in_cells.add(self._counter(name))

        counts_of = defaultdict[str | None, dict[int, int]](dict)  # each counter's last number at each level
        begun: set[tuple[str, int]] = set()
        for paragraph, name, level in items:
            counter = self._counter(name)
            if counter not in in_cells:
                continue
            counts = {depth: count for depth, count in counts_of[counter].items() if depth <= level}
            restart = None if (name, level) in begun else self._setting(name, level, "startOverride")
            if restart:
                counts[level] = int(restart)
            elif level in counts:
                counts[level] += 1
            else:
                counts[level] = self._start(name, level)
            counts_of[counter] = counts
            begun.add((name, level))
            self._write(paragraph, name, level, counts)

    def _place(self, paragraph: Any) -> tuple[str, int] | None:
        """Its list and its level, from itself or its styles."""
        holders = [paragraph]
        style = attribute(paragraph.find("{*}pPr/{*}pStyle"))
        while style in self._styles and len(holders) < _DEEPEST_STYLE:
            holders.append(self._styles[style])
            style = attribute(holders[-1].find("{*}basedOn"))

        def nearest(part: str) -> str:
            values = (attribute(holder.find(f"{{*}}pPr/{{*}}numPr/{{*}}{part}")) for holder in holders)
            return next(filter(None, values), "0")

        name, level = nearest("numId"), nearest("ilvl")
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
            depth = int(found[1]) - 1
            kind = self._setting(name, depth, "numFmt") or ""
            count = counts[depth] if depth in counts else self._start(name, depth)
            text = numeral(count, _KINDS.get(kind, "1"))
            return text.zfill(2) if kind == "decimalZero" else text

        if self._setting(name, level, "numFmt") in ("bullet", "none"):
            return
        word = f"{{{etree.QName(paragraph).namespace}}}"
        run = etree.Element(f"{word}r")
        text = etree.SubElement(run, f"{word}t")
        text.text = re.sub(r"%([1-9])", spelled, self._setting(name, level, "lvlText") or "") + " "
        text.set("{http://www.w3.org/XML/1998/namespace}space", "preserve")
        properties = paragraph.find("{*}pPr")
        etree.strip_elements(properties, "{*}numPr")
        etree.SubElement(etree.SubElement(properties, f"{word}numPr"), f"{word}numId", {f"{word}val": "0"})
        properties.addnext(run)
