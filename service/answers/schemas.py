"""Rewrites a JSON schema, as pydantic and zod write them, into one that llguidance can enforce."""

import functools
import json
import re
from collections.abc import Callable, Mapping
from typing import Any

Schema = dict[str, Any]

_HOLD_ONE = ("items", "additionalItems", "additionalProperties")
_HOLD_LISTS = ("items", "prefixItems", "anyOf", "oneOf", "allOf")
_HOLD_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_NEVER_ENFORCED = (
    *("not", "if", "then", "else", "contains", "minContains", "maxContains", "uniqueItems", "propertyNames"),
    *("dependencies", "dependentRequired", "dependentSchemas", "unevaluatedItems", "unevaluatedProperties"),
)
_UUID = "^[0-9a-f]{8}-[0-9a-f]{4}-%s[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"


class SchemaRewriter:
    """For one schema. Unless it is `lenient`, a restriction that cannot be enforced stays, and so is refused."""

    def __init__(self, root: Mapping[str, Any], is_valid: Callable[[Schema], bool], *, lenient: bool) -> None:
        self._root, self._lenient = root, lenient
        self._takes = functools.cache(lambda keyword, value: is_valid({"type": "string", keyword: json.loads(value)}))
        self.dropped: dict[str, None] = {}
        """The keywords that were left out."""

    def rewrite(self, schema: Any) -> Any:
        if not isinstance(schema, Mapping):
            return schema
        found = self._with_names(self._narrowed(dict(schema)))
        if found.get("uniqueItems") is False:
            del found["uniqueItems"]
        if version := re.fullmatch(r"uuid([1-8])", str(found.get("format"))):
            found.setdefault("pattern", _UUID % version[1])
            del found["format"]
        for keyword in [keyword for keyword in found if self._must_go(found, keyword)]:
            self.dropped[keyword] = None
            del found[keyword]
            if keyword == "patternProperties":  # or the properties that it allowed would be barred
                found.pop("additionalProperties", None)
        return {keyword: self._within(keyword, value) for keyword, value in found.items()}

    def _within(self, keyword: str, value: Any) -> Any:
        if keyword in _HOLD_MAPS and isinstance(value, Mapping):
            return {name: self.rewrite(one) for name, one in value.items()}
        if keyword in _HOLD_LISTS and isinstance(value, list):
            return list(map(self.rewrite, value))
        return self.rewrite(value) if keyword in _HOLD_ONE else value

    def _is_enforced(self, schema: Any, keyword: str) -> bool:
        return (
            not isinstance(schema, Mapping)
            or keyword not in schema
            or self._takes(keyword, json.dumps(schema[keyword]))
        )

    def _must_go(self, schema: Schema, keyword: str) -> bool:
        """An unknown format is a mere annotation. A known one stands in for a pattern, as for zod's e-mail address."""
        if keyword == "format":
            return not self._is_enforced(schema, keyword)
        if keyword == "pattern":
            has_format = "format" in schema and self._is_enforced(schema, "format")
            return (self._lenient or has_format) and not self._is_enforced(schema, keyword)
        if keyword == "patternProperties" and self._lenient and isinstance(schema[keyword], Mapping):
            return not all(self._is_enforced({"pattern": name}, "pattern") for name in schema[keyword])
        return self._lenient and keyword in _NEVER_ENFORCED

    def _narrowed(self, schema: Schema) -> Schema:
        """A number will do for pydantic's Decimal, whose other form is a string with a look-ahead."""
        choices = schema.get("anyOf")
        if isinstance(choices, list) and any(
            isinstance(one, Mapping) and one.get("type") == "number" for one in choices
        ):
            schema["anyOf"] = [one for one in choices if self._is_enforced(one, "pattern")]
        return schema

    def _with_names(self, schema: Schema) -> Schema:
        """Says in other keywords what a record's `propertyNames` says."""
        names, values = self._followed(schema.get("propertyNames")), schema.get("additionalProperties", True)
        if not isinstance(names, Mapping) or schema.keys() & {"properties", "patternProperties"}:
            return schema
        rest = {keyword: value for keyword, value in schema.items() if keyword != "propertyNames"}
        rules = names.keys() - {"type", "title", "description"}
        if rules == {"enum"} and isinstance(names["enum"], list):
            return rest | {"properties": dict.fromkeys(map(str, names["enum"]), values), "additionalProperties": False}
        if rules == {"pattern"} and isinstance(names["pattern"], str):
            return rest | {"patternProperties": {names["pattern"]: values}, "additionalProperties": False}
        return schema if rules else rest

    def _followed(self, schema: Any) -> Any:
        """pydantic refers to an enumeration by name."""
        found = isinstance(schema, Mapping) and re.fullmatch(r"#/\$defs/(\w+)", str(schema.get("$ref")))
        named = self._root.get("$defs")
        return named.get(found[1], schema) if found and isinstance(named, Mapping) else schema
