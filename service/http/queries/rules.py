"""A request's rules for its answer's tokens."""

from collections.abc import Iterable

from blender.engine.runtime import ModelInfo
from blender.settings import Rules
from service.errors import no_token
from service.http.schemas.requests import QueryRequest, unsupported


def check_token_ids(ids: Iterable[int], model: ModelInfo, param: str) -> None:
    """A tokenizer may know tokens that the model has no row for. On a GPU, one would fail all later requests."""
    if (highest := max(ids, default=0)) >= model.vocabulary:
        raise no_token(highest, param)


def rules_of(body: QueryRequest, model: ModelInfo, grammar: str | None) -> Rules:
    if grammar and body.ignore_eos:
        raise unsupported("ignore_eos", "cannot go with a format or a forced tool call, which have an end")
    bias, allowed = {int(token): value for token, value in body.logit_bias.items()}, body.allowed_token_ids or ()
    # As in vLLM, a word is barred as the tokens that it has at the start of a text and after a space.
    forms = {tuple(model.tokenizer.encode(space + word.lstrip()).ids) for word in body.bad_words for space in ("", " ")}
    banned = tuple(form for form in forms if form and max(form) < model.vocabulary)
    for param, ids in (("logit_bias", bias), ("allowed_token_ids", allowed), ("stop_token_ids", body.stop_token_ids)):
        check_token_ids(ids, model, param)
    ends = frozenset(body.stop_token_ids) | (frozenset() if body.ignore_eos else model.stop_tokens)
    return Rules(
        grammar, bias, tuple(allowed), banned, body.min_tokens, frozenset(t for t in ends if t < model.vocabulary)
    )
