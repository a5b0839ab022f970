"""The metadata at the top of a text file: YAML between lines of ---, or TOML between lines of +++."""

import json
import re
import tomllib
from typing import Any

import yaml

_FRONT = re.compile(r"(---|\+\+\+)[ \t]*+\n((?:[^\n]*+\n){1,200}?)\1[ \t]*+(?:\n|\Z)")
_NAMES_A_FIELD = re.compile(r"(?m)^[\w-]+ *[:=]")
_LITERAL = re.compile(r"true|false|null|0|-?[1-9]\d{0,17}|-?(0|[1-9]\d{0,8})\.\d{0,5}[1-9]")
_LONGEST = 1 << 16


def front_matter(text: str, warnings: list[str]) -> dict[str, Any]:
    """A text that merely opens with a rule has none."""
    found = _FRONT.match(text[:_LONGEST])
    if not found:
        return {}
    fence, source = found.groups()
    if not _NAMES_A_FIELD.search(source):
        return {}
    try:
        return _from_toml(source) if fence == "+++" else _from_yaml(source)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        warnings.append(f"its front matter is not taken as metadata: {' '.join(str(error).split()):.200}")
        return {}


def _from_toml(source: str) -> dict[str, Any]:
    """By way of JSON, which makes dates strings and refuses nan and inf."""
    as_json = json.dumps(tomllib.loads(source), default=lambda time: time.isoformat(), allow_nan=False)
    return dict(json.loads(as_json))


def _from_yaml(source: str) -> dict[str, Any]:
    if any(isinstance(event, yaml.AliasEvent) for event in yaml.parse(source, yaml.SafeLoader)):
        raise ValueError("it has an alias")  # a few of them can spell gigabytes
    top = yaml.compose(source, yaml.SafeLoader)
    return dict(_value(top)) if isinstance(top, yaml.MappingNode) else {}


def _value(node: yaml.Node) -> Any:
    """A scalar stays as it is written unless it is a plain number or truth value. YAML would make 1.1 of 1.10."""
    if isinstance(node, yaml.MappingNode):
        return {str(name.value): _value(value) for name, value in node.value}
    if isinstance(node, yaml.SequenceNode):
        return list(map(_value, node.value))
    is_plain = isinstance(node, yaml.ScalarNode) and not node.style
    literal = node.value or "null"
    return json.loads(literal) if is_plain and _LITERAL.fullmatch(literal) else node.value
