"""The rows of a JSON or JSONL file. The content tells which it is, and JSONL is read a line at a time."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any, TextIO

from service.ingestion.readers.records import Fields, UnreadableError
from service.ingestion.readers.rows import NoRowsError, Row, is_blank, listed, names_for

_NOT_SPACE = re.compile(r"\S")
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"')
_DECODER = json.JSONDecoder(strict=False)  # a raw tab inside a string has only one reading


def json_rows(stream: TextIO, fields: Fields) -> Iterator[Row]:
    spans_lines = _spans_lines(list(islice(filter(str.strip, stream), 3)))
    stream.seek(0)
    values = _spanning_values(stream.read()) if spans_lines else _line_values(stream)
    if len(head := list(islice(values, 2))) == 1 and _is_settings(head[0][1], fields):
        raise NoRowsError
    items = _items(head[0][1], fields) if len(head) == 1 else None
    for line, value in chain(head, values) if items is None else ((None, item) for item in items):
        yield from _row(line, value, fields)


def _is_settings(value: Any, fields: Fields) -> bool:
    """A file's only value is, if it is an object with no text, no id and no list that could be of documents."""
    if not isinstance(value, dict) or fields.text or any(names_for(role, value, fields) for role in ("text", "id")):
        return False
    lists = [items for items in value.values() if isinstance(items, list)]
    wraps = any(len(value) == 1 or any(isinstance(item, dict) for item in items) for items in lists)
    return not wraps and not all(map(is_blank, value.values()))


def unescaped(text: str) -> str:
    """JSON as it is written, but with its strings' characters in place of their codes, so that a search finds them."""
    return _STRING.sub(lambda found: json.dumps(_DECODER.decode(found[0]), ensure_ascii=False), text)


def _spans_lines(head: list[str]) -> bool:
    """Whether the first line opens a value that goes on, rather than being a row, whole or broken."""
    if not head:
        return False
    if head[0].strip() == "{" or head[0].lstrip().startswith("[") or head[0].rstrip().endswith("["):
        return True
    text = "".join(head).strip()
    try:
        return _DECODER.raw_decode(text)[1] > len(head[0].strip())
    except json.JSONDecodeError as error:
        return error.pos >= len(text)
    except (ValueError, RecursionError):
        return False


def _invalid(error: ValueError | RecursionError) -> UnreadableError:
    if isinstance(error, json.JSONDecodeError):
        return UnreadableError(f"is not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}")
    return UnreadableError("is JSON that is nested too deeply or holds too long a number")


def _line_values(stream: TextIO) -> Iterator[tuple[int | None, Any]]:
    for number, line in enumerate(stream, 1):
        if line := line.lstrip("\ufeff").rstrip():  # joined files keep their byte-order marks
            try:
                yield number, _DECODER.decode(line)
            except (ValueError, RecursionError) as error:
                yield number, _invalid(error)


def _spanning_values(text: str) -> Iterator[tuple[int | None, Any]]:
    """One value, or several in a row as jq prints them. Nothing after a syntax error can be trusted."""
    line, start, end = 1, 0, 0
    while found := _NOT_SPACE.search(text, end):
        line, start = line + text.count("\n", start, found.start()), found.start()
        try:
            value, end = _DECODER.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            yield getattr(error, "lineno", line), _invalid(error)
            return
        yield line, value


def _items(value: Any, fields: Fields) -> list[Any] | None:
    """The rows in a file's only value, or None if it is a row itself."""
    if not isinstance(value, dict):
        return value if isinstance(value, list) else None
    if any(isinstance(value[name], str) for name in names_for("text", value, fields)):
        return None
    lists = [
        name
        for name, items in value.items()
        if isinstance(items, list) and (len(value) == 1 or any(isinstance(item, dict) for item in items))
    ]
    if len(lists) > 1:
        raise UnreadableError(f"{listed(lists)} could each be the list of documents; keep one of them in the file")
    if lists and names_for("id", value, fields):
        raise UnreadableError(
            f"could be one document or the list in {lists[0]!r}; name its text with --text-field, or remove its id"
        )
    return list(value[lists[0]]) if lists else None


def _row(line: int | None, value: Any, fields: Fields) -> Iterator[Row]:
    """Nothing for an empty row."""
    if isinstance(value, UnreadableError):
        yield Row(line, value)
    elif isinstance(value, dict):
        if not all(map(is_blank, value.values())):
            yield Row(line, value)
    elif not is_blank(value):
        bare = {fields.text or "text": value}
        yield Row(line, bare if isinstance(value, str) else UnreadableError("is neither a JSON object nor a string"))
