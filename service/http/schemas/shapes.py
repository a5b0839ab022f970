"""The answers to queries, for the OpenAPI description. A test holds real answers to them."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from blender.settings import SelectorName
from service.answers.answering import Finish
from storage.search.retrieval import Hit


class _Shape(BaseModel):
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)


class RecomputedRange(_Shape):
    start: int
    end: int
    score: float | None


class BlendSegment(_Shape):
    document_id: str | None
    tokens: int
    recomputed: int
    source: Literal["memory", "disk", "remote", "prefix", "miss"]
    text: str | None = None
    """Only with `blend.explain`, as are the next two."""
    page: int | None = None
    ranges: list[RecomputedRange] | None = None


class Blend(_Shape):
    """How the prompt was computed."""

    mode: Literal["blend", "full"]
    reason: str
    exact: bool
    """True only if nothing was approximated."""
    warnings: list[str]
    ratio: float | None
    selector: SelectorName | None
    context_tokens: int
    reused_tokens: int
    recomputed_tokens: int
    missed_tokens: int
    segments: list[BlendSegment]
    timings_ms: dict[str, float]


class Citation(_Shape):
    """A sentence of the answer, and the one of the context that it came from. If there is none, its fields are null."""

    answer_start: int
    answer_end: int
    collection: str | None
    document_id: str | None
    title: str | None
    page: int | None
    text: str | None
    start: int | None
    end: int | None
    """`text` is [start, end) of its document's text."""


class PromptDetails(_Shape):
    cached_tokens: int
    """Those that did not go through the model."""


class AnswerDetails(_Shape):
    reasoning_tokens: int


class Usage(_Shape):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails
    completion_tokens_details: AnswerDetails


class FunctionCalled(_Shape):
    name: str
    arguments: str


class Call(_Shape):
    id: str
    type: Literal["function"]
    function: FunctionCalled


class Answer(_Shape):
    role: Literal["assistant"]
    content: str | None
    refusal: str | None = None
    """With `retrieve.required`, if nothing was found."""
    reasoning: str | None = None
    reasoning_content: str | None = None
    """The same text."""
    tool_calls: list[Call] | None = None


class _Choice(_Shape):
    index: int
    logprobs: dict[str, list[Any]] | None
    finish_reason: Finish


class ChatChoice(_Choice):
    message: Answer


class TextChoice(_Choice):
    text: str
    refusal: str | None = None


class _Completion(_Shape):
    id: str
    created: int
    model: str
    usage: Usage
    blend: Blend
    sources: list[Hit] | None = None
    """With `retrieve`: what it found, in the prompt's order."""


class ChatCompletion(_Completion):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]
    citations: list[Citation] | None = None


class Completion(_Completion):
    object: Literal["text_completion"]
    choices: list[TextChoice]


class InputDetails(PromptDetails):
    cache_write_tokens: Literal[0]
    """Clients require it. No request waits for KV to be stored."""


class ResponseUsage(_Shape):
    input_tokens: int
    output_tokens: int
    total_tokens: int
    input_tokens_details: InputDetails
    output_tokens_details: AnswerDetails


class TextPart(_Shape):
    type: Literal["output_text", "reasoning_text"]
    text: str
    annotations: list[Any] = []
    logprobs: list[dict[str, Any]] = []


class RefusalPart(_Shape):
    type: Literal["refusal"]
    refusal: str


class _Item(_Shape):
    id: str
    status: Literal["completed", "incomplete"]


class MessageItem(_Item):
    type: Literal["message"]
    role: Literal["assistant"]
    content: list[TextPart | RefusalPart]


class ReasoningItem(_Item):
    type: Literal["reasoning"]
    summary: list[Any]
    content: list[TextPart]


class CallItem(_Item, FunctionCalled):
    type: Literal["function_call"]
    call_id: str
    namespace: str | None = None


class CustomCallItem(_Item):
    type: Literal["custom_tool_call"]
    call_id: str
    namespace: str | None = None
    name: str
    input: str


class ModelResponse(_Shape):
    """It also repeats the request's options, as OpenAI's does."""

    model_config = ConfigDict(extra="allow")

    id: str
    object: Literal["response"]
    created_at: int
    model: str
    status: Literal["completed", "incomplete"]
    incomplete_details: dict[str, str] | None
    output: list[MessageItem | ReasoningItem | CallItem | CustomCallItem]
    usage: ResponseUsage
    citations: list[Citation] | None = None
    blend: Blend
    sources: list[Hit] | None = None


class TextBlock(_Shape):
    type: Literal["text"]
    text: str
    citations: list[dict[str, Any]] | None = None


class ThinkingBlock(_Shape):
    type: Literal["thinking"]
    thinking: str
    signature: str


class ToolUseBlock(_Shape):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class MessageUsage(_Shape):
    input_tokens: int
    """Those that went through the model."""
    cache_read_input_tokens: int
    cache_creation_input_tokens: Literal[0]
    output_tokens: int


class AnthropicMessage(_Shape):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[TextBlock | ThinkingBlock | ToolUseBlock]
    stop_reason: Literal["end_turn", "max_tokens", "stop_sequence", "tool_use", "refusal"]
    stop_sequence: str | None
    usage: MessageUsage
    citations: list[Citation] | None = None
    blend: Blend
    sources: list[Hit] | None = None


def answered_with(shape: type[BaseModel]) -> dict[int | str, dict[str, Any]]:
    about = "The answer, or with `stream`, server-sent events in that API's form. They end with `usage` and `blend`."
    return {
        200: {"model": shape, "description": about, "content": {"text/event-stream": {"schema": {"type": "string"}}}}
    }
