"""The body of Anthropic's Messages route, and the chat request that it stands for."""

import re
from collections.abc import Iterator
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from service.errors import RequestError
from service.http.schemas.chat_request import MAX_TOOLS, ChatRequest, Effort, TemplateOptions, as_chat_request
from service.http.schemas.fields import Body, Json, list_at
from service.http.schemas.media import left_out
from service.http.schemas.requests import QueryDocuments, QueryRequest, Stops, unsupported

_HOSTED = ("container", "mcp_servers")
_TOOL_FIELDS = {"name": "name", "description": "description", "input_schema": "parameters", "strict": "strict"}
# Claude Code opens its system prompt with this line. It differs in each request, so nothing behind it would be reused.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")


def _as_blocks(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


Blocks = Annotated[
    list[Json], Field(fail_fast=True), BeforeValidator(_as_blocks, json_schema_input_type=str | list[Json])
]


class BlockMessage(Body):
    role: Literal["user", "assistant", "system"]
    content: Blocks
    documents: QueryDocuments = []


class ThinkingOptions(Body):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int | None = None
    display: str | None = None


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False

    def in_chat(self) -> str | Json:
        if self.type == "tool":
            return {"type": "function", "function": {"name": self.name}}
        if self.type == "any":
            return "required"
        return self.type


class OutputOptions(Body):
    effort: Effort | None = None
    format: Json | None = None


class MessagesRequest(QueryRequest):
    messages: Annotated[list[BlockMessage], Field(min_length=1, fail_fast=True)]
    system: Blocks = []
    stop_sequences: Stops = []
    thinking: ThinkingOptions = ThinkingOptions(type="disabled")
    tools: Annotated[list[Json], Field(max_length=MAX_TOOLS, fail_fast=True)] = []
    tool_choice: ToolChoice = ToolChoice(type="auto")
    output_config: OutputOptions = OutputOptions()
    cache_control: Json | None = None
    """Caching is automatic, so it changes nothing, here or in a block."""
    chat_template_kwargs: TemplateOptions = TemplateOptions()
    n: Literal[1] = 1
    citations: bool = False

    def warnings(self, *, has_switch: bool) -> list[str]:
        warnings = []
        if self.thinking.type != "disabled" and not has_switch:
            warnings.append("thinking has no effect: this model's template has no switch.")
        if self.thinking.budget_tokens:
            warnings.append("thinking.budget_tokens has no effect: max_tokens limits thinking too.")
        if self.thinking.display:
            warnings.append("thinking.display has no effect: a thinking block has the whole text.")
        if any(tool.get("input_examples") for tool in self.tools):
            warnings.append("A tool's input_examples have no effect.")
        return warnings

    def as_chat(self, warnings: list[str], *, has_switch: bool) -> ChatRequest:
        """`warnings` gets what is left out. `has_switch` says whether the template can turn thinking on and off."""
        for name in _HOSTED:
            if (self.model_extra or {}).get(name):
                raise unsupported(name, "is not supported. Run a tool as a function of your own")
        instructions = _BILLING_LINE.sub("", _text(self.system, "system", "\n\n"))
        system = [{"role": "system", "content": instructions}] if instructions else []
        messages = [*system, *_chat_messages(self.messages, warnings)]
        switch = {"enable_thinking": self.thinking.type != "disabled"} if has_switch else {}
        fields = {
            "messages": messages,
            "continue_final_message": messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1],
            "stop": [*self.stop_sequences, *self.stop],
            "tools": self._loaded_tools(),
            "tool_choice": self.tool_choice.in_chat(),
            "parallel_tool_calls": not self.tool_choice.disable_parallel_tool_use,
            "reasoning_effort": self.output_config.effort,
            "chat_template_kwargs": switch | self.chat_template_kwargs.model_dump(exclude_none=True),
        }
        answer_format = self.output_config.format
        if answer_format:
            fields["response_format"] = {"type": answer_format.get("type"), "json_schema": answer_format}
        return as_chat_request(self, fields, {"response_format": "output_config.format"})

    def _loaded_tools(self) -> list[Json]:
        """A deferred tool is offered once it has been named. It goes last, so that the prompt keeps its start."""
        loaded = []
        deferred = {}
        for index, tool in enumerate(self.tools):
            function = _tool(tool, index)
            if tool.get("defer_loading"):
                deferred[tool["name"]] = function
            else:
                loaded.append(function)
        if not loaded:  # no tool could find the others
            return list(deferred.values())
        for name in (*_named_tools(self.messages), self.tool_choice.name):
            if name in deferred:
                loaded.append(deferred.pop(name))
        return loaded


def _all_blocks(messages: list[BlockMessage]) -> Iterator[Any]:
    """With those in tools' results."""
    for message in messages:
        for outer in message.content:
            yield outer
            yield from list_at(outer, "content")


