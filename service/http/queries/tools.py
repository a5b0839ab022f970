"""A chat request's tools: which of them the model is offered, and whether it must call one."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from blender.tokenizer.template_habits import ToolHabits
from service.answers.grammars import Function
from service.answers.tool_calls import Calling
from service.errors import RequestError
from service.http.schemas.chat_request import ChatRequest
from service.http.schemas.requests import unsupported


@dataclass(frozen=True)
class Offer:
    tools: list[dict[str, Any]] = field(default_factory=list)
    """As the request has them, for the prompt."""
    callable: list[Function] = field(default_factory=list)
    calling: Calling | None = None
    is_forced: bool = False


def offer_of(body: ChatRequest, habits: ToolHabits, aliases: Mapping[str, str] | None = None) -> Offer:
    """`aliases` has other names by which the model may call a function."""
    choice = body.tool_choice
    if choice == "none" or (choice == "auto" and not body.tools):
        return Offer()
    functions = [_function(tool, index) for index, tool in enumerate(body.tools)]
    if choice == "auto" and not (habits.variable and habits.form):
        fault = "asks for calls in a form that cannot be read" if habits.variable else "has no place for them"
        raise RequestError(
            f"The tools cannot be offered: this model's chat template {fault}. Use a model with tools, or set "
            'tool_choice to "none" for an answer in text, or to "required" or a name for a call.',
            param="tools",
        )
    if choice not in ("auto", "required"):
        named = choice.get("function") if isinstance(choice, dict) and choice.get("type") == "function" else None
        if not isinstance(named, dict):
            raise unsupported(
                "tool_choice", 'can be "auto", "none", "required" or {"type": "function", "function": ...}'
            )
        functions = [function for function in functions if function.name == named.get("name")]
    if not functions:
        raise RequestError("tool_choice asks for a tool that is not among the tools.", param="tool_choice")
    is_single = habits.form in (None, "llama", "harmony")  # these models write only one call in a message
    schemas = {function.name: function.parameters for function in functions}
    schemas |= {alias: schemas[name] for alias, name in (aliases or {}).items() if name in schemas}
    calling = Calling(
        form=habits.form or "bare",
        parameters=schemas,
        parallel=body.parallel_tool_calls and isinstance(choice, str) and not is_single,
        is_strict=choice != "auto" or any(function.strict for function in functions),
    )
    return Offer(tools=body.tools, callable=functions, calling=calling, is_forced=choice != "auto")


def _function(tool: dict[str, Any], index: int) -> Function:
    function = tool.get("function")
    if tool.get("type") != "function" or not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise unsupported(f"tools[{index}]", 'must be {"type": "function", "function": {"name": ...}}')
    parameters = function.get("parameters")
    if not isinstance(parameters, dict) or not parameters:
        parameters = {"properties": {}, "additionalProperties": False}
    return Function(function["name"], parameters, strict=bool(function.get("strict")))
