"""The chat completions route, and the way from a chat request to its prompt and grammar."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from fastapi import Depends, Request, Response

from service.answers.citing import with_citations
from service.answers.grammars import Format, GrammarWriter
from service.answers.parsing import Parsing
from service.answers.reasoning import ReasoningParser, Thinking, thinking_after
from service.answers.tool_calls import new_call_mark
from service.citations.sources import Source
from service.errors import RequestError
from service.http.middleware.body import guarded_router
from service.http.queries.exchange import Exchange, Prepared, check_document_count
from service.http.queries.replies import ChatReply, Reply
from service.http.queries.thinking import thinking_variables
from service.http.queries.tools import offer_of
from service.http.schemas.chat_request import ChatRequest
from service.http.schemas.fields import list_at
from service.http.schemas.formats import check_size, format_of
from service.http.schemas.requests import unsupported
from service.http.schemas.shapes import ChatCompletion, answered_with
from service.http.state import state_of
from service.prompts.builder import PromptBuilder, TokenizedPrompt, too_long
from service.prompts.messages import Message
from service.prompts.tool_turns import for_template
from storage.catalog.deletions import DocumentName

_EXTRAS = {"name", "tool_calls", "tool_call_id", "reasoning_content"}
_MOST_MESSAGES = 10_000
MOST_TOKENS = 1 << 20
"""In a prompt that is only tokenised."""

router = guarded_router()


async def check_counts(request: Request) -> None:
    """Refuses a body that is far too large before it is validated, which is slow for each item."""
    parsed = await request.json()
    max_model_len = state_of(request).engine.info.max_model_len
    messages = list_at(parsed, "messages") or list_at(parsed, "input")
    count = len(messages) + sum(len(list_at(message, "tool_calls")) for message in messages[:_MOST_MESSAGES])
    if count >= max_model_len:
        raise too_long(f"over {max_model_len}", max_model_len)
    if count > _MOST_MESSAGES:
        raise RequestError(f"A request may have {_MOST_MESSAGES:,} messages and tool calls at most.", param="messages")
    calls = (call for message in messages for call in list_at(message, "tool_calls"))
    functions = [call.get("function") for call in calls if isinstance(call, dict)]
    # In a Responses request, a call is an item beside the messages.
    arguments = (holder.get("arguments") for holder in (*functions, *messages) if isinstance(holder, dict))
    spelled = sum(len(text) for text in arguments if isinstance(text, str))  # JSON that is still to be parsed
    state_of(request).engine.prompts.check_length(spelled, "messages")
    check_document_count(request, sum(len(list_at(holder, "documents")) for holder in (parsed, *messages)))


@router.post("/v1/chat/completions", dependencies=[Depends(check_counts)], responses=answered_with(ChatCompletion))
async def complete_chat(body: ChatRequest, request: Request) -> Response:
    """OpenAI's chat completions, with `documents`, `retrieve` and `blend`."""
    chat = Chat(request, body)
    return await chat.respond(ChatReply(chat.exchange.model, body))