def _named_tools(messages: list[BlockMessage]) -> Iterator[str]:
    """Those that have been called, or that a tool's result refers to."""
    for block in _all_blocks(messages):
        match block:
            case {"type": "tool_use", "name": str(name)} | {"type": "tool_reference", "tool_name": str(name)}:
                yield name


def _asks_for_citations(messages: list[BlockMessage]) -> bool:
    for block in _all_blocks(messages):
        match block:
            case {"citations": {"enabled": True}}:
                return True
    return False


def _tool(tool: Json, index: int) -> Json:
    if tool.get("type") not in (None, "custom") or not isinstance(tool.get("name"), str):
        reason = "must have a name and an input_schema. There are no hosted tools: run one as a function of your own"
        raise unsupported(f"tools[{index}]", reason)
    function = {ours: tool[theirs] for theirs, ours in _TOOL_FIELDS.items() if tool.get(theirs) is not None}
    return {"type": "function", "function": function}


def _text(content: Any, param: str, between: str = "\n") -> str:
    """Of a string, or of blocks that have nothing but text."""
    return between.join(_block_text(block, param) for block in _block_list(content))


def _block_list(content: Any) -> list[Any]:
    """Content that has not been validated may be a string, one block, or a list of blocks."""
    blocks = _as_blocks(content)
    return blocks if isinstance(blocks, list) else [blocks]


def _block_text(block: Any, param: str) -> str:
    match block:
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": "document" | "search_result"}:
            return "\n".join(filter(None, _document(block, param).values()))
    kind = block.get("type") if isinstance(block, dict) else block
    message = f"{param}: a block of type {kind!r:.50} cannot be read here. Send text, or store the file as a document."
    raise RequestError(message, param=param, code="invalid_value")


def _document(block: Json, param: str) -> dict[str, str | None]:
    match block:
        case {"type": "search_result", "content": content} | {"source": {"type": "content", "content": content}}:
            text = _text(content, param)
        case {"source": {"type": "text", "data": str(data)}}:
            text = data
        case _:
            message = f"{param}: a document's source must be text. Upload a file to /v1/documents/upload."
            raise RequestError(message, param=param, code="invalid_value")
    labels = (block.get(name) for name in ("title", "source", "context"))
    return {"title": "\n".join(label for label in labels if isinstance(label, str)) or None, "text": text}


def _result_text(result: Json, param: str, warnings: list[str]) -> str:
    texts = []
    for block in _block_list(result.get("content") or ""):
        match block:
            case {"type": "tool_reference", "tool_name": str(name)}:
                texts.append(f"Found the tool {name}.")
            case {"type": "image"}:
                texts.append(left_out("image", warnings))
            case {"type": "document", "source": {"type": "base64" | "url" | "file"}}:
                texts.append(left_out("file", warnings))
            case _:
                texts.append(_block_text(block, param))
    text = "\n".join(texts)
    return f"Error: {text}" if result.get("is_error") else text


def _goes_on(block: Json, before: Json, is_cited: bool) -> bool:
    """An answer that was cited comes back in blocks that are the parts of one text, also where they have no source."""
    if is_cited or block.get("citations") or before.get("citations"):
        return True
    return str(block.get("text"))[:1].isspace()


def _chat_messages(messages: list[BlockMessage], warnings: list[str]) -> Iterator[Json]:
    """Messages in a row with one role are one turn. The results of tools go ahead of the user's text."""
    is_cited = _asks_for_citations(messages)
    for role, pairs in groupby(enumerate(messages), lambda pair: pair[1].role):
        texts: list[str] = []
        thoughts = []
        calls = []
        documents: list[Any] = []
        results = []
        for index, message in pairs:
            documents += message.documents
            blocks = message.content
            for number, block in enumerate(blocks):
                param = f"messages[{index}].content[{number}]"
                match role, block:
                    case "assistant", {"type": "thinking", "thinking": str(thought)}:
                        thoughts.append(thought)
                    case "assistant", {"type": "redacted_thinking"}:
                        pass
                    case "assistant", {"type": "tool_use", "id": identity, "name": name, "input": dict(arguments)}:
                        calls.append({"id": identity, "function": {"name": name, "arguments": arguments}})
                    case "user", {"type": "tool_result", "tool_use_id": identity}:
                        text = _result_text(block, param, warnings)
                        results.append({"role": "tool", "tool_call_id": identity, "content": text})
                    case "user", {"type": "document" | "search_result"}:
                        documents.append(_document(block, param))
                    case "assistant", _ if number and texts and _goes_on(block, blocks[number - 1], is_cited):
                        texts[-1] += _block_text(block, param)
                    case _:
                        texts.append(_block_text(block, param))
        yield from results
        if texts or documents or not results:
            turn: Json = {
                "role": role,
                "content": "\n".join(texts),
                "reasoning_content": "\n".join(thoughts) or None,
                "documents": documents,
            }
            if calls:
                turn["tool_calls"] = calls
            yield turn
