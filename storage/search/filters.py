"""Filters on documents' metadata and ids.

Each value in the metadata is a row of `attributes`, spelled so that it sorts within its type. A filter's fields and
values are only ever parameters of one fixed statement, and `$and`, `$or` and `$ne` are worked out on sets of numbers.
The spelling is stored, so a change to it needs a migration.
"""

import hashlib
import json
import math
import operator
import re
import struct
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, reduce
from itertools import count
from typing import Any, Literal

import numpy as np
import sqlalchemy as sa

from storage.db.numbers import numbers_of
from storage.db.schema import attributes, documents
from storage.document import Document
from storage.errors import UserError
from storage.keys import place_of
from storage.kv.references import in_parts

MAX_CONDITIONS, MAX_LISTED = 256, 10_000
_SORTED_CHARACTERS, _LONGEST_FIELD = 128, 512
_ID = "$id"
_ORDERINGS: dict[str, Callable[[Any, Any], Any]] = {
    "$gt": operator.gt,
    "$gte": operator.ge,
    "$lt": operator.lt,
    "$lte": operator.le,
}
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,37})(\.[0-9]{1,38})?([eE][+-]?[0-9]{1,2})?")  # so 007 stays a code
_EXACT_INTEGERS = 1 << 53


class FilterError(UserError):
    """A filter is not well formed."""


@dataclass(frozen=True)
class Comparison:
    field: str
    operator: str
    values: tuple[str, ...]
    """As they are `spelled`, unless they are ids."""


@dataclass(frozen=True)
class Filter:
    operator: Literal["$and", "$or"]
    parts: tuple["Filter | Comparison", ...]


def spelled(value: str | float | bool | None) -> str:
    """Its first letter is its type."""
    if isinstance(value, str):
        rest = hashlib.sha256(value.encode()).hexdigest() if len(value) > _SORTED_CHARACTERS else ""
        return f"s{value[:_SORTED_CHARACTERS]}{rest}"
    if value is None or isinstance(value, bool):
        return f"b{value}"
    (bits,) = struct.unpack(">Q", struct.pack(">d", max(-sys.float_info.max, min(value, sys.float_info.max)) + 0.0))
    rest = f"{int(value) % (1 << 128):032x}" if _EXACT_INTEGERS <= abs(value) < math.inf else ""
    return f"n{bits ^ ((1 << 64) - 1 if bits >> 63 else 1 << 63):016x}{rest}"


def _leaves(value: Any, path: str) -> Iterator[tuple[str, str]]:
    if len(path) > _LONGEST_FIELD:
        return
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _leaves(inner, f"{path}.{name}")
    elif isinstance(value, list):
        for inner in value:
            yield from _leaves(inner, path)
    else:
        yield path, spelled(value)


def _attributes_of(document: Document) -> set[tuple[str, str]]:
    """A table's cells have no type, so one that spells a number is both that and a string."""
    values = list(document.metadata.items())
    if document.is_row:
        cells = [(name, cell) for name, cell in values if isinstance(cell, str)]
        values += [(name, json.loads(cell)) for name, cell in cells if _NUMBER.fullmatch(cell)]
    return {leaf for name, value in values for leaf in _leaves(value, name)}


def index_metadata(connection: sa.Connection, number: int, shelf: int, document: Document) -> None:
    found = _attributes_of(document)
    fields = {path: place_of(str(shelf), path) for path in {path for path, _ in found}}
    connection.execute(attributes.delete().filter_by(document=number))
    for some in in_parts(found):
        rows = [{"field": fields[path], "value": value, "document": number} for path, value in some]
        connection.execute(attributes.insert(), rows)


