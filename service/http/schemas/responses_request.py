"""The body of the Responses route, and the chat request that it stands for."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field

from service.errors import RequestError
from service.http.schemas.chat_request import MAX_TOOLS, ChatRequest, Effort, TemplateOptions, as_chat_request
from service.http.schemas.fields import Body, Json, list_at
from service.http.schemas.media import left_out
from service.http.schemas.requests import QueryRequest, unsupported
from service.http.schemas.responses_tools import Toolset, function_name

_UNSUPPORTED = {
    "conversation": "is not supported. Use previous_response_id, or send the earlier items in input",
    "background": "is not supported. Wait for the answer, or stream it",
    "prompt": "is not supported, because this server keeps no prompts. Send instructions and input",
}
_LOG_PROBS = "message.output_text.logprobs"
_MEDIA = {"input_image": "image", "input_file": "file", "input_audio": "audio"}


class TextOptions(Body):
    format: Json = {"type": "text"}
    verbosity: Literal["low", "medium", "high"] = "medium"


class ReasoningOptions(Body):
    effort: Effort | None = None
    summary: str | None = None


def _as_items(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


class ResponsesRequest(QueryRequest):
    input: Annotated[
        list[Json],
        Field(min_length=1, fail_fast=True),
        BeforeValidator(_as_items, json_schema_input_type=str | list[Json]),
    ]
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: Annotated[int, Field(ge=1)] | None = None
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    tools: Annotated[list[Json], Field(max_length=MAX_TOOLS, fail_fast=True)] = []
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    include: list[str] = []
    top_logprobs: Annotated[int, Field(ge=0, le=20)] = 0
    truncation: Literal["disabled", "auto"] = "disabled"
    chat_template_kwargs: TemplateOptions = TemplateOptions()
    n: Literal[1] = 1
    citations: bool = False

    @property
    def warnings(self) -> list[str]:
        warnings = []
        if self.text.verbosity != "medium":
            warnings.append("text.verbosity has no effect.")
        if self.reasoning.summary:
            warnings.append("reasoning.summary has no effect: a reasoning item has the whole text.")
        if self.truncation == "auto":
            warnings.append("truncation has no effect: a prompt that is too long is refused.")
        return warnings

    @property
    def references(self) -> list[str]:
        """The ids of the response and the items that it refers to."""
        previous = [] if self.previous_response_id is None else [self.previous_response_id]
        return [*previous, *(str(item.get("id")) for item in self.input if _is_reference(item))]

    def resolved(self, kept: Mapping[str, bytes]) -> Self:
        """With what its references stand for in their place."""

        def recalled(identity: str, param: str, code: str) -> Any:
            if identity not in kept:
                message = (
                    f"{identity!r:.100} is not known here. A response is kept in memory for a while, for its own "
                    "salt and user, and goes with any document that it holds. "
                    'Send the earlier items themselves in input. Most clients do so if you set "store": false.'
                )
                raise RequestError(message, param=param, code=code)
            return json.loads(kept[identity])

        items = [
            recalled(str(item.get("id")), f"input[{index}].id", "item_not_found") if _is_reference(item) else item
            for index, item in enumerate(self.input)
        ]
        if self.previous_response_id is None:
            return self.model_copy(update={"input": items})
        earlier = recalled(self.previous_response_id, "previous_response_id", "previous_response_not_found")
        if "collection" in self.model_fields_set and earlier.get("collection", self.collection) != self.collection:
            message = f"The previous response names documents of the collection {earlier['collection']!r}. Use that."
            raise RequestError(message, param="collection")
        return self.model_copy(update=earlier | {"input": [*earlier["input"], *items]})

    def conversation_with(self, output: list[Json]) -> bytes:
        """For `resolved`. It has stored documents by their ids alone."""
        items = list(self.input)
        if self.documents:
            asking = max(index for index, item in enumerate(items) if item.get("role") == "user")
            documents = [document.model_dump(exclude_none=True) for document in self.documents]
            documents += items[asking].get("documents") or ()
            items[asking] = items[asking] | {"documents": documents}
        conversation: Json = {"input": [*items, *output]}
        entries = (entry for item in items for entry in list_at(item, "documents") if isinstance(entry, dict))
        if any(entry.get("text") is None for entry in entries):
            conversation["collection"] = self.collection
        return json.dumps(conversation, ensure_ascii=False).encode()

    def as_chat(self, toolset: Toolset, warnings: list[str]) -> ChatRequest:
        """`toolset` is made of its tools. `warnings` gets what is left out of its input."""
        for name, reason in _UNSUPPORTED.items():
            if (self.model_extra or {}).get(name):
                raise unsupported(name, reason)
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        fields: Json = {
            **dict.fromkeys(_UNSUPPORTED),
            "messages": [*system, *_messages(self.input, warnings)],
            "tools": toolset.functions,
            "max_completion_tokens": self.max_output_tokens or self.max_completion_tokens,
            "store": None if self.store else False,
            "reasoning_effort": self.reasoning.effort,
            "logprobs": _LOG_PROBS in self.include or self.top_logprobs > 0,
        }
        kind = self.text.format.get("type")
        if kind != "text":
            fields["response_format"] = {
                "type": kind,
                "json_schema": self.text.format if kind == "json_schema" else None,
            }
        if isinstance(self.tool_choice, dict):
            fields["tool_choice"] = toolset.chat_choice(self.tool_choice)
        return as_chat_request(self, fields, {"messages": "input", "response_format": "text.format"})


def _is_reference(item: Json) -> bool:
    """An item that has nothing but an id is one too."""
    if item.get("type") is None:
        return item.keys() - {"type"} == {"id"}
    return bool(item["type"] == "item_reference")


def _text(content: Any, index: int) -> Any:
    if not isinstance(content, list):
        return content
    texts = [part.get("text", part.get("refusal")) if isinstance(part, dict) else None for part in content]
    if not all(isinstance(text, str) for text in texts):
        raise unsupported(
            f"input[{index}]", "may have only parts with text. Send a file's text, or store it as a document"
        )
    return "\n".join(map(str, texts))


def _output_text(output: Any, index: int, warnings: list[str]) -> Any:
    if not isinstance(output, list):
        return output
    parts = []
    for part in output:
        match part:
            case {"type": str(kind)} if kind in _MEDIA:
                parts.append({"text": left_out(_MEDIA[kind], warnings)})
            case _:
                parts.append(part)
    return _text(parts, index)


def _past_call(item: Json) -> Json:
    name = function_name(item.get("name"), item.get("namespace"))
    arguments = {"input": item.get("input")} if item["type"] == "custom_tool_call" else item.get("arguments")
    return {"id": item.get("call_id"), "function": {"name": name, "arguments": arguments}}


def _messages(items: list[Json], warnings: list[str]) -> list[Json]:
    """An answer's reasoning, text and calls are items in that order, and become one message."""
    messages: list[Json] = []

    def answer(*later: str) -> Json:
        """The last message, unless that has one of these fields already."""
        if not messages or messages[-1]["role"] != "assistant" or messages[-1].keys() & later:
            messages.append({"role": "assistant"})
        return messages[-1]

    for index, item in enumerate(items):
        match item.get("type", "message"), item.get("role"):
            case "message", "assistant":
                answer("content", "tool_calls")["content"] = _text(item.get("content"), index)
            case "message", role:
                messages.append(
                    {"role": role, "content": _text(item.get("content"), index), "documents": item.get("documents")}
                )
            case "reasoning", _:
                text = _text(item.get("content") or item.get("summary"), index)
                if text:
                    answer("reasoning_content", "content", "tool_calls")["reasoning_content"] = text
            case "function_call" | "custom_tool_call", _:
                answer().setdefault("tool_calls", []).append(_past_call(item))
            case "function_call_output" | "custom_tool_call_output", _:
                output = _output_text(item.get("output"), index, warnings)
                messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": output})
            case "additional_tools", _:
                pass  # the toolset has them
            case _:
                raise unsupported(
                    f"input[{index}].type",
                    "can be message, reasoning, item_reference, additional_tools, "
                    "or a function_call or custom_tool_call or its output",
                )
    return messages
