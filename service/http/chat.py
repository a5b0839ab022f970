"""The chat completions route."""

from typing import Any

from fastapi import Depends, Request, Response

from service.errors import RequestError
from service.http.body import guarded_router, list_at
from service.http.exchange import Exchange, check_document_count
from service.http.replies import ChatReply
from service.http.requests import ChatRequest, unsupported
from service.http.state import state_of
from service.prompts.builder import TokenizedPrompt, too_long
from service.prompts.messages import Message

router = guarded_router()


async def _check_counts(request: Request) -> None:
    parsed, max_model_len = await request.json(), state_of(request).engine.info.max_model_len
    messages = list_at(parsed, "messages")
    if (
        len(messages) + sum(len(list_at(message, "tool_calls")) for message in messages[:max_model_len])
        >= max_model_len
    ):
        raise too_long(f"over {max_model_len}", max_model_len)
    check_document_count(request, sum(len(list_at(holder, "documents")) for holder in (parsed, *messages)))


@router.post("/v1/chat/completions", dependencies=[Depends(_check_counts)])
async def complete_chat(body: ChatRequest, request: Request) -> Response:
    """OpenAI's chat completions, with `documents`, `retrieve` and `blend`."""
    exchange = Exchange(request, body)
    model = exchange.info
    if body.top_logprobs and not body.logprobs:
        raise unsupported("top_logprobs", 'needs "logprobs": true')
    tools = _tools(body, model.tokenizer.calls_tools)
    variables = body.chat_template_kwargs.model_dump(exclude_none=True)
    if variables.get("enable_thinking") and not model.tokenizer.can_think:
        raise unsupported("chat_template_kwargs", "asks for thinking, for which this model's template has no switch")

    def build() -> list[TokenizedPrompt]:
        messages = _messages(body, exchange)
        return [exchange.prompts.chat(messages, exchange.scope, exchange.finding(), tools, variables)]

    return await exchange.respond(
        build,
        ChatReply(exchange.model, log_probs=body.logprobs),
        model.max_model_len,
        body.top_logprobs if body.logprobs else None,
        "none" if not tools else "many" if body.parallel_tool_calls else "one",
    )


def _tools(body: ChatRequest, model_calls_tools: bool) -> list[dict[str, Any]]:
    if body.tool_choice not in ("auto", "none"):
        raise unsupported("tool_choice", 'can be "auto" or "none": a call cannot be forced')
    if body.tool_choice == "none":
        return []
    if body.tools and not model_calls_tools:
        raise unsupported("tools", "needs a model whose chat template asks for tool calls in the Hermes or Qwen form")
    for index, tool in enumerate(body.tools):
        function = tool.get("function")
        if tool.get("type") != "function" or not isinstance(function, dict) or "name" not in function:
            raise unsupported(f"tools[{index}]", 'must be {"type": "function", "function": {"name": ...}}')
        if function.get("strict"):
            raise unsupported(f"tools[{index}].function.strict", "is not supported: arguments are not constrained")
    return body.tools


def _messages(body: ChatRequest, exchange: Exchange) -> list[Message]:
    """The request's messages, each with the texts of its documents."""
    asking = max((index for index, message in enumerate(body.messages) if message.role == "user"), default=None)
    if asking is None and (body.documents or body.retrieve):
        raise RequestError("Documents go in the last user message, and there is none.", param="messages")
    return [
        Message(
            "system" if message.role == "developer" else message.role,
            message.content,
            exchange.resolve([*(body.documents if index == asking else ()), *message.documents]),
            exchange.retrieve(message.content) if index == asking else (),
            message.model_dump(include={"name", "tool_calls", "tool_call_id"}, exclude_none=True),
        )
        for index, message in enumerate(body.messages)
    ]
