"""Puts an agent's conversations through chat templates, as a server would.

python -m benchmarks.templates FOLDER_OR_MODEL...

A folder's *.jinja files are taken, less trl's copies for training. Any other name is a model with its own tokenizer.
"""

import argparse
import json
import re
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tokenizers
import transformers

from blender.tokenizer.samples import ANSWER, ASKING, Sampler
from blender.tokenizer.template_habits import EFFORTS, CallFrame
from blender.tokenizer.tokenizer import Tokenizer
from service.answers.parsing import Parsing
from service.answers.tool_calls import Calling
from service.errors import RequestError
from service.prompts.messages import Message
from service.prompts.rendering import render
from service.prompts.tool_turns import for_template

ARGUMENTS = {
    "path": "src/a b.py",
    "text": 'if a < b:\n    print("é", {1: 2})',
    "version": "3.10",
    "line": 7,
    "force": True,
    "labels": ["x", "y"],
    "where": {"depth": 2},
}
_TYPES = {str: "string", int: "integer", bool: "boolean", list: "array", dict: "object"}
_PROPERTIES: dict[str, Any] = {name: {"type": _TYPES[type(value)]} for name, value in ARGUMENTS.items()}
_PROPERTIES["labels"]["items"] = {"type": "string"}
_PROPERTIES["version"] = {"$ref": "#/$defs/Version"}
_PROPERTIES |= {  # as pydantic and zod write them
    "owner": {"anyOf": [{"type": "string"}, {"type": "null"}], "default": None},
    "limit": {"type": ["integer", "null"], "minimum": 1},
    "edits": {"type": "array", "items": {"type": "object", "properties": {"old": {"type": "string"}}}},
    "env": {"type": "object", "additionalProperties": {"type": "string"}},
    "anything": {},
}
SCHEMA = {"type": "object", "properties": _PROPERTIES, "$defs": {"Version": {"enum": ["3.9", "3.10"]}}}
TOOLS = [
    {"type": "function", "function": {"name": "edit_file", "description": "Edits a file.", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "list_files"}},
]
CONVERSATIONS = {
    "a question": "system user",
    "a chat": "user answer user",
    "two user messages": "system user user",
    "a greeting first": "system answer user",
    "a later system message": "system system user answer system user",
    "a call": "system user call result",
    "text and a call": "system user text+call result",
    "two calls at once": "user call+call result result",
    "a result and then text": "system user call result user",
    "a call without a result": "system user text+call user",
    "three calls and one result": "user text+call+call+call result",
    "two calls without results": "user call+call user",
    "a long loop": "system user user text+call result text+call+call result result answer user call result",
}
_ROLES = {"system": "system", "user": "user", "result": "tool"}


def conversation(shape: str) -> list[Message]:
    """Each text and each call has a word of its own."""
    messages, waiting = [], list[str]()
    for index, kind in enumerate(shape.split()):
        calls = []
        for number in range(kind.count("call")):
            function = {"name": "edit_file", "arguments": {"path": f"Word{index}x{number}"}}
            calls.append({"id": f"call_{index}_{number}", "type": "function", "function": function})
            waiting.append(f"call_{index}_{number}")
        extras: dict[str, Any] = {"tool_calls": calls} if calls else {}
        if kind == "result":
            extras = {"tool_call_id": waiting.pop(0)}
        text = "" if kind.startswith("call") else f"Word{index}x"
        messages.append(Message(_ROLES.get(kind, "assistant"), f"{text}." if text else "", extras=extras))
    return messages


def prompt_of(tokenizer: Tokenizer, messages: list[Message], **variables: Any) -> str:
    """With the tools, if a server would offer them."""
    habits = tokenizer.tool_habits
    messages, tools = for_template(habits, messages, TOOLS if habits.variable and habits.form else [])
    return render(tokenizer, messages, [message.text for message in messages], tools, variables).text


def faults(tokenizer: Tokenizer) -> Iterator[str]:
    for name, shape in CONVERSATIONS.items():
        try:
            yield from (f"{name}: {fault}" for fault in _prompt_faults(tokenizer, conversation(shape)))
        except RequestError as error:
            yield f"{name}: {error}"
    thinking = tokenizer.thinking_habits
    for effort in EFFORTS if thinking.effort_variable else ():
        variables = {str(thinking.effort_variable): thinking.nearest_effort(effort)}
        try:
            prompt_of(tokenizer, conversation("user"), **variables)
        except RequestError as error:
            yield f"the effort {effort}: {error}"
    yield from _call_faults(tokenizer)


