"""A request's rules for its answer's tokens."""

from collections.abc import Iterable

from blender.engine.runtime import ModelInfo
from blender.settings import Rules
from service.errors import no_token
from service.http.schemas.requests import QueryRequest, unsupported


def check_token_ids(ids: Iterable[int], model: ModelInfo, param: str) -> None:
    """A tokenizer may know tokens that the model has no row for. On a GPU, one would fail all later requests."""
    highest = max(ids, default=0)
    if highest >= model.vocabulary:
        raise no_token(highest, param)


def rules_of(body: QueryRequest, model: ModelInfo, grammar: str | None) -> Rules:
    if grammar and body.ignore_eos:
        raise unsupported("ignore_eos", "cannot go with a format or a forced tool call, which have an end")
    bias = {int(token): value for token, value in body.logit_bias.items()}
    allowed = body.allowed_token_ids or ()
    # As in vLLM, a word is barred as the tokens that it has at the start of a text and after a space.
    forms = {tuple(model.tokenizer.encode(space + word.lstrip()).ids) for word in body.bad_words for space in ("", " ")}
    banned = tuple(form for form in forms if form and max(form) < model.vocabulary)
    check_token_ids(bias, model, "logit_bias")
    check_token_ids(allowed, model, "allowed_token_ids")
    check_token_ids(body.stop_token_ids, model, "stop_token_ids")
    ends = set(body.stop_token_ids)
    if not body.ignore_eos:
        ends |= model.stop_tokens
    return Rules(
        grammar=grammar,
        logit_bias=bias,
        allowed=tuple(allowed),
        banned=banned,
        min_tokens=body.min_tokens,
        ends=frozenset(token for token in ends if token < model.vocabulary),
    )
