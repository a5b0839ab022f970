"""The completions route."""

from fastapi import Depends, Request, Response

from service.answers.grammars import GrammarWriter
from service.answers.parsing import Parsing
from service.errors import RequestError
from service.http.middleware.body import guarded_router
from service.http.queries.exchange import Exchange, Prepared, check_document_count
from service.http.queries.replies import TextReply
from service.http.schemas.fields import list_at
from service.http.schemas.formats import format_of
from service.http.schemas.requests import MAX_CHOICES, CompletionRequest, unsupported
from service.http.schemas.shapes import Completion, answered_with
from service.http.state import state_of
from service.prompts.builder import TokenizedPrompt, too_long
from service.prompts.messages import Message
from storage.document import Document

_DEFAULT_MAX_TOKENS = 16  # OpenAI's
_MOST_TOKENS = 1 << 19

router = guarded_router()


async def _check_counts(request: Request) -> None:
    parsed = await request.json()
    max_model_len = state_of(request).engine.info.max_model_len
    prompt = list_at(parsed, "prompt")
    # Separators are taken out of a list of ids, so it may be somewhat longer than the window.
    most_ids = 2 * max_model_len
    if len(prompt) > most_ids or any(isinstance(ids, list) and len(ids) > most_ids for ids in prompt):
        raise too_long(f"over {max_model_len}", max_model_len, "prompt")
    check_document_count(request, len(list_at(parsed, "documents")))


@router.post("/v1/completions", dependencies=[Depends(_check_counts)], responses=answered_with(Completion))
async def complete_text(body: CompletionRequest, request: Request) -> Response:
    """OpenAI's completions, with `documents`, `retrieve` and `blend`. No chat template is applied."""
    exchange = Exchange(request, body, prompts=len(body.prompt))
    if len(body.prompt) * body.n > MAX_CHOICES:
        raise RequestError(f"The number of prompts times n may be {MAX_CHOICES} at most.", param="n")
    if len(body.prompt) > 1 and body.retrieve and body.retrieve.required:
        raise unsupported("retrieve.required", "takes one prompt at a time")

    def build(prompt: str | list[int], documents: list[Document]) -> TokenizedPrompt:
        builder = exchange.prompts
        if isinstance(prompt, str):
            message = exchange.retrieve(Message("user", prompt, documents))
            return builder.raw(message, exchange.scope, exchange.finding())
        if body.documents or body.retrieve:
            raise RequestError("documents and retrieve need a prompt of text, not of token ids.", param="prompt")
        return builder.token_ids(prompt, exchange.scope, exchange.finding(of_ids=True))

    def prepare() -> Prepared:
        writer = GrammarWriter(exchange.info.rules_compiler, exchange.warnings)
        answer_format = format_of(body.response_format, body.structured_outputs)
        grammar = writer.finish(writer.format(answer_format), None) if answer_format else None
        documents = exchange.resolve(body.documents)
        prompts = []
        most = max(_MOST_TOKENS, exchange.info.max_model_len)
        for prompt in body.prompt:
            prompts.append(build(prompt, documents))
            if sum(len(tokenized.prompt.tokens) for tokenized in prompts) > most:
                raise RequestError(f"The prompts may have {most:,} tokens in all. Send fewer.", param="prompt")
        return Prepared(prompts, Parsing(continues=True), grammar)

    return await exchange.respond(prepare, TextReply(exchange.model, body), _DEFAULT_MAX_TOKENS, body.logprobs)
