"""Writes an answer's grammar in llguidance's dialect of Lark: a thinking block, and then tool calls or a format."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from blender.engine.restrictions import RulesCompiler
from blender.tokenizer.template_habits import (
    CALL_ID,
    CALL_NAME,
    CALL_TAGS,
    GEMMA_TAGS,
    GRANITE_TAG,
    HARMONY_TAGS,
    MISTRAL_TAGS,
    PYTHON_TAG,
    THINK_TAGS,
    CallFrame,
    ThinkTags,
)
from service.answers.reasoning import Thinking
from service.answers.schemas import Schema, SchemaRewriter
from service.answers.tool_calls import Calling

Format = Mapping[str, Any]
"""One of llguidance's grammars: it has a `json_schema` or a `lark_grammar`."""

# With free white space, a weak model pads its JSON until it runs out of tokens.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# Else every step would spell out all the text that the grammar leaves no choice in, however long.
_OPTIONS = '%llguidance {"no_forcing": true}'
_ANY = "/(?s:.*)/"


@dataclass(frozen=True)
class Function:
    name: str
    parameters: Mapping[str, Any]
    strict: bool


def json_format(schema: Mapping[str, Any], **options: bool) -> Format:
    return {"json_schema": {**schema, "x-guidance": _SPACING | options}}


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class GrammarWriter:
    """For one answer."""

    def __init__(self, rules_compiler: RulesCompiler, warnings: list[str]) -> None:
        self._warnings = warnings
        self._compiler, self._rules, self._parts = rules_compiler, list[str](), list[Format]()

    def finish(self, body: str, thinking: Thinking | None, tags: ThinkTags = THINK_TAGS) -> str:
        """`body` is an expression from the other methods."""
        if thinking:
            thought = self._through(tags.closing) + r" /\n{1,2}/?"
            opening = f"{self._tag(tags.opening)} {quoted(tags.label) if tags.label else ''}"
            body = f"{thought} ({body})" if thinking == "begun" else f"({opening} {thought})? ({body})"
        main = {"name": "main", "lark_grammar": "\n".join([_OPTIONS, f"start: {body}", *self._rules])}
        return json.dumps({"grammars": [main, *self._parts]})

    def channels(self, functions: Sequence[Function], *, text: str | None) -> str:
        """gpt-oss's answer: its thinking, and then a call of one of the functions, or else the expression `text`."""
        start, channel, constrain, message = map(self._tag, HARMONY_TAGS[:4])
        endings = [
            f'{quoted(f"commentary to=functions.{one.name} ")} {constrain} "json" {message} {self._arguments(one)}'
            for one in functions
        ]
        endings += [f'"final" {message} {text}'] if text else []
        thought = f'"analysis" {message} {self._through(HARMONY_TAGS[4])} {start} "assistant" {channel}'
        return f"{channel} ({thought})? ({' | '.join(endings)})"

    def any_text(self) -> str:
        return self._without(HARMONY_TAGS[4])

    def format(self, part: Format) -> str:
        if "json_schema" in part:
            part = {"json_schema": self._enforceable(part["json_schema"], "the schema", lenient=False)}
        return self._part(part)

    def _enforceable(self, schema: Mapping[str, Any], name: str, *, lenient: bool) -> Schema:
        rewriter = SchemaRewriter(schema, lambda one: self._is_valid(json_format(one)), lenient=lenient)
        rewritten: Schema = rewriter.rewrite(schema)
        if rewriter.dropped:
            self._warnings.append(f"In {name}, these could not all be enforced: {', '.join(rewriter.dropped)}.")
        return rewritten

    def _is_valid(self, part: Format) -> bool:
        return self._compiler.is_valid(json.dumps({"grammars": [part]}))

    def _part(self, part: Format) -> str:
        self._parts.append({"name": (name := f"part{len(self._parts)}"), **part})
        return f"@{name}"

    def calls(self, calling: Calling, functions: Sequence[Function]) -> str:
        """At least one call."""
        opening, rest = self._call_parts(calling, functions)
        return f"{self._tag(opening) if opening else ''} {rest}"

    def text_or_calls(self, calling: Calling, functions: Sequence[Function]) -> str:
        """Any text, but what would be taken for a call must be a valid one."""
        opening, rest = self._call_parts(calling, functions)
        if opening:
            return f"{self._without(opening)} | {self._through(opening)} {rest}"
        unlike_a_call = self._terminal(rf'{_ANY} & ~(/\s*/ ("{{" | {quoted(PYTHON_TAG)}) {_ANY})')
        return f"{unlike_a_call} | {rest}"

    def _call_parts(self, calling: Calling, functions: Sequence[Function]) -> tuple[str | None, str]:
        """The tag that the first call starts with, and the expression for all that follows it."""
        if isinstance(calling.form, CallFrame):
            return calling.form.tags[0], self._framed(calling.form, functions, parallel=calling.parallel)
        if calling.form == "mistral":
            opening, identity, arguments = MISTRAL_TAGS
            named = self._rule(f"({self._tag(identity)} /[a-zA-Z0-9]{{9}}/)? {self._tag(arguments)}")
            one = self._rule(" | ".join(f"{quoted(f.name)} {named} {self._arguments(f)}" for f in functions))
            return opening, f"{one} ({self._tag(opening)} {one})*" if calling.parallel else one
        if calling.form == "gemma":
            named = " | ".join(f"{quoted(f'call:{one.name}')} {self._arguments(one)}" for one in functions)
            rest = f"{self._rule(named)} {self._tag(GEMMA_TAGS[1])}"
            return GEMMA_TAGS[0], f"{rest} ({self._tag(GEMMA_TAGS[0])} {rest})*" if calling.parallel else rest
        key = "parameters" if calling.form == "llama" else "arguments"
        # The lexer never backs up, so a call is cut where a format's JSON would be, or it would hide that JSON's start.
        lexemes = (("{", '"name"', ": ", quoted(one.name), ", ", quoted(key), ": ") for one in functions)
        starts = (" ".join(map(quoted, own)) for own in lexemes)
        one = self._rule(" | ".join(f'{at} {self._arguments(f)} "}}"' for at, f in zip(starts, functions, strict=True)))
        if calling.form in ("hermes", "qwen-xml"):
            opening, rest = CALL_TAGS[0], f'"\\n" {one} "\\n" {self._tag(CALL_TAGS[1])}'
            return opening, f'{rest} ("\\n" {self._tag(opening)} {rest})*' if calling.parallel else rest
        if calling.form in ("mistral-list", "granite"):
            opening = GRANITE_TAG if calling.form == "granite" else MISTRAL_TAGS[0]
            return opening, f'" "? "[" {one} (", " {one})* "]"' if calling.parallel else f'" "? "[" {one} "]"'
        return None, f"{self._tag(PYTHON_TAG)}? {one}" if calling.form == "llama" else one

    def _framed(self, frame: CallFrame, functions: Sequence[Function], *, parallel: bool) -> str:
        """All that follows the frame's first tag."""
        arguments = [self._arguments(function) for function in functions]

        def calls(lead: str) -> str:
            heads = (self._spelled(lead + CALL_NAME + frame.after_name, frame, one.name) for one in functions)
            return self._rule(" | ".join(f"{head} {own}" for head, own in zip(heads, arguments, strict=True)))

        first = calls(frame.opening.removeprefix(frame.tags[0]))
        others = f"{calls(frame.between)}*" if parallel and frame.between else ""
        return f"{first} {others} {self._spelled(frame.closing, frame, functions[0].name)}"

    def _spelled(self, text: str, frame: CallFrame, name: str) -> str:
        """A frame's text, with its tags as their tokens."""
        tags = "|".join(map(re.escape, frame.tags))
        pieces = re.split(f"({tags}|{CALL_NAME})", text.replace(CALL_ID, "call"))
        return " ".join(quoted(name) if piece == CALL_NAME else self._tag(piece) for piece in pieces if piece)

    def _arguments(self, function: Function) -> str:
        """A schema that is not strict is followed as far as it is supported."""
        schema = {**function.parameters, "type": "object"}
        if not function.strict and "properties" in schema:
            schema.setdefault("additionalProperties", False)  # or a model may go on inventing them
        name, lenient = f"the parameters of {function.name[:100]!r}", not function.strict
        part = json_format(self._enforceable(schema, name, lenient=lenient), lenient=lenient, coerce_one_of=lenient)
        if lenient and not self._is_valid(part):
            self._warnings.append(f"Any object may come for {name}: they are no valid schema, or too complex.")
            part = json_format({"type": "object"})
        return self._part(part)

    def _tag(self, text: str) -> str:
        token = self._compiler.special(text)
        return quoted(text) if token is None else f"<[{token}]>"

    def _through(self, tag: str) -> str:
        """Any text and then the tag, whether as its own token or spelled out, since the parsers see only text."""
        spelled = self._rule(f"{self._terminal(_ANY)} {quoted(tag)}", "[lazy]")
        return (
            spelled if self._compiler.special(tag) is None else f"({spelled} | {self._without(tag)} {self._tag(tag)})"
        )

    def _without(self, tag: str) -> str:
        return self._terminal(f"{_ANY} & ~({_ANY} {quoted(tag)} {_ANY})")

    def _rule(self, expression: str, attributes: str = "") -> str:
        self._rules.append(f"{(name := f'rule{len(self._rules)}')}{attributes}: {expression}")
        return name

    def _terminal(self, expression: str) -> str:
        self._rules.append(f"{(name := f'TEXT{len(self._rules)}')}: {expression}")
        return name
