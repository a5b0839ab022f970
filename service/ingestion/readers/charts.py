"""Rewrites a chart of Word or PowerPoint so that each value has its whole label, which the converter then reads.

The converter takes only the first series' categories, of those only the innermost level, and no x values.
"""

from collections import Counter
from typing import Any

from lxml import etree

Label = tuple[str, int]
"""Its text, and how often that has come before in its series."""


def label_values(chart: Any) -> None:
    series = list(chart.iter("{*}ser"))
    labels = list(map(_labels, series))
    is_plain = all(chart.find(f".//{{*}}{name}") is None for name in ("xVal", "yVal", "multiLvlStrCache"))
    if is_plain and all(own in (labels[0], {}) for own in labels):
        return
    rows = {label: row for row, label in enumerate(dict.fromkeys(one for own in labels for one in own.values()))}
    for one, own in zip(series, labels, strict=True):
        values = _points(_child(one, "val", "yVal"))
        sizes = _points(_child(one, "bubbleSize"))
        own = own or labels[0]
        texts = {at: f"{text} (size {sizes[at]})" if at in sizes else text for at, text in values.items() if at in own}
        etree.strip_elements(one, *(f"{{*}}{name}" for name in ("cat", "val", "xVal", "yVal", "bubbleSize")))
        _add(one, "cat", {row: text for (text, _), row in rows.items()}, len(rows))
        _add(one, "val", {rows[own[at]]: text for at, text in texts.items()}, len(rows))
    for plot in list(chart.iter("{*}scatterChart", "{*}bubbleChart")):
        plot.tag = _named(plot, "lineChart")
        across = [one.get("val") for one in plot.iterchildren("{*}axId")][:1]
        for axis in list(chart.iter("{*}valAx")):
            if axis.find("{*}axId").get("val") in across:
                axis.tag = _named(axis, "catAx")


def _named(element: Any, name: str) -> str:
    return f"{{{etree.QName(element).namespace}}}{name}"


def _child(series: Any, *names: str) -> Any:
    return next(series.iterchildren(*(f"{{*}}{name}" for name in names)), None)


def _points(holder: Any) -> dict[int, str]:
    points = () if holder is None else holder.iter("{*}pt")
    return {int(point.get("idx", 0)): point.findtext("{*}v") or "" for point in points}


def _labels(series: Any) -> dict[int, Label]:
    """By point. A label of an outer level stands only at the first point that it is for."""
    holder = _child(series, "cat", "xVal")
    if holder is None:
        return {at: (str(at + 1), 0) for at in _points(_child(series, "yVal"))}
    levels = [_points(level) for level in holder.iter("{*}lvl")][::-1] or [_points(holder)]
    last = [""] * len(levels)
    seen = Counter[str]()
    labels = {}
    for at in sorted({at for level in levels for at in level}):
        last = [level.get(at, before) for level, before in zip(levels, last, strict=True)]
        text = " ".join(filter(None, last))
        labels[at] = (text, seen[text])
        seen[text] += 1
    return labels


def _add(series: Any, name: str, texts: dict[int, str], count: int) -> None:
    literal = etree.SubElement(etree.SubElement(series, _named(series, name)), _named(series, "strLit"))
    etree.SubElement(literal, _named(series, "ptCount"), val=str(count))
    for at, text in texts.items():
        point = etree.SubElement(literal, _named(series, "pt"), idx=str(at))
        etree.SubElement(point, _named(series, "v")).text = text
