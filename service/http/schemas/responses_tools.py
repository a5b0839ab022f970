"""The tools of a Responses request as the plain functions that chat templates know, and the way back for a call."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from service.errors import RequestError
from service.http.schemas.chat_request import MAX_TOOLS
from service.http.schemas.fields import Json
from service.http.schemas.requests import unsupported

_CLIENT_TYPES = ("function", "custom")
_FUNCTION_FIELDS = ("description", "parameters", "strict")
_LONGEST_NAME = 256


def function_name(name: Any, namespace: Any) -> Any:
    """What the model calls a tool. A name that is no text is left for the chat request to refuse."""
    if namespace and isinstance(name, str):
        return f"{namespace}__{name}"
    return name


@dataclass(frozen=True)
class ClientTool:
    """A tool that the client runs. A custom one takes free text, which the model gives as the argument `input`."""

    name: str
    namespace: str | None = None
    is_custom: bool = False

    def input_of(self, arguments: str) -> str:
        """A custom tool's text. If the model gave it otherwise, the tool gets all that it wrote, and can object."""
        match json.loads(arguments):
            case {"input": str(text), **others} if not others:
                return text
        return arguments


class Toolset:
    def __init__(self, tools: Sequence[Json], items: Sequence[Json] = ()) -> None:
        """`items` is the request's input, which may add tools. Of a tool that is given twice, the later counts."""
        self.warnings: list[str] = []
        self._functions: dict[str, Json] = {}
        self._by_function: dict[str, ClientTool] = {}
        left_out = []
        for param, tool in _all_tools(tools, items):
            kind = tool.get("type") if isinstance(tool, dict) else None
            if kind in _CLIENT_TYPES:
                self._add(tool, param)
            elif kind == "namespace":
                self._add_namespace(tool, param)
            elif isinstance(kind, str):
                left_out.append(kind)
            else:
                raise unsupported(param, "needs a type: function, custom or namespace")
        self.aliases = self._short_names()
        """The function that a name without its namespace means. Instructions name tools so, and a model follows."""
        if left_out:
            self.warnings.append(
                f"These tools were left out, because this server has no hosted tools: {', '.join(left_out):.500}. "
                "Run one as a function of your own, or search stored documents with retrieve."
            )

    @property
    def functions(self) -> list[Json]:
        """As a chat request has them."""
        return [{"type": "function", "function": function} for function in self._functions.values()]

    def called(self, function: str) -> ClientTool:
        """The tool that a model means."""
        return self._by_function.get(self.aliases.get(function, function), ClientTool(function))

    def chat_choice(self, choice: Json) -> Json:
        """For a `tool_choice` that names a tool."""
        if choice.get("type") not in _CLIENT_TYPES or not isinstance(choice.get("name"), str):
            reason = 'can be "auto", "none", "required", or the type and name of a function or a custom tool'
            raise unsupported("tool_choice", reason)
        tool = self.called(function_name(choice["name"], choice.get("namespace")))
        return {"type": "function", "function": {"name": function_name(tool.name, tool.namespace)}}

    def _short_names(self) -> dict[str, str]:
        counts = Counter(tool.name for tool in self._by_function.values())
        return {
            tool.name: function
            for function, tool in self._by_function.items()
            if counts[tool.name] == 1 and tool.name not in self._by_function
        }

    def _add_namespace(self, namespace: Json, param: str) -> None:
        name = _name(namespace, param)
        for index, member in enumerate(_tools_in(namespace, param)):
            place = f"{param}.tools[{index}]"
            if not isinstance(member, dict) or member.get("type") not in _CLIENT_TYPES:
                raise unsupported(place, "must be a function or a custom tool")
            # The namespace's description may be long, so it stands once.
            if index == 0 and namespace.get("description"):
                about = f"About all tools named {function_name('*', name)}: {namespace['description']}"
                member = member | {"description": _paragraphs(about, member.get("description"))}
            self._add(member, place, name)

    def _add(self, declared: Json, param: str, namespace: str | None = None) -> None:
        tool = ClientTool(_name(declared, param), namespace, is_custom=declared["type"] == "custom")
        name = function_name(tool.name, namespace)
        if self._by_function.setdefault(name, tool) != tool:
            raise RequestError(f"Two tools would be offered to the model as {name!r}. Rename one.", param=param)
        if tool.is_custom:
            fields = self._custom_fields(declared, name)
        else:
            fields = {key: value for key, value in declared.items() if key in _FUNCTION_FIELDS and value is not None}
        self._functions[name] = {"name": name, **fields}
        if len(self._functions) > MAX_TOOLS:
            raise RequestError(f"A request may have {MAX_TOOLS:,} tools at most.", param="tools")

    def _custom_fields(self, declared: Json, name: str) -> Json:
        about = "The tool's whole input, as plain text."
        match declared.get("format"):
            case None | {"type": "text"}:
                pass
            case {"type": "grammar", "syntax": str(syntax), "definition": str(definition)}:
                about += f" It must follow this {syntax} grammar:\n{definition}"
                self.warnings.append(f"The grammar of the tool {name!r} is shown to the model, but not enforced.")
            case _:
                message = f"The format of the tool {name!r} must be text, or a grammar with a syntax and a definition."
                raise RequestError(message, param="tools", code="invalid_value")
        properties = {"input": {"type": "string", "description": about}}
        return {
            "description": _paragraphs(declared.get("description")),
            "parameters": {"type": "object", "properties": properties, "required": ["input"]},
        }


def _all_tools(tools: Sequence[Json], items: Sequence[Json]) -> Iterator[tuple[str, Any]]:
    """Each with its place in the request."""
    for index, tool in enumerate(tools):
        yield f"tools[{index}]", tool
    for number, item in enumerate(items):
        if item.get("type") != "additional_tools":
            continue
        for index, tool in enumerate(_tools_in(item, f"input[{number}]")):
            yield f"input[{number}].tools[{index}]", tool


def _tools_in(holder: Json, param: str) -> list[Any]:
    tools = holder.get("tools")
    if not isinstance(tools, list):
        raise unsupported(param, "needs a list of tools")
    return tools


def _name(tool: Json, param: str) -> str:
    name = tool.get("name")
    if not isinstance(name, str) or not 0 < len(name) <= _LONGEST_NAME:
        raise unsupported(param, f"needs a name of 1 to {_LONGEST_NAME} characters")
    return name


def _paragraphs(*texts: Any) -> str:
    return "\n\n".join(str(text) for text in texts if text)