class Chat:
    def __init__(
        self,
        request: Request,
        body: ChatRequest,
        *,
        parts_reasoning: bool = False,
        user_names: frozenset[str] = frozenset(),
        has_recalled_history: bool = False,
        blocks: Sequence[Source] = (),
        tool_aliases: Mapping[str, str] | None = None,
    ) -> None:
        """`parts_reasoning` takes a thinking block out of the text whatever the server's setting.

        `user_names` are those that it inherits from a stored response. `blocks` are cited in place of its inline texts.
        """
        self._user = " ".join(sorted(user_names | body.user_names))
        self._has_recalled_history = has_recalled_history
        self._blocks = blocks
        self._body = body
        self.exchange = exchange = Exchange(request, body)
        self._tokenizer = exchange.info.tokenizer
        if body.top_logprobs and not body.logprobs:
            raise unsupported("top_logprobs", 'needs "logprobs": true')
        if body.citations and body.n > 1:
            raise unsupported("citations", "are for one answer, so n must be 1")
        self._offer = offer_of(body, self._tokenizer.tool_habits, tool_aliases)
        has_parser = exchange.settings.reasoning_parser == "auto"
        is_bound = bool(self._offer.is_forced or body.structured_outputs or body.response_format.type != "text")
        self._parts_reasoning = parts_reasoning or has_parser or is_bound
        self._variables = thinking_variables(
            body, self._tokenizer, exchange.warnings, off=is_bound and not has_parser, has_tools=bool(self._offer.tools)
        )
        self._variables |= self._ending_variables() | self._other_variables()
        self._switch = self._variables.get(self._tokenizer.thinking_habits.switch or "")
        self._answer_tags = self._tokenizer.thinking_habits.answer_tags if self._switch and not is_bound else None

    async def respond(
        self, reply: Reply, note_contents: Callable[[set[DocumentName], str | None], None] | None = None
    ) -> Response:
        """`note_contents` is called before the answer begins.

        It gets the stored documents whose text the prompt has, and the key under which the prompt's start may be saved.
        """

        def prepare() -> Prepared:
            prepared = self._prepare()
            if note_contents:
                prompt = prepared.prompts[0].prompt
                note_contents(self._documents(), self.exchange.info.prefix_keys.first(prompt.scope, prompt.tokens))
            return prepared

        top_log_probs = self._body.top_logprobs if self._body.logprobs else None
        return await self.exchange.respond(prepare, reply, self.exchange.info.max_model_len, top_log_probs)

    def _documents(self) -> set[DocumentName]:
        """A prompt's spans would not do: a quotation, or text in a tool's call, is none."""
        body = self._body
        documents = [*body.documents, *(document for message in body.messages for document in message.documents)]
        texts = [document.text for document in documents if document.text]
        for message in body.messages:
            texts += [message.content, message.reasoning_content or ""]
            texts += [json.dumps(call.function.arguments) for call in message.tool_calls or ()]
        named = {(body.collection, str(document.id)) for document in documents if document.text is None}
        return named | self.exchange.documents_in([text for text in texts if text])

    def _ending_variables(self) -> dict[str, bool]:
        body = self._body
        if not body.continue_final_message:
            return {"add_generation_prompt": body.add_generation_prompt is not False}
        if body.add_generation_prompt:
            raise unsupported("add_generation_prompt", "cannot go with continue_final_message")
        return {"add_generation_prompt": False, "continue_final_message": True}

    def _other_variables(self) -> dict[str, Any]:
        """Those of `chat_template_kwargs` that only the template knows."""
        variables = self._body.chat_template_kwargs.model_extra or {}
        tokenizer = self._tokenizer
        for name in variables:
            if name in tokenizer.reserved_variables:
                raise unsupported("chat_template_kwargs", f"cannot set {name!r}")
        unused = [name for name in variables if name not in tokenizer.template_words]
        if unused:
            self.exchange.warnings.append(f"This model's template does not use {', '.join(unused):.500}.")
        return {name: value for name, value in variables.items() if name in tokenizer.template_words}

    def tokens(self) -> list[int]:
        """The prompt's, even if the model's window is too short for them."""
        tokenized = self._tokenize(self._messages(), PromptBuilder(self._tokenizer, MOST_TOKENS))
        return list(tokenized.prompt.tokens)

    def _tokenize(self, messages: list[Message], prompts: PromptBuilder) -> TokenizedPrompt:
        exchange = self.exchange
        adapted, tools = for_template(self._tokenizer.tool_habits, messages, self._offer.tools)
        finding = replace(exchange.finding(), has_recalled_history=self._has_recalled_history)
        return prompts.chat(adapted, exchange.scope, finding, tools, self._variables)

    def _messages(self) -> list[Message]:
        """The request's messages, each with the texts of its documents."""
        body, exchange = self._body, self.exchange
        asking = max((index for index, message in enumerate(body.messages) if message.role == "user"), default=None)
        if asking is None and (body.documents or body.retrieve):
            raise RequestError("Documents go in the last user message, and there is none.", param="messages")
        messages = []
        for index, message in enumerate(body.messages):
            role = "system" if message.role == "developer" else message.role
            entries = [*body.documents, *message.documents] if index == asking else message.documents
            dumped = message.model_dump(include=_EXTRAS, exclude_none=True)
            extras = {name: value for name, value in dumped.items() if value != []}
            messages.append(Message(role, message.content, exchange.resolve(entries), extras=extras))
        if asking is not None:
            earlier = [message.content for message in messages[:asking] if message.role == "user"]
            messages[asking] = exchange.retrieve(messages[asking], earlier)
        return messages

    def _prepare(self) -> Prepared:
        messages = self._messages()
        tokenized = self._tokenize(messages, self.exchange.prompts)
        prompt = replace(
            tokenized.prompt,
            user=self._user,
            last_call_ids=self._body.last_call_ids,
            call_mark=new_call_mark(),
        )
        tokenized = replace(tokenized, prompt=prompt)
        thinking = self._thinking(tokenized)
        parted = thinking if self._parts_reasoning else None
        parsing = Parsing(
            calling=self._offer.calling,
            thinking=parted,
            continues=self._body.continue_final_message,
            channels=self._tokenizer.call_form == "harmony",
            answer_tags=self._answer_tags,
        )
        cite = None
        if self._body.citations or self._blocks:
            read_context = partial(self.exchange.context, messages, self._blocks)
            thoughts = ReasoningParser(None if parted else thinking, self._tokenizer.think_tags)
            cite = partial(with_citations, read_context=read_context, thoughts=thoughts)
        grammar = self._grammar(thinking)
        return Prepared([tokenized], parsing, grammar, cite=cite, lists_citations=self._body.citations)

    def _thinking(self, tokenized: TokenizedPrompt) -> Thinking | None:
        """Where the prompt leaves off."""
        opening, closing, _ = self._tokenizer.think_tags
        last = self._body.messages[-1].content
        if self._body.continue_final_message:
            return "begun" if last.lstrip().startswith(opening) and closing not in last else None
        return thinking_after(self._tokenizer, tokenized.prompt.tokens)

    def _grammar(self, thinking: Thinking | None) -> str | None:
        """What holds the answer to its format, or to calls that fit their tools. None if the answer is free."""
        body, offer = self._body, self._offer
        writer = GrammarWriter(self.exchange.info.rules_compiler, self.exchange.warnings)
        answer_format = format_of(body.response_format, body.structured_outputs)
        if not (answer_format or offer.is_forced or any(function.strict for function in offer.callable)):
            return None
        check_size([function.parameters for function in offer.callable], "tools")
        if self._tokenizer.call_form == "harmony":
            return self._harmony_grammar(writer, answer_format)

        if offer.calling and not (answer_format or offer.is_forced):
            expression = writer.text_or_calls(offer.calling, offer.callable)
        else:
            alternatives = []
            if offer.calling:
                alternatives.append(writer.calls(offer.calling, offer.callable))
            if answer_format and not offer.is_forced:
                alternatives.append(writer.format(answer_format))
            expression = " | ".join(alternatives)
        may_think = self._tokenizer.may_think and self._switch is not False
        if not may_think and thinking != "begun":
            thinking = None
        return writer.finish(expression, thinking, self._tokenizer.think_tags)

    def _harmony_grammar(self, writer: GrammarWriter, answer_format: Format | None) -> str:
        """gpt-oss writes its thinking, its calls and its text in channels. A continued message is in the last one."""
        if self._offer.is_forced:
            text = None
        elif answer_format:
            text = writer.format(answer_format)
        else:
            text = writer.any_text()
        if text and self._body.continue_final_message:
            return writer.finish(text, None)
        return writer.finish(writer.channels(self._offer.callable, text=text), None)
