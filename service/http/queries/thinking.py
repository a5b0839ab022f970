"""A chat request's wishes about thinking, as the variables that the model's template has for them."""

from typing import Any

from blender.tokenizer.tokenizer import Tokenizer
from service.http.schemas.chat_request import ChatRequest
from service.http.schemas.requests import unsupported


def thinking_variables(
    body: ChatRequest, tokenizer: Tokenizer, warnings: list[str], *, off: bool, has_tools: bool
) -> dict[str, Any]:
    """`off` is the default for the template's switch, if not the template's own."""
    habits = tokenizer.thinking_habits
    effort = body.reasoning_effort
    is_some_effort = effort not in (None, "none", "minimal")
    wanted = body.chat_template_kwargs.enable_thinking
    if wanted and not habits.switch:
        raise unsupported("chat_template_kwargs", "asks for thinking, for which this model's template has no switch")
    if wanted is None and (effort or off):
        wanted = is_some_effort

    variables: dict[str, Any] = {}
    if habits.switch and wanted is not None:
        variables[habits.switch] = wanted
    if habits.switch and wanted and has_tools and not habits.switches_with_tools:
        warnings.append("This model's template does not ask for thinking when it has tools.")
    elif effort and habits.effort_variable:
        variables[habits.effort_variable] = habits.nearest_effort(effort)
    elif effort and not habits.switch and (is_some_effort or tokenizer.may_think):
        warnings.append("reasoning_effort has no effect: this model's template has no switch for it.")
    elif is_some_effort:
        warnings.append("This model's thinking is on or off. It has no levels of reasoning_effort.")
    return variables
