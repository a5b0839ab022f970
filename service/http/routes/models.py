"""The routes that describe the model, and lend its tokenizer."""

from typing import Annotated, Literal, Self

from fastapi import Depends, Request
from pydantic import BaseModel, Field, model_validator

from service.errors import RequestError, no_model, no_token
from service.http.middleware.body import guarded_router
from service.http.routes.chat import MOST_TOKENS, Chat, check_counts
from service.http.schemas.chat_request import ChatMessage, ChatRequest
from service.http.schemas.fields import Body
from service.http.schemas.requests import TokenIds
from service.http.state import AppState, state_of
from service.prompts.builder import PromptBuilder

router = guarded_router()


class ServedModel(BaseModel):
    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str = "kvblend"
    max_model_len: int | None
    """Null unless the engine is running."""


class ServedModels(BaseModel):
    object: Literal["list"] = "list"
    data: list[ServedModel]


class TokenizeRequest(ChatRequest):
    messages: Annotated[list[ChatMessage], Field(fail_fast=True)] = []
    prompt: str | None = None
    add_special_tokens: bool | None = None
    """By default a prompt gets the tokenizer's start token, and messages only what their template writes."""
    return_token_strs: bool = False

    @model_validator(mode="after")
    def _has_one(self) -> Self:
        has_messages = bool(self.messages)
        has_prompt = self.prompt is not None
        if has_messages == has_prompt:
            raise ValueError("needs a prompt or messages")
        if has_prompt and (self.documents or self.retrieve or self.tools):
            raise ValueError("takes documents, retrieve and tools only with messages")
        return self


class Tokenized(BaseModel):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class DetokenizeRequest(Body):
    model: str | None = None
    tokens: TokenIds


class Detokenized(BaseModel):
    prompt: str


def _served(state: AppState, name: str) -> ServedModel:
    names = state.settings.model_names
    if name not in names:
        raise no_model(name, names[0])
    window = state.engine.info.longest if state.engine.loaded and state.engine.thread.alive else None
    return ServedModel(id=name, created=state.started, max_model_len=window)


@router.get("/v1/models")
async def list_models(request: Request) -> ServedModels:
    """The served model, under each of its names."""
    state = state_of(request)
    return ServedModels(data=[_served(state, name) for name in state.settings.model_names])


@router.get("/v1/models/{id:path}")
async def get_model(id: str, request: Request) -> ServedModel:
    """The served model, by one of its names."""
    return _served(state_of(request), id)


@router.post("/tokenize", dependencies=[Depends(check_counts)])
async def tokenize(body: TokenizeRequest, request: Request) -> Tokenized:
    """The tokens of a text, or those that the chat route would run for these messages."""
    chat = Chat(request, body)
    model = chat.exchange.info
    tokenizer = model.tokenizer
    prompts = PromptBuilder(tokenizer, MOST_TOKENS)

    def run() -> Tokenized:
        if body.prompt is None:
            tokens = chat.tokens()
        elif prompts.far_over([body.prompt], MOST_TOKENS):
            raise RequestError(f"The prompt has over {MOST_TOKENS:,} tokens.", param="prompt")
        else:
            tokens = [token for part in tokenizer.encode_in_parts(body.prompt, controls=True) for token in part.ids]
        adds_start = body.add_special_tokens
        if adds_start is None:
            adds_start = body.prompt is not None
        if adds_start:
            tokens = tokenizer.start_tokens + tokens
        pieces = [tokenizer.piece(token) for token in tokens] if body.return_token_strs else None
        return Tokenized(count=len(tokens), max_model_len=model.longest, tokens=tokens, token_strs=pieces)

    return await state_of(request).worker.read(request.state.tenant, run)


@router.post("/detokenize")
async def detokenize(body: DetokenizeRequest, request: Request) -> Detokenized:
    """The text of some tokens, control tokens included."""
    state = state_of(request)
    if body.model is not None:
        _served(state, body.model)
    tokenizer = state.engine.info.tokenizer
    highest = max(body.tokens, default=0)
    if highest >= tokenizer.size:
        raise no_token(highest, "tokens")
    text = await state.worker.read(request.state.tenant, lambda: tokenizer.decode(body.tokens, controls=True))
    return Detokenized(prompt=text)