def parse_filter(given: Any, *, of_key: bool = False) -> Filter:
    """A key's filter that bars a number or `true` also bars its spelling, since a folder's tags are strings."""
    conditions, listed = count(1), count(1)

    def scalar(value: Any, field: str) -> str:
        if isinstance(value, dict | list):
            raise FilterError(f"{field!r:.80} is compared with a list or an object. Use $in, or a field such as a.b")
        if next(listed) > MAX_LISTED:
            raise FilterError(f"a filter may have {MAX_LISTED:,} values at most")
        if field != _ID:
            return spelled(value)
        if not isinstance(value, str):
            raise FilterError("$id is compared with strings. Put the id in quotes")
        return value

    def comparison(field: str, operator: str, value: Any) -> Comparison:
        if operator not in ("$eq", "$ne", "$in", *_ORDERINGS):
            raise FilterError(f"{operator!r:.80} is none of $eq, $ne, $in, {', '.join(_ORDERINGS)}")
        if operator == "$in" and not isinstance(value, list):
            raise FilterError("$in takes a list")
        if operator in _ORDERINGS and type(value) not in (str, int, float):
            raise FilterError(f"{operator} takes a number or a string")
        values = value if operator == "$in" else [value]
        if of_key and operator == "$ne" and (value is None or isinstance(value, int | float)):
            values = [value, json.dumps(value)]
        return Comparison(field, operator, tuple(scalar(one, field) for one in values))

    def condition(name: str, value: Any) -> Filter:
        if name in ("$and", "$or"):
            if not value or not isinstance(value, list):
                raise FilterError(f"{name} takes a list of filters")
            return Filter("$or" if name == "$or" else "$and", tuple(map(group, value)))
        if name.startswith("$") and name != _ID:
            raise FilterError(f"{name!r:.80} is neither a field, $id, $and nor $or")
        if len(name) > _LONGEST_FIELD:
            raise FilterError(f"a field's name may have {_LONGEST_FIELD} characters at most")
        operators = value if isinstance(value, dict) and value else {"$eq": value}
        return Filter("$and", tuple(comparison(name, *pair) for pair in operators.items()))

    def group(wanted: Any) -> Filter:
        if not isinstance(wanted, dict):
            raise FilterError("a filter is an object")
        if any(next(conditions) > MAX_CONDITIONS for _ in wanted or [None]):
            raise FilterError(f"a filter may have {MAX_CONDITIONS} conditions at most")
        return Filter("$and", tuple(condition(*pair) for pair in wanted.items()))

    return group(given)


def passes(wanted: Filter, document: Document) -> bool:
    """As `matching` would find, for a document that need not be stored."""
    values = {_ID: [str(document.id)]}
    for path, value in _attributes_of(document):
        if path != _ID:
            values.setdefault(path, []).append(value)

    def holds(part: Filter | Comparison) -> bool:
        if isinstance(part, Filter):
            results = map(holds, part.parts)
            return any(results) if part.operator == "$or" else all(results)
        own = values.get(part.field, [])
        if part.operator in _ORDERINGS:
            bound = part.values[0]
            of_its_type = [value for value in own if part.field == _ID or value[0] == bound[0]]
            return any(_ORDERINGS[part.operator](value, bound) for value in of_its_type)
        is_listed = any(value in part.values for value in own)
        return not is_listed if part.operator == "$ne" else is_listed

    return holds(wanted)


def matching(connection: sa.Connection, wanted: Filter, tenant: str, collections: Sequence[str]) -> np.ndarray:
    """The numbers of the documents that pass."""
    shelves = [place_of(tenant, name) for name in collections]
    own = (documents.c.tenant == tenant, documents.c.collection.in_(collections))

    @cache
    def all_documents() -> np.ndarray:
        return numbers_of(connection, documents.c.number, *own)

    def compared(part: Comparison) -> np.ndarray:
        if part.field == _ID:
            return numbers_of(connection, documents.c.number, *own, _compared_id(part))
        field = attributes.c.field.in_([place_of(str(shelf), part.field) for shelf in shelves])
        return numbers_of(connection, attributes.c.document, field, _compared(part))

    def evaluate(part: Filter | Comparison) -> np.ndarray:
        if isinstance(part, Filter):
            if not part.parts:
                return all_documents()
            sets = map(evaluate, part.parts)
            return reduce(np.union1d if part.operator == "$or" else lambda a, b: a[np.isin(a, b)], sets)
        shorter = [replace(part, values=tuple(some)) for some in in_parts(part.values)]
        found = np.concatenate([np.zeros(0, np.int64), *map(compared, shorter)])
        return np.setdiff1d(all_documents(), found) if part.operator == "$ne" else found

    return np.unique(evaluate(wanted))


def _compared_id(comparison: Comparison) -> sa.ColumnElement[bool]:
    if comparison.operator not in _ORDERINGS:
        return documents.c.id.in_(comparison.values)
    return sa.and_(_ORDERINGS[comparison.operator](documents.c.id, comparison.values[0]))


def _compared(comparison: Comparison) -> sa.ColumnElement[bool]:
    value = attributes.c.value
    if comparison.operator not in _ORDERINGS:
        return value.in_(comparison.values)
    bound = comparison.values[0]
    if comparison.operator.startswith("$gt"):
        return sa.and_(
            value > bound if comparison.operator == "$gt" else value >= bound, value < chr(ord(bound[0]) + 1)
        )
    return sa.and_(value < bound if comparison.operator == "$lt" else value <= bound, value >= bound[0])
