"""The body of the chat completions route."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from service.errors import RequestError
from service.http.schemas.fields import Body, Json
from service.http.schemas.parsing import read_json
from service.http.schemas.requests import MAX_CHOICES, QueryDocuments, QueryRequest

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
MAX_TOOLS = 4096


def _join_parts(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    for part in content:
        if not isinstance(part, dict) or part.get("type") != "text" or not isinstance(part.get("text"), str):
            raise ValueError('only parts of the form {"type": "text", "text": "..."} are supported')
    return "\n".join(part["text"] for part in content)


def _read_arguments(arguments: Any) -> Any:
    """OpenAI's clients send JSON text, and chat templates take what it spells. A model may have left it broken."""
    if not isinstance(arguments, str):
        return arguments
    with suppress(ValueError):
        parsed = read_json((arguments or "{}").encode())
        if isinstance(parsed, dict):
            return parsed
    return {"malformed": arguments}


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
    reasoning_content: Annotated[str | None, Field(validation_alias=AliasChoices("reasoning_content", "reasoning"))] = (
        None
    )

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if "content" not in self.model_fields_set and self.role != "assistant":
            raise ValueError("needs a content")
        return self


class TemplateOptions(Body):
    """Variables for the chat template."""

    model_config = ConfigDict(extra="allow")

    enable_thinking: bool | None = None


class ChatRequest(QueryRequest):
    chat_template_kwargs: TemplateOptions = TemplateOptions()
    messages: Annotated[list[ChatMessage], Field(min_length=1, fail_fast=True)]
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=20)] = 0
    tools: Annotated[list[dict[str, Any]], Field(max_length=MAX_TOOLS, fail_fast=True)] = []
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    citations: bool = False

    @property
    def document_count(self) -> int:
        return len(self.documents) + sum(len(message.documents) for message in self.messages)

    @property
    def last_call_ids(self) -> list[str]:
        """Those of the last answer among the messages."""
        answers = [message for message in self.messages if message.role == "assistant"]
        if not answers:
            return []
        return [call.id for call in answers[-1].tool_calls or () if call.id]

    @property
    def conversation(self) -> str:
        first = next((message.content for message in self.messages if message.role == "user"), "")
        return str((self.model_extra or {}).get("prompt_cache_key") or first)


def as_chat_request(body: QueryRequest, fields: Json, params: Mapping[str, str]) -> ChatRequest:
    """Another API's body, with these fields in place of its own. `params` has that API's names, for an error."""
    shared = body.model_fields_set & ChatRequest.model_fields.keys() & type(body).model_fields.keys()
    inherited = {name: getattr(body, name) for name in shared}
    try:
        return ChatRequest.model_validate((body.model_extra or {}) | inherited | fields)
    except ValidationError as error:
        fault = error.errors()[0]
        field, *within = fault["loc"]
        param = params.get(str(field), str(field))
        inner_names = ".".join(part for part in within if isinstance(part, str))
        place = f"{param} ({inner_names})" if inner_names else param
        message = f"{place}: {fault['msg'].removeprefix('Value error, ')}."
        raise RequestError(message, param=param, code="invalid_value") from error
