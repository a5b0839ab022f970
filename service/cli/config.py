"""The file of `serve --config`: options by their long names, and named keys.

Values are read as they are written, since YAML would make a truth value of `no` and an octal number of `0123`.
The file holds secrets, so a message gives a line's number and never its text.
"""

import difflib
import json
import math
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, get_args

import typer
import yaml

from service.settings import DEFAULT_TENANT, ApiKey, Role, digest_of
from storage.errors import UserError
from storage.search.bounds import spell_bounds
from storage.search.filters import FilterError, parse_filter

_LARGEST = 16 << 20
_MOST_VALUES = 20_000  # in a filter. A few aliases can spell billions.
_KEY_FIELDS = ("name", "key", "tenant", "role", "collections", "filter")
_KEYS = "kvblend.keys"
_PLAIN_TAGS = {f"tag:yaml.org,2002:{kind}" for kind in ("str", "seq", "map")}
_NOTHING = ("", "~", "null", "Null", "NULL")
_LITERAL = re.compile(r"true|false|null|-?(0|[1-9][0-9]{0,37})(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_WORD = re.compile(r"[\w-]{1,40}")
_VARIABLE = re.compile(r"\$\{.*\}|\$[A-Z_]+")


class _Fault(Exception):
    def __init__(self, node: yaml.Node, message: str) -> None:
        super().__init__(f"line {node.start_mark.line + 1}: {message}")


def load(context: typer.Context, path: Path | None) -> None:
    """Makes the file's options the command's defaults, so that the command line and the environment win."""
    if path is None:
        return
    try:
        context.default_map, context.meta[_KEYS] = _settings(context, _compose(path))
    except _Fault as fault:
        raise UserError(f"{path}, {fault}.") from None
    except RecursionError:
        raise UserError(f"{path} is nested too deeply.") from None


def keys_of(context: typer.Context) -> tuple[ApiKey, ...]:
    return tuple(context.meta.get(_KEYS, ()))


def _compose(path: Path) -> yaml.Node:
    try:
        with path.expanduser().open("rb") as file:
            content = file.read(_LARGEST + 1)
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from None
    if len(content) > _LARGEST:
        raise UserError(f"{path} is over the limit of {_LARGEST >> 20} MiB for a config file.")
    try:
        top: yaml.Node | None = yaml.compose(content, yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = "Check its brackets and its indentation, which is by spaces, and put a key in quotes"
        raise UserError(f"{path}, line {line}: this is not one valid YAML document. {hint}.") from None
    except yaml.YAMLError:
        raise UserError(f"{path} is not text in UTF-8 or UTF-16.") from None
    if top is None:
        raise UserError(f"{path} is empty.")
    return top


def _settings(context: typer.Context, top: yaml.Node) -> tuple[dict[str, Any], list[ApiKey]]:
    options = {
        flag.removeprefix("--"): option
        for option in context.command.params
        for flag in (*option.opts, *option.secondary_opts)
        if option.name != "config"
    }
    fields = _fields(top, "the file", [*options, "keys"], is_entry=True)
    keys = _keys(fields.pop("keys")) if "keys" in fields else []
    defaults: dict[str, Any] = {}
    for flag, node in fields.items():
        option = options[flag]
        name = str(option.name)
        if name in defaults:
            raise _Fault(node, f"{flag} and its opposite are both given")
        given = _texts(node, flag) if option.multiple else _text(node, flag)
        try:
            value = option.type_cast_value(context, given)
        except typer.BadParameter as error:
            raise _Fault(node, f"{flag}: {' '.join(error.message.split()).rstrip('.')}") from None
        defaults[name] = not value if f"--{flag}" in option.secondary_opts else given
    for key in defaults.get("api_keys", ()):
        _refuse_variable(fields["api-key"], key.rpartition(":")[2])
    return defaults, keys


def _keys(node: yaml.Node) -> list[ApiKey]:
    if not isinstance(node, yaml.SequenceNode) or not node.value:
        raise _Fault(node, "keys takes a list of one or more, such as [{name: bob, key: SECRET}]")
    keys: dict[str, ApiKey] = {}
    digests = set()
    for entry in node.value:
        key = _key(entry)
        if key.name in keys:
            raise _Fault(entry, "an earlier key has the same name")
        if key.digest in digests:
            raise _Fault(entry, "an earlier key has the same secret")
        keys[key.name] = key
        digests.add(key.digest)
    for entry, key in zip(node.value, keys.values(), strict=True):
        if digest_of(key.name) in digests:
            raise _Fault(entry, "a key's name goes to the log, so it cannot be a secret")
    return list(keys.values())


def _key(entry: yaml.Node) -> ApiKey:
    is_entry = isinstance(entry, yaml.MappingNode) and any(name.value in ("name", "key") for name, _ in entry.value)
    fields = _fields(entry, "a key", _KEY_FIELDS, is_entry=is_entry)
    for required in ("name", "key"):
        if required not in fields:
            raise _Fault(entry, f"each of the keys needs a `{required}`")
    name = _text(fields["name"], "name")
    if not name.isprintable() or len(name) > 128:
        raise _Fault(fields["name"], "a name is up to 128 printable characters")
    secret = _text(fields["key"], "key")
    if not (secret.isascii() and secret.strip().isprintable()):
        raise _Fault(fields["key"], "a key is printable ASCII")
    _refuse_variable(fields["key"], secret)
    tenant = _text(fields["tenant"], "tenant") if "tenant" in fields else DEFAULT_TENANT
    role: Any = _text(fields["role"], "role") if "role" in fields else "write"
    if role not in get_args(Role):
        raise _Fault(fields["role"], "role is read or write")
    collections = _texts(fields["collections"], "collections") if "collections" in fields else None
    wanted = _filter(fields["filter"]) if "filter" in fields else None
    return ApiKey(name, digest_of(secret), tenant, role, spell_bounds(collections, wanted), is_named=True)


def _refuse_variable(node: yaml.Node, secret: str) -> None:
    if _VARIABLE.fullmatch(secret):
        raise _Fault(node, "variables are not expanded here, so anyone could guess this key. Write the key itself")


def _fields(node: yaml.Node, what: str, known: Collection[str], *, is_entry: bool) -> dict[str, yaml.Node]:
    """Unless the mapping `is_entry` of the kind that is expected, a name in it may be a misplaced secret."""
    if not isinstance(node, yaml.MappingNode):
        raise _Fault(node, f"{what} must be a mapping of names to values")
    fields: dict[str, yaml.Node] = {}
    for label, value in node.value:
        written = str(label.value).removeprefix("--")
        name = written.replace("_", "-")
        if name not in known:
            close = difflib.get_close_matches(name.lower(), known, 1, 0.7)
            is_word = bool(_WORD.fullmatch(written)) and bool(close or (is_entry and value.value != ""))
            field = f"no field {written!r}" if is_word else "no such field"
            raise _Fault(label, f"{what} has {field}. {_hint(name, close, known)}")
        if name in fields:
            raise _Fault(label, f"{name} is given twice")
        fields[name] = value
    return fields


def _hint(name: str, close: list[str], known: Collection[str]) -> str:
    if known == _KEY_FIELDS:
        return f"Its fields are {', '.join(known)}, each with a colon and a space behind it"
    if name in _KEY_FIELDS:
        return "It belongs in an entry of `keys`"
    return f"The nearest is {close[0]}" if close else "`kvblend serve --help` lists the options"


def _text(node: yaml.Node, name: str) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise _Fault(node, f"{name} takes one value")
    _check_scalar(node)
    if not node.value.strip() or (not node.style and node.value in _NOTHING):
        raise _Fault(node, f"{name} has no value. Give it one, or leave it out")
    return str(node.value)


def _check_scalar(node: yaml.Node) -> None:
    if node.tag not in _PLAIN_TAGS:
        raise _Fault(node, "YAML's tags are not read. Put a value that starts with ! in quotes")
    if re.search("[\ud800-\udfff]", node.value):
        raise _Fault(node, "an escape spells half a character. Write the character itself")


def _texts(node: yaml.Node, name: str) -> list[str]:
    items = node.value if isinstance(node, yaml.SequenceNode) else [node]
    if not items:
        raise _Fault(node, f"{name} is an empty list. Give it a value, or leave it out")
    return [_text(item, name) for item in items]


def _filter(top: yaml.Node) -> Mapping[str, Any]:
    count = 0

    def value_of(node: yaml.Node) -> Any:
        nonlocal count
        count += 1
        if count > _MOST_VALUES:
            raise _Fault(top, "the filter is too large")
        if isinstance(node, yaml.SequenceNode):
            return [value_of(item) for item in node.value]
        if isinstance(node, yaml.ScalarNode):
            return _compared(node)
        fields = {_text(label, "a filter's field"): value_of(value) for label, value in node.value}
        if len(fields) < len(node.value):
            raise _Fault(node, "the filter has a field twice. Join the conditions with $and or $or")
        if not fields:
            raise _Fault(node, "an empty filter would let every document through. Give it a condition, or leave it out")
        return fields

    wanted: Mapping[str, Any] = value_of(top)
    try:
        parse_filter(wanted)
    except FilterError as error:
        raise _Fault(top, f"filter: {error}") from None
    return wanted


def _compared(node: yaml.ScalarNode) -> Any:
    """A value in a filter has the type that it would have in JSON, and else is a string."""
    _check_scalar(node)
    if node.style:
        return node.value
    if not node.value:
        raise _Fault(node, "the filter lacks a value here")
    if node.value.lower() in ("true", "false", "null", "~") and not _LITERAL.fullmatch(node.value):
        raise _Fault(node, "write true, false or null in small letters, or put a string in quotes")
    value = json.loads(node.value) if _LITERAL.fullmatch(node.value) else node.value
    if isinstance(value, float) and not math.isfinite(value):
        raise _Fault(node, "this number is too large. Put a string in quotes")
    return value
