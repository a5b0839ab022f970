"""Turns a row of a table or JSON file into a document."""

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from service.ingestion.readers.records import Fields, UnreadableError
from storage.document import Document

Role = Literal["text", "id", "title"]

_USUAL = {"text": ("text", "content", "page_content", "contents"), "id": ("id", "_id"), "title": ("title",)}
_MAX_DEPTH = 60  # with the request around it, metadata stays within the server's default limit


@dataclass(frozen=True)
class Row:
    """A bad row is given too, so that mending it leaves the numbers of the others as they were."""

    line: int | None
    values: Mapping[str, Any] | UnreadableError
    is_total: bool = False


class NoRowsError(Exception):
    """The file is one document, and not one for each row. It comes before any row."""


def names_for(role: Role, names: Iterable[str], fields: Fields) -> list[str]:
    """The names that could hold the role. A flag's exact spelling outranks other letter cases."""
    flag, names = getattr(fields, role), list(names)
    if flag is not None and flag in names:
        return [name for name in names if name == flag]
    wanted = _USUAL[role] if flag is None else (flag.strip().casefold(),)
    return [name for name in names if name.strip().casefold() in wanted]


def name_for(role: Role, names: list[str], fields: Fields) -> str | None:
    found, flag = names_for(role, names, fields), getattr(fields, role)
    if len(found) > 1:
        fix = f"choose one with --{role}-field" if len(set(found)) > 1 else "rename one"
        raise UnreadableError(f"{listed(found)} could each be the {role}; {fix}")
    if not found and (role == "text" or (role == "id" and flag is not None)):
        what = f"{role} field" if flag is None else f"field {flag!r}"
        raise UnreadableError(f"has no {what} among {listed(names)}; name the right one with --{role}-field")
    return found[0] if found else None


def listed(names: list[str]) -> str:
    return ", ".join(repr(name[:40]) for name in names[:12]) + (", ..." if len(names) > 12 else "")


def is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def document_of(values: Mapping[str, Any], default_id: str, fields: Fields) -> Document:
    rest = dict(values)
    text, id, title = (_take(role, rest, fields) for role in ("text", "id", "title"))
    metadata = _take_metadata(rest)
    return Document(
        text, id=id.strip() or default_id, title=title.strip() or None, metadata=check_metadata(rest | metadata)
    )


def _take(role: Role, values: dict[str, Any], fields: Fields) -> str:
    name = name_for(role, list(values), fields)
    value = None if name is None else values.pop(name)
    if isinstance(value, dict) and list(value) == ["$oid"]:  # as mongoexport writes an id
        value = value["$oid"]
    if value is None or isinstance(value, str):
        return value or ""
    if role != "text" and (type(value) is int or (type(value) is float and math.isfinite(value))):
        return str(value).removesuffix(".0")
    shown = json.dumps(value)[:40]
    raise UnreadableError(f"the {role} in {name!r} is {shown}, not a string; name another field with --{role}-field")


def _take_metadata(values: dict[str, Any]) -> dict[str, Any]:
    """A `metadata` field that holds no object, in a table as JSON, stays a field like any other."""
    for name, value in values.items():
        if name.strip().casefold() == "metadata":
            try:
                found = json.loads(value) if isinstance(value, str) else value
            except (ValueError, RecursionError):
                continue
            if found is None or isinstance(found, dict):
                del values[name]
                return found or {}
    return {}


def check_metadata(metadata: dict[str, Any]) -> dict[str, Any]:
    _check_metadata(metadata, _MAX_DEPTH)
    return metadata


def _check_metadata(value: Any, depth: int) -> None:
    if isinstance(value, float) and not math.isfinite(value):
        raise UnreadableError(f"its metadata holds {json.dumps(value)}, which JSON does not allow; write null instead")
    if isinstance(value, dict | list):
        if not depth:
            raise UnreadableError(f"its metadata is nested more than {_MAX_DEPTH} deep")
        for item in value.values() if isinstance(value, dict) else value:
            _check_metadata(item, depth - 1)
