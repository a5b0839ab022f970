"""Jupyter notebooks: their cells, each with the text that it has put out."""

import json
import re
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from service.ingestion.readers import markdown
from service.ingestion.readers.decoding import without_terminal_codes
from service.ingestion.readers.markdown import Converted
from service.ingestion.readers.records import UnreadableError

_ADDRESS = re.compile(r"(<[^\n]*>)?")  # all that Python says of an object that has no text form
_PICTURE_DATA = re.compile(r"data:image/[\w+.-]+;base64,[\w+/=]++")


def read_notebook(text: str) -> Converted:
    try:
        notebook = json.loads(text)
    except ValueError as error:
        raise UnreadableError(f"is not valid JSON: {error}") from error
    cells = notebook.get("cells") if isinstance(notebook, dict) else None
    if not isinstance(cells, list):
        raise UnreadableError("is no notebook of Jupyter's format 4; open it and save it again")
    return Converted("\n\n".join(block for cell in cells for block in _blocks(cell)))


def _blocks(cell: dict[str, Any]) -> Iterator[str]:
    source = "".join(cell.get("source", "")).rstrip()
    if source and cell.get("cell_type") == "code":
        yield markdown.fenced(source)
    elif source:
        yield _PICTURE_DATA.sub("", source).lstrip("\n")
    parts = []
    for is_page, outputs in groupby(cell.get("outputs", ()), _is_page):
        if is_page:
            parts += [_page(output["data"]["text/html"]) for output in outputs]
        else:
            shown = without_terminal_codes("\n".join(filter(None, map(_shown, outputs))))
            if shown:
                parts.append(markdown.fenced(shown))
    if any(parts):
        yield "Output:\n" + "\n\n".join(filter(None, parts))


def _lacks_text(data: dict[str, Any]) -> bool:
    return "text/markdown" not in data and bool(_ADDRESS.fullmatch("".join(data.get("text/plain", "")).strip()))


def _is_page(output: dict[str, Any]) -> bool:
    data = output.get("data", {})
    return "text/html" in data and "text/latex" not in data and _lacks_text(data)


def _page(lines: str | list[str]) -> str:
    from service.ingestion.readers.webpage import read_page  # slow to import

    return read_page("".join(lines)).text


def _shown(output: dict[str, Any]) -> str:
    if output.get("output_type") == "error":
        return f"{output.get('ename')}: {output.get('evalue')}"
    data = output.get("data", {})
    if _lacks_text(data) and "text/latex" in data:
        return "".join(data["text/latex"]).strip()
    if _lacks_text(data) and "application/json" in data:
        return json.dumps(data["application/json"], ensure_ascii=False)
    return "".join(output.get("text") or data.get("text/markdown") or data.get("text/plain", "")).rstrip()
