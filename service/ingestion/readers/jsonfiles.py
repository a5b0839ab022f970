"""A JSON or JSONL file, as rows, a table or one text. The content tells which, and JSONL is read a line at a time."""

import json
import re
from collections.abc import Iterator
from io import StringIO
from itertools import chain, islice
from typing import Any, TextIO

import pyjson5

from service.ingestion.readers import markdown
from service.ingestion.readers.json_lists import has_text, is_usual_list, wrapped_list
from service.ingestion.readers.records import Fields, UnreadableError
from service.ingestion.readers.rows import NoRowsError, Row, is_blank

_NOT_SPACE = re.compile(r"\S")
_STRING_OR_COMMENT = re.compile(r""""(?:[^"\\]++|\\.)*+"|'(?:[^'\\]++|\\.)*+'|//[^\n]*+|/\*.*?(?:\*/|\Z)""", re.DOTALL)
_DECODER = json.JSONDecoder(strict=False)  # a raw tab inside a string has only one reading
_STRING_OR_FRACTION = re.compile(rf"{_STRING_OR_COMMENT.pattern}|(?<![\w.])(-?\d++\.\d++(?![\w.]))", re.DOTALL)
_TEXT_SEARCH = 1000  # rows
_LONGEST_JSON5 = 1 << 24
_DEEPEST_JSON5 = 200
_CELLS_PER_VALUE = 8  # records that share fewer fields make no table

Value = tuple[int | None, Any]
"""With its line. What is not valid is an UnreadableError."""


def json_rows(stream: TextIO, fields: Fields) -> Iterator[Row]:
    _, items = _items(_values(stream), fields)
    rows = (row for line, value in items for row in _row(line, value, fields))
    head: list[Row] = []
    has_flags = bool(fields.text or fields.id or fields.title)
    for row in islice(rows, _TEXT_SEARCH):
        head.append(row)
        if has_flags or has_text(row.values, fields):
            break
    else:
        if head:
            raise NoRowsError
    yield from chain(head, rows)


def whole_json(stream: TextIO, fields: Fields) -> str:
    """Records without a text field are a table. All else is as it is written."""
    written = stream.read()
    values = list(_values(StringIO(_STRING_OR_FRACTION.sub(_exact, written))))
    try:
        name, items = _items(iter(values), fields)
    except NoRowsError:
        return _as_written(written)
    if name is not None and len(values[0][1]) > 1 and not is_usual_list(name):  # such as an invoice with its total
        return _as_written(written)
    records = []
    for line, value in items:
        if isinstance(value, UnreadableError):
            raise UnreadableError(str(value), line)
        if not is_blank(value):
            records.append(value)
    if not all(isinstance(record, dict) for record in records):
        return _as_written(written)
    header = list(dict.fromkeys(chain.from_iterable(records)))
    if len(header) * len(records) > _CELLS_PER_VALUE * sum(map(len, records)):
        return _as_written(written)
    table = markdown.table([header, *([_cell(record.get(field)) for field in header] for record in records)])
    return table if name is None or is_usual_list(name) else f"{name}\n\n{table}"


def _exact(found: re.Match[str]) -> str:
    """A number that a float would change, as 1.10 or a long amount, becomes a string."""
    fraction = found[1]
    return f'"{fraction}"' if fraction and repr(float(fraction)) != fraction else found[0]


def _cell(value: Any) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _as_written(written: str) -> str:
    """But with its strings' characters in place of their codes, so that a search finds them."""

    def unescaped(found: re.Match[str]) -> str:
        try:
            return json.dumps(_DECODER.decode(found[0]), ensure_ascii=False).encode().decode()
        except ValueError:  # a comment, a string that only JSON5 has, or one with half an emoji
            return found[0]

    return _STRING_OR_COMMENT.sub(unescaped, written.rstrip().lstrip("\n"))


def _items(values: Iterator[Value], fields: Fields) -> tuple[str | None, Iterator[Value]]:
    """What may be rows, and the name of their list if an object wraps them."""
    head = list(islice(values, 2))
    only = head[0][1] if len(head) == 1 else None
    if isinstance(only, list):
        return None, ((None, item) for item in only)
    if isinstance(only, dict) and not has_text(only, fields):
        name = wrapped_list(only, fields)
        if name is not None:
            return name, ((None, item) for item in only[name])
        if fields.text is None and not all(map(is_blank, only.values())):
            raise NoRowsError
    return None, chain(head, values)


def _values(stream: TextIO) -> Iterator[Value]:
    """A file that fails from its start may be JSON5, which allows comments and trailing commas."""
    values = _strict_values(stream)
    first = next(values, None)
    if first is None:
        return values
    if not isinstance(first[1], UnreadableError):
        return chain([first], values)
    stream.seek(0)
    text = stream.read(_LONGEST_JSON5)
    if stream.read(1):
        return _strict_values(stream)
    try:
        return iter([(1, pyjson5.decode(text, maxdepth=_DEEPEST_JSON5))])
    except (pyjson5.Json5Exception, ValueError):
        return _strict_values(stream)


def _strict_values(stream: TextIO) -> Iterator[Value]:
    stream.seek(0)
    spans_lines = _spans_lines(list(islice(filter(str.strip, stream), 3)))
    stream.seek(0)
    return _spanning_values(stream.read()) if spans_lines else _line_values(stream)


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


def _line_values(stream: TextIO) -> Iterator[Value]:
    for number, written in enumerate(stream, 1):
        line = written.lstrip("\ufeff").rstrip()  # joined files keep their byte-order marks
        if line:
            try:
                yield number, _DECODER.decode(line)
            except (ValueError, RecursionError) as error:
                yield number, _invalid(error)


def _spanning_values(text: str) -> Iterator[Value]:
    """One value, or several in a row as jq prints them. Nothing after a syntax error can be trusted."""
    line = 1
    start = end = 0
    while True:
        found = _NOT_SPACE.search(text, end)
        if found is None:
            return
        line += text.count("\n", start, found.start())
        start = found.start()
        try:
            value, end = _DECODER.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            yield getattr(error, "lineno", line), _invalid(error)
            return
        yield line, value


def _row(line: int | None, value: Any, fields: Fields) -> Iterator[Row]:
    """Nothing for an empty row."""
    if isinstance(value, UnreadableError):
        yield Row(line, value)
    elif isinstance(value, dict):
        if not all(map(is_blank, value.values())):
            yield Row(line, value)
    elif isinstance(value, str):
        if not is_blank(value):
            yield Row(line, {fields.text or "text": value})
    elif value is not None:
        yield Row(line, UnreadableError("is neither a JSON object nor a string"))
