"""The formats that a request can hold its answer to: OpenAI's `response_format` and vLLM's `structured_outputs`."""

import json
from typing import Annotated, Any, Literal, Self

import llguidance
from llguidance.gbnf_to_lark import any_to_lark
from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from service.answers.grammars import Format, json_format, quoted
from service.errors import RequestError
from service.http.schemas.fields import Body
from service.http.schemas.parsing import read_json

_MOST_CHARACTERS = 256 << 10
_MOST_OBJECTS = 8192
_LONGEST_PATTERN = 32 << 10


class JsonSchema(Body):
    """It is followed whether or not it is `strict`."""

    name: str | None = None
    description: str | None = None
    definition: Annotated[dict[str, Any], Field(alias="schema")] = {"type": "object"}


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if self.type == "json_schema" and self.json_schema is None:
            raise ValueError("needs a json_schema")
        return self


def _read_schema(schema: Any) -> Any:
    return read_json(schema.encode()) if isinstance(schema, str) else schema


class StructuredOutputs(Body):
    model_config = ConfigDict(extra="forbid")

    json_schema: Annotated[
        dict[str, Any] | None,
        BeforeValidator(_read_schema, json_schema_input_type=dict[str, Any] | str),
        Field(alias="json"),
    ] = None
    json_object: Literal[True] | None = None
    regex: str | None = None
    choice: Annotated[list[str], Field(min_length=1, fail_fast=True)] | None = None
    grammar: str | None = None
    """In Lark or GBNF."""

    @model_validator(mode="after")
    def _has_one(self) -> Self:
        if len(self.model_fields_set) != 1:
            raise ValueError("takes exactly one of json, json_object, regex, choice and grammar")
        return self


def check_size(value: Any, param: str) -> None:
    """These limits keep the time to compile a format within a few seconds."""

    def check(found: int, most: int, what: str) -> None:
        if found > most:
            raise RequestError(f"{param} is too large: it may have {most:,} {what}.", param=param)

    objects = 0
    longest_pattern = 0
    waiting = [value]
    while waiting:
        item = waiting.pop()
        if isinstance(item, list):
            waiting += item
        elif isinstance(item, dict):
            objects += 1
            waiting += item.values()
            for key in ("pattern", "regex", "grammar"):
                if isinstance(item.get(key), str):
                    longest_pattern = max(longest_pattern, len(item[key]))
    check(len(json.dumps(value, ensure_ascii=False, separators=(",", ":"))), _MOST_CHARACTERS, "characters")
    check(objects, _MOST_OBJECTS, "JSON objects")
    check(longest_pattern, _LONGEST_PATTERN, "characters in a pattern or a grammar")


def format_of(response: ResponseFormat, structured: StructuredOutputs | None) -> Format | None:
    if structured and response.type != "text":
        raise RequestError("Give response_format or structured_outputs, not both.", param="structured_outputs")
    if structured is None:
        schema = response.json_schema.definition if response.json_schema else {"type": "object"}
        check_size(schema, "response_format")
        return None if response.type == "text" else json_format(schema)
    check_size(structured.model_dump(), "structured_outputs")
    if structured.choice:
        return {"lark_grammar": f"start: CHOICE\nCHOICE: {' | '.join(map(quoted, structured.choice))}"}
    if structured.regex is not None:
        return {"lark_grammar": f"start: /{llguidance.regex_to_lark(structured.regex)}/"}
    if structured.grammar is None:
        return json_format({"type": "object"} if structured.json_schema is None else structured.json_schema)
    try:
        return {"lark_grammar": any_to_lark(structured.grammar)}
    except Exception as error:  # the converter raises nothing narrower
        raise RequestError(f"The grammar cannot be read: {error!s:.300}", param="structured_outputs.grammar") from error
