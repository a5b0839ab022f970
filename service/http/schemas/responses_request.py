"""The body of the Responses route, and the chat request that it stands for."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, ValidationError

from service.errors import RequestError
from service.http.schemas.chat_request import ChatRequest, Effort, TemplateOptions
from service.http.schemas.fields import Body, Json
from service.http.schemas.requests import MAX_CHOICES, QueryRequest, unsupported

_HISTORY = "is not supported, because this server keeps no state. Send the earlier items and their output in input"
_STATEFUL = {
    "previous_response_id": _HISTORY,
    "conversation": _HISTORY,
    "background": "is not supported, because this server keeps no state. Wait for the answer, or stream it",
    "prompt": "is not supported, because this server keeps no prompts. Send instructions and input",
}
_LOG_PROBS = "message.output_text.logprobs"


class TextOptions(Body):
    format: Json = {"type": "text"}
    verbosity: Literal["low", "medium", "high"] = "medium"


class ReasoningOptions(Body):
    effort: Effort | None = None
    summary: str | None = None


def _as_items(given: Any) -> Any:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


class ResponsesRequest(QueryRequest):
    input: Annotated[
        list[Json],
        Field(min_length=1, fail_fast=True),
        BeforeValidator(_as_items, json_schema_input_type=str | list[Json]),
    ]
    instructions: str | None = None
    max_output_tokens: Annotated[int, Field(ge=1)] | None = None
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    tools: Annotated[list[Json], Field(max_length=MAX_CHOICES, fail_fast=True)] = []
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    include: list[str] = []
    top_logprobs: Annotated[int, Field(ge=0, le=20)] = 0
    truncation: Literal["disabled", "auto"] = "disabled"
    chat_template_kwargs: TemplateOptions = TemplateOptions()
    n: Literal[1] = 1

    @property
    def warnings(self) -> list[str]:
        made = {
            "text.verbosity has no effect.": self.text.verbosity != "medium",
            "reasoning.summary has no effect: a reasoning item has the whole text.": self.reasoning.summary,
            "truncation has no effect: a prompt that is too long is refused.": self.truncation == "auto",
        }
        return [warning for warning, applies in made.items() if applies]

    def as_chat(self) -> ChatRequest:
        extra = self.model_extra or {}
        for name, reason in _STATEFUL.items():
            if extra.get(name):
                raise unsupported(name, reason)
        shared = self.model_fields_set & ChatRequest.model_fields.keys() & type(self).model_fields.keys()
        fields = {name: value for name, value in extra.items() if name not in _STATEFUL}
        fields |= {name: getattr(self, name) for name in shared}
        fields |= {
            "messages": [{"role": "system", "content": self.instructions}] * bool(self.instructions)
            + _messages(self.input),
            "tools": [_tool(tool, index) for index, tool in enumerate(self.tools)],
            "max_completion_tokens": self.max_output_tokens or self.max_completion_tokens,
            "reasoning_effort": self.reasoning.effort,
            "logprobs": _LOG_PROBS in self.include or self.top_logprobs > 0,
        }
        if (kind := self.text.format.get("type")) != "text":
            fields["response_format"] = {
                "type": kind,
                "json_schema": self.text.format if kind == "json_schema" else None,
            }
        if isinstance(choice := self.tool_choice, dict):
            fields["tool_choice"] = {"type": choice.get("type"), "function": {"name": choice.get("name")}}
        try:
            return ChatRequest.model_validate(fields)
        except ValidationError as error:
            place, *within = (fault := error.errors()[0])["loc"]
            param = {"messages": "input", "response_format": "text.format"}.get(str(place), str(place))
            names = ".".join(part for part in within if isinstance(part, str))
            message = f"{param}{f' ({names})' if names else ''}: {fault['msg'].removeprefix('Value error, ')}."
            raise RequestError(message, param=param, code="invalid_value") from error


def _tool(tool: Json, index: int) -> Json:
    if tool.get("type") != "function" or not isinstance(tool.get("name"), str):
        raise unsupported(
            f"tools[{index}]",
            'must be {"type": "function", "name": ...}. There are no hosted tools: run one as a function of your own, '
            "or search stored documents with retrieve",
        )
    return {"type": "function", "function": {k: v for k, v in tool.items() if k != "type" and v is not None}}


def _text(content: Any, index: int) -> Any:
    if not isinstance(content, list):
        return content
    texts = [part.get("text", part.get("refusal")) if isinstance(part, dict) else None for part in content]
    if not all(isinstance(text, str) for text in texts):
        raise unsupported(
            f"input[{index}]", "may have only parts with text. Send a file's text, or store it as a document"
        )
    return "\n".join(map(str, texts))


def _messages(items: list[Json]) -> list[Json]:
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
                if text := _text(item.get("content") or item.get("summary"), index):
                    answer("reasoning_content", "content", "tool_calls")["reasoning_content"] = text
            case "function_call", _:
                function = {"name": item.get("name"), "arguments": item.get("arguments")}
                answer().setdefault("tool_calls", []).append({"id": item.get("call_id"), "function": function})
            case "function_call_output", _:
                output = _text(item.get("output"), index)
                messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": output})
            case _:
                raise unsupported(
                    f"input[{index}].type",
                    "can be message, reasoning, function_call or function_call_output. Send items, not references",
                )
    return messages
