"""Request bodies."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from blender.settings import Mode, SelectorName
from service.errors import RequestError


def _not_blank(text: str) -> str:
    if not text.strip():
        raise ValueError("is blank")
    return text


def _join_parts(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    for part in content:
        if not isinstance(part, dict) or part.get("type") != "text" or not isinstance(part.get("text"), str):
            raise ValueError('only parts of the form {"type": "text", "text": "..."} are supported')
    return "\n".join(part["text"] for part in content)


Text = Annotated[str, AfterValidator(_not_blank)]
Name = Annotated[str, Field(max_length=1024), AfterValidator(_not_blank)]


class _Body(BaseModel):
    """As in OpenAI's API, null stands for the default."""

    model_config = ConfigDict(strict=True, extra="ignore")

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        return {key: value for key, value in data.items() if value is not None} if isinstance(data, dict) else data


class NewDocument(_Body):
    text: Text
    id: Name | None = None
    title: str | None = None
    metadata: dict[str, Any] = {}


def _from_bare_string(data: Any) -> Any:
    return {"text": data} if isinstance(data, str) else data


class PrecomputeRequest(_Body):
    documents: Annotated[list[Annotated[NewDocument, BeforeValidator(_from_bare_string)]], Field(min_length=1)]
    collection: Name = "default"
    wait: bool = True
    cache_salt: str = ""


class QueryDocument(_Body):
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


QueryDocuments = list[Annotated[QueryDocument, BeforeValidator(_from_bare_string)]]


class ChatMessage(_Body):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[str, BeforeValidator(_join_parts, json_schema_input_type=str | list[dict[str, str]])]
    documents: QueryDocuments = []


class BlendOptions(_Body):
    model_config = ConfigDict(extra="forbid")

    mode: Mode = "auto"
    ratio: Annotated[float, Field(ge=0, le=1)] | None = None
    selector: SelectorName | None = None
    explain: bool = False


class StreamOptions(_Body):
    include_usage: bool = False


# OpenAI's, vLLM's and kvblend's options that this server cannot honour, each with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "logit_bias": ({},),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "top_k": (0, -1),
    "min_p": (0,),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "audio": (),
    "reasoning_effort": ("none",),
    "web_search_options": (),
    "retrieve": (),
    "best_of": (1,),
    "min_tokens": (0,),
    "ignore_eos": (False,),
    "stop_token_ids": ([],),
    "chat_template_kwargs": ({},),
    "continue_final_message": (False,),
    "guided_json": (),
    "structured_outputs": (),
}


class ChatRequest(_Body):
    model_config = ConfigDict(extra="allow")

    messages: Annotated[list[ChatMessage], Field(min_length=1, fail_fast=True)]
    model: str | None = None
    documents: QueryDocuments = []
    collection: Name = "default"
    blend: BlendOptions = BlendOptions()
    cache_salt: str = ""
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] = 1
    top_p: Annotated[float, Field(ge=0, le=1)] = 1
    seed: int | None = None
    stop: Annotated[
        list[Annotated[str, Field(min_length=1)]],
        Field(max_length=16, fail_fast=True),
        BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop, json_schema_input_type=str | list[str]),
    ] = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    def refuse_unsupported(self) -> None:
        for name, value in (self.model_extra or {}).items():
            if value not in _UNSUPPORTED.get(name, (value,)):
                raise RequestError(f"The option {name!r} is not supported.", param=name, code="unsupported_parameter")
