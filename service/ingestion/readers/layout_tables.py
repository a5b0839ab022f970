"""Tells the HTML tables that only lay a page out, as most e-mails' do, from those that hold data."""

from itertools import groupby
from xml.etree.ElementTree import Element

LAYOUT = "is for layout"
"""An attribute that no page can have. A table, row or cell with it is a plain block."""
_DECIDED = "is decided"  # another

_CELLS = ("td", "th")
_STRUCTURE = ("table", "h1", "h2", "h3", "h4", "h5", "h6")
_LONG_CELL = 300  # characters


def mark_layout(table: Element) -> None:
    """Call it on outer tables first. In a table for layout, each run of rows with data becomes a table of its own."""
    if _DECIDED in table.attrib:
        return
    table.set(_DECIDED, "")
    parts = _own_parts(table)
    rows = [part for part in parts if part.tag == "tr"]
    if not _is_layout(table, rows):
        _flatten_inner_tables(table)
        return
    for part in parts:
        part.set(LAYOUT, "")
    for row in filter(_holds_data, rows):
        for part in (row, *_cells(row)):
            del part.attrib[LAYOUT]
    for part in parts:
        if any(map(_is_data_row, part)):
            _group_data_rows(part)


def _own_parts(table: Element) -> list[Element]:
    """The table and all around its cells' content, without what belongs to a table within it."""
    parts = [table]
    for part in parts:
        if part.tag not in _CELLS:
            parts.extend(child for child in part if child.tag != "table")
    return parts


def _cells(row: Element) -> list[Element]:
    return [cell for cell in row if cell.tag in _CELLS]


def _has_structure(row: Element) -> bool:
    return any(node.tag in _STRUCTURE for node in row.iter())


def _is_layout(table: Element, rows: list[Element]) -> bool:
    if table.get("role", "").lower() in ("presentation", "none"):
        return True
    with_header = (row for row in rows if row.find("th") is not None and row.find(".//table") is None)
    if table.find("caption") is not None or any(len(_cells(row)) > 1 for row in with_header):
        return False
    is_one_column = all(len(_cells(row)) < 2 for row in rows) and table.find(".//th") is None
    return is_one_column or any(map(_has_structure, rows))


def _holds_data(row: Element) -> bool:
    """Several short cells, such as an item and its price."""
    if _has_structure(row):
        return False
    texts = [" ".join("".join(cell.itertext()).split()) for cell in _cells(row)]
    lengths = [len(text) for text in texts if text]
    return len(lengths) > 1 and max(lengths) < _LONG_CELL


def _is_data_row(node: Element) -> bool:
    return node.tag == "tr" and LAYOUT not in node.attrib


def _group_data_rows(parent: Element) -> None:
    children: list[Element] = []
    for is_data, run in groupby(list(parent), _is_data_row):
        if is_data:
            children.append(Element("table", {_DECIDED: ""}))
            children[-1].extend(list(run))
        else:
            children.extend(run)
    parent[:] = children


def _flatten_inner_tables(table: Element) -> None:
    """A cell is one line, so a table within it is written as a matrix is, with semicolons between its rows."""
    for inner in table.findall(".//table"):
        for part in _own_parts(inner):
            part.tag = {"table": "div", "tr": "mtr", "td": "mtd", "th": "mtd"}.get(part.tag, part.tag)
