"""Tells a JSON object that only wraps a list of rows from one that says something itself, as a ticket does."""

import re
from typing import Any

from service.ingestion.readers.records import Fields, UnreadableError
from service.ingestion.readers.rows import listed, names_for

_USUAL_LISTS = ("data", "documents", "docs", "texts", "results", "records", "rows")
_ABOUT_THE_LIST = re.compile(
    r"(?i)@odata\..*|[$_]?(schema|version|object|kind|ok|success|meta|links|pagination|paging|offset|limit|skip"
    r"|(total|count|next|prev|previous|has|per|page|cursor)[_-]?(count|results|items|pages?|more|next|size|cursor)?)"
)
_PROSE = re.compile(r"\S\s+\S|[^\x00-\x7f]")


def has_text(value: Any, fields: Fields) -> bool:
    return isinstance(value, dict) and any(isinstance(value[name], str) for name in names_for("text", value, fields))


def is_usual_list(name: str) -> bool:
    return name.casefold() in _USUAL_LISTS


def wrapped_list(wrapper: dict[str, Any], fields: Fields) -> str | None:
    """The name of its list of rows. What stands beside that is not stored, so in doubt there is none."""
    lists = [name for name, items in wrapper.items() if isinstance(items, list)]
    with_texts = [name for name in lists if any(has_text(item, fields) for item in wrapper[name])]
    if fields.text and len(with_texts) > 1:
        raise UnreadableError(f"{listed(with_texts)} could each be the list of documents; keep one of them in the file")
    if fields.text and with_texts:
        return with_texts[0]
    with_prose = {name for name, value in wrapper.items() if _has_prose(value)}
    own = {name for name in wrapper if not _ABOUT_THE_LIST.fullmatch(name)}
    is_record = names_for("id", wrapper, fields) or names_for("title", wrapper, fields)
    for name in lists:
        if not _may_be_rows(name, wrapper[name]) or not with_prose <= {name}:
            continue
        if with_texts == [name] and is_usual_list(name) and not is_record:
            return name
        if own <= {name}:
            return name
    return None


def _may_be_rows(name: str, items: list[Any]) -> bool:
    """A list of words or paths is a setting."""
    return is_usual_list(name) or not items or any(isinstance(item, dict) or _has_prose(item) for item in items)


def _has_prose(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_prose, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and bool(_PROSE.search(value))
