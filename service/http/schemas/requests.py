"""What the bodies of all queries have in common, and that of the completions route."""

import hashlib
import json
import re
from collections.abc import Sequence
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, model_validator
from pydantic.json_schema import SkipJsonSchema

from blender.settings import Mode, SelectorName
from service.errors import RequestError
from service.http.schemas.fields import Body, Name, Salt, Text, or_bare_text
from service.http.schemas.formats import ResponseFormat, StructuredOutputs
from service.search.searcher import Search, SearchMode
from storage.keys import Scope
from storage.search.bounds import parse_bounds
from storage.search.filters import MAX_LISTED, FilterError, parse_filter

MAX_CHOICES = 128
_MOST_COLLECTIONS = 64

# OpenAI's and vLLM's options that this server cannot honour, each with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "tools": ([],),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "audio": (),
    "verbosity": ("medium",),
    "web_search_options": (),
    "top_logprobs": (0,),
    "reasoning_effort": ("none",),
    "echo": (False,),
    "suffix": ("",),
    "best_of": (1,),
    "use_beam_search": (False,),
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
}
# These ask nothing of the answer.
_BOOKKEEPING = ("user", "metadata", "service_tier", "prompt_cache_key", "prompt_cache_retention", "safety_identifier")
# Passing over a field with such a name could show a user the documents of others.
_CONFINING = re.compile(r"filter|collection|salt|tenant|namespace|^where$", re.IGNORECASE)


def unsupported(name: str, reason: str = "is not supported") -> RequestError:
    return RequestError(f"The option {name!r} {reason}.", param=name, code="unsupported_parameter")


def hashed_names(*names: Any) -> frozenset[str]:
    """Those that an application has given its user. They may be long, and are only ever compared."""
    return frozenset(hashlib.sha256(json.dumps(name).encode()).hexdigest() for name in names if name not in (None, ""))


def _listed(value: Any) -> Any:
    """Lets a string stand for a list of one."""
    return [value] if isinstance(value, str) else value


def _is_token_ids(value: Any) -> bool:
    return isinstance(value, list) and all(type(token) is int for token in value)


TokenIds = Annotated[list[Annotated[int, Field(ge=0)]], Field(max_length=1 << 20, fail_fast=True)]
Stops = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=1024)]],
    Field(max_length=16, fail_fast=True),
    BeforeValidator(_listed, json_schema_input_type=str | list[str]),
]


def _misplaced(_: object) -> None:
    raise ValueError("belongs beside documents, and holds for all of them")


class QueryDocument(Body):
    """A stored document's `id`, or inline `text`, which an `id` then only labels."""

    collection: Annotated[None, BeforeValidator(_misplaced), SkipJsonSchema()] = None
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
    if not (_is_token_ids(separator) or isinstance(separator, str)) or not 0 < len(separator) <= 256:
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


def _check_filter(wanted: dict[str, Any]) -> dict[str, Any]:
    try:
        parse_filter(wanted)
    except FilterError as error:
        raise ValueError(str(error)) from error
    return wanted


class Retrieval(Body):
    model_config = ConfigDict(extra="forbid")

    top_k: Annotated[int, Field(ge=1)] = 8
    query: Text | None = None
    collection: Annotated[
        Annotated[list[Name], Field(min_length=1, max_length=_MOST_COLLECTIONS, fail_fast=True)] | None,
        BeforeValidator(_listed, json_schema_input_type=str | list[str] | None),
    ] = None
    mode: SearchMode = "hybrid"
    filter: Annotated[dict[str, Any], AfterValidator(_check_filter)] = {}
    exclude_ids: Annotated[list[Name], Field(max_length=MAX_LISTED, fail_fast=True)] = []
    rerank: bool = False

    def as_search(self, scope: Scope, collection: str, questions: Sequence[str]) -> Search:
        """`collection` and `questions` hold unless it has its own."""
        return Search(
            tenant=scope.tenant,
            collections=list(dict.fromkeys(self.collection or [collection])),
            questions=[self.query] if self.query else questions,
            top_k=self.top_k,
            mode=self.mode,
            filter=parse_filter(self.filter) if self.filter else None,
            excluded=self.exclude_ids,
            rerank=self.rerank,
            bounds=parse_bounds(scope.bounds),
        )


class CitedRetrieval(Retrieval):
    cite: bool = False
    required: bool = False


class StreamOptions(Body):
    include_usage: bool = False


class QueryRequest(Body):
    model_config = ConfigDict(extra="allow")

    model: str | None = None
    documents: QueryDocuments = []
    collection: Name = "default"
    retrieve: CitedRetrieval | None = None
    blend: BlendOptions = BlendOptions()
    cache_salt: Salt = ""
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] = 1
    top_p: Annotated[float, Field(ge=0, le=1)] = 1
    top_k: Annotated[int, Field(ge=-1)] = 0
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] = 1
    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] = 0
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] = 0
    min_p: Annotated[float, Field(ge=0, le=1)] = 0
    ignore_eos: bool = False
    min_tokens: Annotated[int, Field(ge=0)] = 0
    logit_bias: dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]] = {}
    stop_token_ids: TokenIds = []
    allowed_token_ids: Annotated[TokenIds, Field(min_length=1)] | None = None
    bad_words: Annotated[list[Annotated[Text, Field(max_length=256)]], Field(max_length=1024, fail_fast=True)] = []
    response_format: ResponseFormat = ResponseFormat(type="text")
    structured_outputs: StructuredOutputs | None = None
    seed: int | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    stop: Stops = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    store: bool | None = None

    @property
    def document_count(self) -> int:
        return len(self.documents)

    @property
    def named_collections(self) -> list[str]:
        """Leaving `collection` out names none."""
        names = [self.collection] if "collection" in self.model_fields_set else []
        if self.retrieve and self.retrieve.collection:
            names += self.retrieve.collection
        return names

    @property
    def user_names(self) -> frozenset[str]:
        extra = self.model_extra or {}
        metadata = extra.get("metadata")
        anthropic_name = metadata.get("user_id") if isinstance(metadata, dict) else None
        return hashed_names(extra.get("user"), extra.get("safety_identifier"), anthropic_name)

    @property
    def conversation(self) -> str:
        """See `Query`."""
        return ""

    def check(self) -> list[str]:
        """Refuses a known option that cannot be honoured, and returns warnings of what has no effect."""
        extra = self.model_extra or {}
        for name, value in extra.items():
            if name in _UNSUPPORTED and value not in _UNSUPPORTED[name]:
                if name.startswith("guided_"):
                    raise unsupported(name, "is not supported. Use structured_outputs")
                raise unsupported(name)
            if _CONFINING.search(name):
                hint = "Use collection, cache_salt, or retrieve's own filter and collection"
                raise unsupported(name[:100], f"is not known, and would have kept no documents out. {hint}")
        warnings = []
        if self.store:
            warnings.append("store has no effect: only /v1/responses keeps answers.")
        unknown = [name for name in extra if name not in _UNSUPPORTED and name not in _BOOKKEEPING]
        if unknown:
            warnings.append(f"These fields are not known, and had no effect: {', '.join(unknown):.500}.")
        if self.blend.mode == "full":
            for name in ("ratio", "selector"):
                if getattr(self.blend, name) is not None:
                    warnings.append(f"blend.{name} has no effect under mode: full.")
        return warnings


def _as_prompts(prompt: Any) -> Any:
    def is_prompt(value: Any) -> bool:
        return isinstance(value, str) or _is_token_ids(value)

    prompts = [prompt] if is_prompt(prompt) else prompt
    if not isinstance(prompts, list) or not all(map(is_prompt, prompts)):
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
