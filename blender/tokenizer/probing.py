"""Finds a chat template's habits by rendering samples with it."""

import re
from collections.abc import Collection
from dataclasses import replace

from blender.tokenizer.call_frames import call_frame
from blender.tokenizer.samples import (
    ANSWER,
    ARGUMENTS,
    ASKING,
    INSTRUCTED,
    NAMES,
    QUESTION,
    TOOLS,
    Json,
    Sampler,
    calling,
)
from blender.tokenizer.template_habits import (
    CALL_TAGS,
    EFFORTS,
    GRANITE_TAG,
    THINK_TAGS,
    CallForm,
    NamedForm,
    ThinkingHabits,
    ToolHabits,
)

_NO_EFFORT = "qeffortq"
_USUAL_EFFORTS = ("low", "medium", "high")
_SHOWN_CALLS: dict[NamedForm, str] = {
    "harmony": rf"to=(functions\.)?{NAMES[0]}.*<\|call\|>",
    "qwen-xml": rf"<tool_call>\s*<function={NAMES[0]}>\s*<parameter=",
    "hermes": rf'<tool_call>\s*\{{[^<]*"name":\s*"{NAMES[0]}"',
    "gemma": rf"<\|tool_call>call:{NAMES[0]}",
    "granite": rf'<\|tool_call\|>\s*\[\{{[^<]*"name":\s*"{NAMES[0]}"',
    "mistral": rf"\[TOOL_CALLS\]{NAMES[0]}",
    "mistral-list": r"\[TOOL_CALLS\]\s*\[",
    "llama": rf'(\n\n|<\|python_tag\|>)\{{"name": "{NAMES[0]}", "parameters"',
}
_SPARE_TOOLS = [
    {"type": "function", "function": {"name": NAMES[0]}},
    {"type": "function", "function": {"name": NAMES[1], "parameters": {"properties": {"a": {}}}}},
]
_NULLABLE = {"type": "object", "properties": {"a": {"type": ["string", "null"], "description": "A word."}}}
_NULLABLE_TOOLS = [{"type": "function", "function": {"name": NAMES[0], "description": "", "parameters": _NULLABLE}}]


def tool_habits(sampler: Sampler, added: Collection[str]) -> ToolHabits:
    """`added` has the tokenizer's added tokens."""
    names = sampler.variables("tools", r"(\w+_)?(tools|functions)")
    variable = next((name for name in names if NAMES[0] in sampler.text(ASKING, {name: TOOLS})), None)
    offer = {variable: TOOLS} if variable else {}
    habits = _habits_with_calls(sampler, offer, added)
    if variable is None:
        return habits if habits.form == "harmony" else ToolHabits()
    habits = replace(
        habits,
        variable=variable,
        needs_full_tools=not sampler.text(ASKING, {variable: _SPARE_TOOLS}),
        refuses_null_type=not sampler.text(ASKING, {variable: _NULLABLE_TOOLS}),
    )
    if habits.shows_calls:
        return habits
    asking = sampler.text(ASKING, offer)
    form = _form_asked_for(asking)
    if form and form != _form_asked_for(sampler.text(INSTRUCTED, offer)):
        habits = replace(habits, instruction=sampler.own_instruction(offer))
    return replace(habits, form=form)


def _habits_with_calls(sampler: Sampler, offer: Json, added: Collection[str]) -> ToolHabits:
    """What shows in a conversation that has calls."""

    def shown(messages: list[Json]) -> str:
        return sampler.text(messages, offer).partition(QUESTION)[2]

    def written(count: int, arguments: Json) -> str:
        return sampler.answer(calling(count, arguments=arguments, as_text=as_text)[:2], offer)

    value = next(iter(ARGUMENTS.values()))
    as_text = value not in shown(calling()) and value in shown(calling(as_text=True))
    one = shown(calling(as_text=as_text))
    form = next((form for form, pattern in _SHOWN_CALLS.items() if re.search(pattern, one, re.DOTALL)), None)
    if form is None and value not in one:
        return ToolHabits()
    return ToolHabits(
        form=form or call_frame(written, added),
        needs_arguments_as_text=as_text,
        shows_calls=True,
        shows_several_calls=shown(calling(2, as_text=as_text)).count(value) > one.count(value),
        shows_text_before_calls=ANSWER in shown(calling(text=ANSWER, as_text=as_text)).partition(value)[0],
    )


def _form_asked_for(prompt: str) -> CallForm | None:
    if GRANITE_TAG in prompt:
        return "granite"
    if CALL_TAGS[0] not in prompt or "<arg_key>" in prompt:
        return None
    return "qwen-xml" if "<function=" in prompt else "hermes"


def thinking_habits(sampler: Sampler, tools_variable: str | None) -> ThinkingHabits:
    names = sampler.variables("enable_thinking", r"(enable_|use_)?(think|thinking|reasoning)(_enabled)?")
    switch = next((name for name in names if _switches(sampler, name, {})), None)
    on = {switch: True} if switch else {}
    habits = ThinkingHabits()
    if switch:
        is_own = sampler.text(INSTRUCTED, on) == sampler.text(INSTRUCTED, {switch: False})
        habits = ThinkingHabits(
            switch=switch,
            switches_with_tools=_switches(sampler, switch, {tools_variable: TOOLS} if tools_variable else {}),
            answer_tags=_answer_tags(sampler.text(ASKING, on)),
            instruction=sampler.own_instruction(on) if is_own else "",
        )
    for name in sampler.variables("reasoning_effort", r"(reasoning|thinking)_(effort|strength)"):
        efforts = _efforts(sampler, name, on)
        if efforts:
            return replace(habits, effort_variable=name, efforts=efforts)
    return habits


def _switches(sampler: Sampler, name: str, others: Json) -> bool:
    return sampler.text(ASKING, others | {name: True}) != sampler.text(ASKING, others | {name: False})


def _answer_tags(prompt: str) -> tuple[str, str] | None:
    """An instruction names them as an empty pair, after that of the thinking block."""
    _, _, rest = prompt.partition(THINK_TAGS.opening + THINK_TAGS.closing)
    pair = re.search(r"(<(\w+)>)(</\2>)", rest)
    if pair is None or pair[1] == THINK_TAGS.opening:
        return None
    return pair[1], pair[3]


def _efforts(sampler: Sampler, name: str, others: Json) -> tuple[str, ...]:
    """A template may refuse an effort that it does not know, print it, or take its default in its place."""
    texts = {effort: sampler.text(ASKING, others | {name: effort}) for effort in EFFORTS}
    unknown = sampler.text(ASKING, others | {name: _NO_EFFORT})
    if all(text == unknown for text in texts.values()):
        return ()
    if _NO_EFFORT in unknown.lower():
        return _USUAL_EFFORTS
    taken = [effort for effort, text in texts.items() if text]
    defaults = [effort for effort in taken if texts[effort] == unknown and re.search(rf"(?i)\b{effort}\b", unknown)]
    if defaults:
        return tuple(effort for effort in taken if texts[effort] != unknown or effort in defaults)
    return tuple(taken)
