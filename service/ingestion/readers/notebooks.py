"""Jupyter notebooks: their cells, each with the text that it has put out."""

import json
import re
from collections.abc import Iterator
from typing import Any

from service.ingestion.readers import markdown
from service.ingestion.readers.markdown import Converted
from service.ingestion.readers.records import UnreadableError

_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_PICTURE_DATA = re.compile(r"data:image/[\w+.-]+;base64,[\w+/=]++")


def read_notebook(text: str) -> Converted:
    try:
        notebook = json.loads(text)
    except ValueError as error:
        raise UnreadableError(f"is not valid JSON: {error}") from error
    if not (isinstance(notebook, dict) and isinstance(cells := notebook.get("cells"), list)):
        raise UnreadableError("is no notebook of Jupyter's format 4; open it and save it again")
    return Converted("\n\n".join(block for cell in cells for block in _blocks(cell)))


def _blocks(cell: dict[str, Any]) -> Iterator[str]:
    if source := "".join(cell.get("source", "")).rstrip():
        yield markdown.fenced(source) if cell.get("cell_type") == "code" else _PICTURE_DATA.sub("", source).lstrip("\n")
    if shown := _COLOUR.sub("", "\n".join(filter(None, map(_shown, cell.get("outputs", ()))))):
        yield f"Output:\n{markdown.fenced(shown)}"


def _shown(output: dict[str, Any]) -> str:
    if output.get("output_type") == "error":
        return f"{output.get('ename')}: {output.get('evalue')}"
    data = output.get("data", {})
    return "".join(output.get("text") or data.get("text/markdown") or data.get("text/plain", "")).rstrip()