def _prompt_faults(tokenizer: Tokenizer, messages: list[Message]) -> Iterator[str]:
    prompt = prompt_of(tokenizer, messages)
    words = re.findall(r"Word\d+x[\d.]", str(messages))
    if any(word not in prompt for word in words):
        yield "a text or a call is lost"
    elif not _is_open(tokenizer, messages, prompt):
        yield "the prompt does not end in an open turn"


def _is_open(tokenizer: Tokenizer, messages: list[Message], prompt: str) -> bool:
    """It ends as a first question's prompt does, or else in mid-turn, where the template goes on with an answer."""
    first = prompt_of(tokenizer, conversation("user")).rpartition("Word0x.")[2].strip()
    header = re.sub(r"^(<[^<>]+>|\[/\w+\])", "", first).strip()
    if header and prompt.rstrip().endswith(header):
        return True
    answered = prompt_of(tokenizer, [*messages, Message("assistant", ANSWER)], add_generation_prompt=False)
    before, _, ending = answered.partition(ANSWER)
    last_word = prompt[prompt.rindex("Word") :].rstrip()
    is_closed = bool(ending.strip()) and last_word.endswith(ending.strip())
    return not is_closed and before[before.rindex("Word") :].startswith(last_word)


def _call_faults(tokenizer: Tokenizer) -> Iterator[str]:
    habits = tokenizer.tool_habits
    if not habits.variable and "edit_file" in Sampler(tokenizer.render, "").text(ASKING, {"tools": TOOLS[:1]}):
        yield "it takes tools, but that was not found"
    if habits.variable and not habits.form:
        yield "its calls cannot be read, so tools are refused"
    if not (habits.variable and habits.form):
        return
    calling = Calling(habits.form, {"edit_file": SCHEMA, "list_files": {}}, parallel=True)
    wanted = [{"name": "edit_file", "arguments": ARGUMENTS}, {"name": "list_files", "arguments": {}}]
    for count in (1, 2) if habits.shows_several_calls or not habits.shows_calls else (1,):
        calls = [{"id": f"call_{at}", "type": "function", "function": wanted[at]} for at in range(count)]
        try:
            text = _as_written(tokenizer, Message("assistant", "", extras={"tool_calls": calls}))
        except RequestError as error:
            yield f"{count} call(s): {error}"
            continue
        parser = Parsing(calling, "possible", channels=habits.form == "harmony").parser(tokenizer.think_tags)
        steps = [*map(parser.add, text), parser.add("", final=True)]
        found = [{"name": call.name, "arguments": json.loads(call.arguments)} for step in steps for call in step[2]]
        if found != wanted[:count]:
            yield f"{count} call(s) do not parse back: {text!r}"


def _as_written(tokenizer: Tokenizer, answer: Message) -> str:
    def as_served(messages: list[dict[str, Any]], **variables: Any) -> str:
        given = [Message(one["role"], one["content"]) if one["content"] else answer for one in messages]
        return prompt_of(tokenizer, given, **variables)

    return Sampler(as_served, "").answer([*ASKING, {"role": "assistant", "content": ""}], {})


def save_byte_tokenizer(folder: str) -> None:
    """It stands in for the tokenizer of a template that comes without one."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({piece: at for at, piece in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    source: Any = transformers.PreTrainedTokenizerFast
    source(tokenizer_object=backend, bos_token="<s>", eos_token="</s>").save_pretrained(folder)


def tokenizers_of(names: list[str], stand_in: str) -> Iterator[tuple[str, Tokenizer]]:
    """Of templates with the same text, only the first."""
    seen = set()
    for name in names:
        if not Path(name).is_dir():
            yield name, Tokenizer(name)
        for path in sorted(Path(name).glob("*.jinja")):
            template = path.read_text(encoding="utf-8")
            if template not in seen and not path.stem.endswith("_training"):
                seen.add(template)
                yield path.stem, Tokenizer(stand_in, chat_template=template)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+")
    counts = Counter[str]()
    with tempfile.TemporaryDirectory() as stand_in:
        save_byte_tokenizer(stand_in)
        for name, tokenizer in tokenizers_of(parser.parse_args().names, stand_in):
            found, form = list(faults(tokenizer)), tokenizer.call_form
            kind = "a learned form" if isinstance(form, CallFrame) else form or "no tools"
            counts["failed" if found else f"passed with {kind}"] += 1
            print(f"FAILED {name}: {len(found)} faults, first {found[0]}" if found else f"passed {name}: {kind}")
    print(f"{counts.total() - counts['failed']} of {counts.total()} passed.", dict(counts.most_common()))


if __name__ == "__main__":
    main()
