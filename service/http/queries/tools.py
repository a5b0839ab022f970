"""A chat request's tools: which of them the model is offered, and whether it must call one."""

from dataclasses import dataclass, field
from typing import Any

from blender.tokenizer.template_habits import CallForm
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


def offer_of(body: ChatRequest, form: CallForm | None, warnings: list[str]) -> Offer:
    choice = body.tool_choice
    if choice == "none" or (choice == "auto" and not body.tools):
        return Offer()
    functions = [_function(tool, index) for index, tool in enumerate(body.tools)]
    if choice == "auto" and form is None:
        warnings.append(
            "The tools were not offered, because this model's chat template has none. "
            'With tool_choice "required", or a name, it does call one.'
        )
        return Offer()
    if choice not in ("auto", "required"):
        named = choice.get("function") if isinstance(choice, dict) and choice.get("type") == "function" else None
        if not isinstance(named, dict):
            raise unsupported(
                "tool_choice", 'can be "auto", "none", "required" or {"type": "function", "function": ...}'
            )
        functions = [function for function in functions if function.name == named.get("name")]
    if not functions:
        raise RequestError("tool_choice asks for a tool that is not among the tools.", param="tool_choice")
    # These templates take back only one call in a message.
    parallel = body.parallel_tool_calls and isinstance(choice, str) and form not in (None, "llama", "harmony")
    calling = Calling(form or "bare", {function.name: function.parameters for function in functions}, parallel)
    return Offer(body.tools, functions, calling, is_forced=choice != "auto")


def _function(tool: dict[str, Any], index: int) -> Function:
    function = tool.get("function")
    if tool.get("type") != "function" or not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise unsupported(f"tools[{index}]", 'must be {"type": "function", "function": {"name": ...}}')
    parameters = function.get("parameters")
    parameters = (
        parameters if isinstance(parameters, dict) and parameters else {"properties": {}, "additionalProperties": False}
    )
    return Function(function["name"], parameters, bool(function.get("strict")))
