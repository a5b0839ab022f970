"""Writes what a chat template leaves out, in the model's own form.

It takes messages whose texts are guarded already, so the tags that it adds become control tokens.
"""

import json
import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from blender.tokenizer.template_habits import CALL_TAGS, GRANITE_TAG, tags_of
from blender.tokenizer.tokenizer import Tokenizer
from service.prompts.roles import Messages

Json = dict[str, Any]


class GapFiller:
    def __init__(self, tokenizer: Tokenizer, tools: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> None:
        self._tokenizer = tokenizer
        self._tools = tools
        self._variables = variables
        self._habits = tokenizer.tool_habits

    def completed(self, messages: Messages) -> Messages:
        """With earlier calls in a form that the template shows, and the instruction that it would leave out."""
        if self._habits.form and not self._habits.shows_calls:
            messages = [self._with_calls_as_text(message) for message in messages]
        elif self._habits.needs_arguments_as_text:
            messages = [_with_arguments_as_text(message) for message in messages]
        first, instruction = messages[0], self._instruction()
        if instruction and first["role"] == "system":
            return [first | {"content": f"{first['content']}\n\n{instruction}"}, *messages[1:]]
        return messages

    def render(self, messages: Messages) -> str:
        form = self._habits.form
        if form is None or form in ("llama", "harmony") or self._habits.shows_text_before_calls:
            return self._apply(messages)
        return self._with_text_before_calls(messages, tags_of(form)[0])

    def _apply(self, messages: Messages) -> str:
        return self._tokenizer.render(messages, self._tools, **self._variables)

    def _instruction(self) -> str:
        """Granite's template tells its model how to call tools, or to think, only if there is no system message."""
        thinking = self._tokenizer.thinking_habits
        if self._tools:
            return self._habits.instruction
        return thinking.instruction if thinking.switch and self._variables.get(thinking.switch) else ""

    def _with_calls_as_text(self, message: Json) -> Json:
        """For a template that asks for calls but leaves earlier ones out, as SmolLM3's and Granite 3's do."""
        calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ())]
        if not calls:
            return message
        if self._habits.form == "granite":
            lines = [f"{GRANITE_TAG}[{', '.join(calls)}]"]
        else:
            lines = [f"{CALL_TAGS[0]}\n{call}\n{CALL_TAGS[1]}" for call in calls]
        return message | {"content": "\n".join(filter(None, [message["content"], *lines]))}

    def _with_text_before_calls(self, messages: Messages, opening: str) -> str:
        """Mistral's template drops the text of a message with calls. Gemma 4's ends the turn with it.

        So the template gets the calls alone, and a mark in the first one's name shows where the text belongs.
        """
        secret = secrets.token_hex(12)
        texts = {}
        given = []
        for index, message in enumerate(messages):
            if message.get("tool_calls") and message["content"] and self._habits.shows_calls:
                texts[str(index)] = message["content"].rpartition(self._tokenizer.think_tags.closing)[2].strip()
                first, *others = message["tool_calls"]
                function = first["function"] | {"name": f"{secret}{index};{first['function']['name']}"}
                message = message | {"content": "", "tool_calls": [first | {"function": function}, *others]}
            given.append(message)
        pieces = re.split(rf"{secret}(\d+);", self._apply(given))
        for at in range(1, len(pieces), 2):
            before, tag, after = pieces[at - 1].rpartition(opening)
            if tag:
                pieces[at - 1] = before + texts.pop(pieces[at], "") + tag + after
        return "".join(pieces[::2])


def _with_arguments_as_text(message: Json) -> Json:
    calls = []
    for call in message.get("tool_calls", ()):
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return message | {"tool_calls": calls} if calls else message
