"""The bodies of the two completion routes."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, model_validator
from pydantic_core import from_json

from blender.settings import Mode, SelectorName
from service.errors import RequestError
from service.http.fields import Body, Name, Text, or_bare_text

MAX_CHOICES = 128

# OpenAI's and vLLM's options that this server cannot honour, each with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "logit_bias": ({},),
    "min_p": (0,),
    "tools": ([],),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "audio": (),
    "reasoning_effort": ("none",),
    "verbosity": ("medium",),
    "web_search_options": (),
    "top_logprobs": (0,),
    "echo": (False,),
    "suffix": ("",),
    "best_of": (1,),
    "use_beam_search": (False,),
    "min_tokens": (0,),
    "stop_token_ids": ([],),
    "include_stop_str_in_output": (False,),
    "skip_special_tokens": (True,),
    "prompt_logprobs": (),
    "truncate_prompt_tokens": (),
    "chat_template": (),
    "chat_template_kwargs": ({},),
    "add_generation_prompt": (True,),
    "continue_final_message": (False,),
    "guided_json": (),
    "guided_regex": (),
    "guided_choice": (),
    "guided_grammar": (),
    "structured_outputs": (),
}


def unsupported(name: str, reason: str = "is not supported") -> RequestError:
    return RequestError(f"The option {name!r} {reason}.", param=name, code="unsupported_parameter")


class QueryDocument(Body):
    """A stored document's `id`, or inline `text`, which an `id` then only labels."""

    id: Name | None = None
    title: str | None = None
    text: Text | None = None

    @model_validator(mode="after")
    def _names_a_text(self) -> Self:
        if self.text is None and self.id is None:
            raise ValueError("needs an id or a text")
        if self.text is None and self.title is not None:
            raise ValueError("takes a title only with a text; a stored document has its own")
        return self


QueryDocuments = list[Annotated[QueryDocument, or_bare_text(QueryDocument)]]


def _check_separator(separator: Any) -> Any:
    ids = isinstance(separator, list) and all(type(token) is int for token in separator)
    if not (ids or isinstance(separator, str)) or not 0 < len(separator) <= 256:
        raise ValueError("must be a string or a list of token ids, of length 1 to 256")
    return separator


class BlendOptions(Body):
    model_config = ConfigDict(extra="forbid")

    mode: Mode = "auto"
    ratio: Annotated[float, Field(ge=0, le=1)] | None = None
    selector: SelectorName | None = None
    prefix_cache: bool = True
    explain: bool = False
    separator: Annotated[str | list[int] | None, BeforeValidator(_check_separator)] = None


class Retrieval(Body):
    model_config = ConfigDict(extra="forbid")

    top_k: Annotated[int, Field(ge=1)] = 8


class StreamOptions(Body):
    include_usage: bool = False


class QueryRequest(Body):
    model_config = ConfigDict(extra="allow")

    model: str | None = None
    documents: QueryDocuments = []
    collection: Name = "default"
    retrieve: Retrieval | None = None
    blend: BlendOptions = BlendOptions()
    cache_salt: str = ""
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] = 1
    top_p: Annotated[float, Field(ge=0, le=1)] = 1
    top_k: Annotated[int, Field(ge=-1)] = 0
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] = 1
    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] = 0
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] = 0
    ignore_eos: bool = False
    seed: int | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    stop: Annotated[
        list[Annotated[str, Field(min_length=1, max_length=1024)]],
        Field(max_length=16, fail_fast=True),
        BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop, json_schema_input_type=str | list[str]),
    ] = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @property
    def document_count(self) -> int:
        return len(self.documents)

    def refuse_unsupported(self) -> None:
        for name, value in (self.model_extra or {}).items():
            if value not in _UNSUPPORTED.get(name, (value,)):
                raise unsupported(name)


def _join_parts(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    for part in content:
        if not isinstance(part, dict) or part.get("type") != "text" or not isinstance(part.get("text"), str):
            raise ValueError('only parts of the form {"type": "text", "text": "..."} are supported')
    return "\n".join(part["text"] for part in content)


def _read_arguments(arguments: Any) -> Any:
    """OpenAI's clients send JSON text, and chat templates take what it spells."""
    return from_json(arguments or "{}", allow_inf_nan=False) if isinstance(arguments, str) else arguments


class CalledFunction(Body):
    name: str
    arguments: Annotated[dict[str, Any], BeforeValidator(_read_arguments, json_schema_input_type=str)] = {}


class PastCall(Body):
    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


class ChatMessage(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str, BeforeValidator(_join_parts, json_schema_input_type=str | list[dict[str, str]])] = ""
    documents: QueryDocuments = []
    name: str | None = None
    tool_calls: Annotated[list[PastCall], Field(max_length=MAX_CHOICES, fail_fast=True)] | None = None
    tool_call_id: str | None = None

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if "content" not in self.model_fields_set and self.role != "assistant":
            raise ValueError("needs a content")
        return self


class TemplateOptions(Body):
    model_config = ConfigDict(extra="forbid")

    enable_thinking: bool | None = None


class ChatRequest(QueryRequest):
    chat_template_kwargs: TemplateOptions = TemplateOptions()
    messages: Annotated[list[ChatMessage], Field(min_length=1, fail_fast=True)]
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=20)] = 0
    tools: Annotated[list[dict[str, Any]], Field(max_length=MAX_CHOICES, fail_fast=True)] = []
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True

    @property
    def document_count(self) -> int:
        return len(self.documents) + sum(len(message.documents) for message in self.messages)

    @property
    def conversation(self) -> str:
        return next((message.content for message in self.messages if message.role == "user"), "")


def _as_prompts(prompt: Any) -> Any:
    def is_ids(found: Any) -> bool:
        return isinstance(found, list) and all(type(token) is int for token in found)

    prompts = [prompt] if isinstance(prompt, str) or is_ids(prompt) else prompt
    if not isinstance(prompts, list) or not all(isinstance(found, str) or is_ids(found) for found in prompts):
        raise ValueError("must be a string, a list of token ids, or a list of either")
    return prompts


class CompletionRequest(QueryRequest):
    prompt: Annotated[
        list[Any],
        Field(max_length=MAX_CHOICES),
        BeforeValidator(_as_prompts, json_schema_input_type=str | list[int] | list[str] | list[list[int]]),
    ]
    logprobs: Annotated[int, Field(ge=0, le=20)] | None = None

    @property
    def conversation(self) -> str:
        return str([prompt[:1024] for prompt in self.prompt[:1]])
