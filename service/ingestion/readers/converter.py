"""Has docling convert a file, and writes its document tree out. docling's own export flattens too much."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator
from io import BytesIO
from typing import Any

from docling.datamodel.base_models import InputFormat
from docling.datamodel.document import InputDocument
from docling_core.types import doc as tree

from service.ingestion.readers import markdown
from service.ingestion.readers.records import UnreadableError
from service.ingestion.readers.scripts import LOWERED, RAISED, STRUCK, within

_CHECKBOXES = {tree.DocItemLabel.CHECKBOX_SELECTED: "[x] ", tree.DocItemLabel.CHECKBOX_UNSELECTED: "[ ] "}

# docling logs each flaw that it works around, without the file's name.
for _name in ("docling", "docling_core"):
    logging.getLogger(_name).setLevel(logging.CRITICAL)


def convert(content: bytes, kind: str, backend: Any, options: Any = None) -> tree.DoclingDocument:
    """With default options, a backend fetches nothing that the file points to."""
    given = InputDocument(BytesIO(content), InputFormat(kind), backend, options, f"file.{kind}")
    if not given.valid:
        raise UnreadableError(f"is damaged or is not a {kind.upper()} file")
    converted: tree.DoclingDocument = given._backend.convert()
    return converted


class Writer:
    def __init__(self, document: tree.DoclingDocument, *, with_notes: bool = False, with_scripts: bool = False) -> None:
        """Notes are a slide's. In other formats they are comments.

        `with_scripts` marks raised, lowered and struck text, for a reader that has not done so itself.
        """
        self._document = document
        self._with_scripts = with_scripts
        self._layers = {tree.ContentLayer.BODY}
        if with_notes:
            self._layers.add(tree.ContentLayer.NOTES)
        has_title = any(isinstance(item, tree.TitleItem) for item in document.texts)
        self._levels_above_sections = 1 if has_title else 0

    def text(self, node: tree.NodeItem) -> str:
        return "\n\n".join(filter(str.strip, self._blocks(node)))

    def _children(self, node: tree.NodeItem) -> list[Any]:
        return [child.resolve(self._document) for child in node.children]

    def _within(self, nodes: Iterable[tree.NodeItem]) -> Iterator[str]:
        return (block for node in nodes for block in self._blocks(node))

    def _is_shown(self, node: Any) -> bool:
        return bool(node.content_layer in self._layers or node.label == tree.DocItemLabel.FOOTNOTE)

    def _blocks(self, node: Any) -> Iterator[str]:
        if not self._is_shown(node):
            return
        children = self._children(node)
        match node:
            case tree.InlineGroup():
                yield markdown.with_breaks("".join(map(self._inline, children)))
                children = []
            case tree.ListGroup():
                yield "\n".join(filter(None, (self._item(child, n) for n, child in enumerate(children, 1))))
                children = []
            case tree.GroupItem(label=tree.GroupLabel.SHEET):
                blocks = list(filter(None, self._sheet(children)))
                if blocks:
                    yield markdown.heading(node.name.removeprefix("sheet: "), 1)
                    yield from blocks
                children = []
            case tree.TitleItem() | tree.SectionHeaderItem():
                text = node.text
                if not text and children and isinstance(children[0], tree.InlineGroup):
                    text = self.text(children.pop(0))
                level = node.level + self._levels_above_sections if hasattr(node, "level") else 1
                yield markdown.heading(text, level)
            case tree.CodeItem():
                yield markdown.fenced(node.text)
            case tree.TextItem():
                yield markdown.with_breaks(self._inline(node))
            case tree.TableItem():
                held = {cell.ref.cref for cell in node.data.table_cells if isinstance(cell, tree.RichTableCell)}
                yield from self._within(child for child in children if child.self_ref not in held)
                yield markdown.table(self._rows(node.data))
                children = []
            case tree.PictureItem(meta=tree.PictureMeta(tabular_chart=chart)) if chart:
                yield markdown.table(self._rows(chart.chart_data))
        yield from self._within(children)

    def _inline(self, node: Any) -> str:
        if isinstance(node, tree.FormulaItem):
            return f"${node.text}$"
        if not isinstance(node, tree.TextItem):
            return self.text(node)
        if not self._is_shown(node):
            return ""
        return _CHECKBOXES.get(node.label, "") + self._marked(node)

    def _marked(self, node: Any) -> str:
        text: str = node.text
        if not (self._with_scripts and node.formatting):
            return text
        if node.formatting.script != tree.Script.BASELINE:
            text = within(text, RAISED if node.formatting.script == tree.Script.SUPER else LOWERED)
        return within(text, STRUCK) if node.formatting.strikethrough else text

    def _item(self, node: Any, number: int) -> str:
        text = "\n".join(filter(str.strip, self._blocks(node))).replace("\n", "\n  ")
        if not text:
            return ""
        if not isinstance(node, tree.ListItem):
            return f"  {text}"
        default_marker = f"{number}." if node.enumerated else "-"
        return f"{node.marker.strip() or default_marker} {text}"

    def _sheet(self, children: list[Any]) -> Iterator[str]:
        """As one table. The converter starts another at each blank row or column, which parts values from headers."""
        cells = defaultdict[int, dict[int, str]](dict)
        others = []
        for node in children:
            if isinstance(node, tree.TableItem | tree.TextItem) and node.prov and node.content_layer in self._layers:
                box = node.prov[0].bbox
                rows = self._rows(node.data) if hasattr(node, "data") else [[node.text]]
                for number, row in enumerate(rows, round(box.t)):
                    cells[number] |= {column: text for column, text in enumerate(row, round(box.l)) if text}
            else:
                others.append(node)
        columns = sorted({column for row in cells.values() for column in row})
        yield markdown.table([cells[number].get(column, "") for column in columns] for number in sorted(cells))
        yield from self._within(others)

    def _rows(self, data: tree.TableData) -> list[list[str]]:
        """A merged cell's text stands in each row and column that it spans, unless it is alone in its row."""
        rows = [[""] * data.num_cols for _ in range(data.num_rows)]
        for cell in data.table_cells:
            text = self.text(cell.ref.resolve(self._document)) if isinstance(cell, tree.RichTableCell) else cell.text
            left, right = cell.start_col_offset_idx, min(cell.end_col_offset_idx, data.num_cols)
            if right - left == data.num_cols:
                right = left + 1
            for row in rows[cell.start_row_offset_idx : cell.end_row_offset_idx]:
                row[left:right] = [text] * (right - left)
        return rows
