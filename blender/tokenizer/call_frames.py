"""Learns a form of tool calls that has no name here, from how a chat template writes sample calls."""

import json
import re
from collections.abc import Callable, Collection
from dataclasses import replace

from blender.tokenizer.samples import ARGUMENTS, IDS, NAMES, Json, shared_end, shared_start
from blender.tokenizer.template_habits import CALL_ID, CALL_NAME, BareArguments, CallFrame

_JSON = r"\s*".join(map(re.escape, json.dumps(ARGUMENTS, separators=(" , ", " : ")).replace("{", "{ ").split()))
_ARGUMENTS_IN_JSON = re.compile(_JSON.removesuffix(r"\}") + r"\s*\}")
_ARGUMENTS_IN_PYTHON = re.compile(r"\({}=.{}., ?{}=.{}.\)".format(*(one for pair in ARGUMENTS.items() for one in pair)))
_BARE_ARGUMENTS = re.compile("(.*?){}(.*?){}(.*?){}(.*?){}(.*)".format(*sum(ARGUMENTS.items(), ())), re.DOTALL)
_FIRST_TAG = re.compile(r"<[^<>\s]+>?|\[\w+\]")
_MARKUP = 'a < "b"\n& c'
_LIST = ["qitemq", 1]


def call_frame(written: Callable[[int, Json], str], added: Collection[str]) -> CallFrame | None:
    """`written` gives an answer with so many calls and these arguments. `added` has the tokenizer's added tokens."""
    one = written(1, ARGUMENTS)
    opening, name, rest = _with_blank_ids(one).partition(NAMES[0])
    first_tag = _FIRST_TAG.match(opening)
    if not (name and first_tag):
        return None
    frame = _around_arguments(opening, rest.replace(NAMES[0], CALL_NAME))
    if frame is None:
        return None
    if frame.bare:
        with_list = written(1, dict.fromkeys(ARGUMENTS, _LIST))
        if json.dumps(_LIST) not in with_list and repr(_LIST) not in with_list:
            return None
        with_markup = written(1, dict.fromkeys(ARGUMENTS, _MARKUP))
        if _MARKUP not in with_markup:
            return None
        frame = replace(frame, bare=frame.bare._replace(has_cdata=f"<![CDATA[{_MARKUP}]]>" in with_markup))
    tokens = sorted((token for token in added if token.strip() and token in one), key=len, reverse=True)
    return replace(frame, tags=(first_tag[0], *tokens), between=_between(frame, written(2, ARGUMENTS)))


def _with_blank_ids(text: str) -> str:
    return text.replace(IDS[0], CALL_ID).replace(IDS[1], CALL_ID)


def _around_arguments(opening: str, rest: str) -> CallFrame | None:
    """`rest` is what follows the name in an answer with one call."""
    for pattern in (_ARGUMENTS_IN_JSON, _ARGUMENTS_IN_PYTHON):
        found = pattern.search(rest)
        if found:
            return CallFrame(opening, rest[: found.start()], rest[found.end() :])
    found = _BARE_ARGUMENTS.fullmatch(rest)
    if found is None:
        return None
    first, before_value, middle, second_before_value, last = found.groups()
    after_value, before_key = shared_start(middle, last), shared_end(first, middle)
    after_value = after_value[: len(middle) - len(before_key)].rstrip()
    before_key = middle.removeprefix(after_value).strip()
    is_regular = before_value == second_before_value and first.endswith(before_key)
    if not (is_regular and before_key and before_value.strip() and after_value):
        return None
    bare = BareArguments(before_key, before_value, after_value)
    return CallFrame(opening, first.removesuffix(before_key), last.removeprefix(after_value), bare)


def _between(frame: CallFrame, two: str) -> str | None:
    """`two` is an answer with two calls."""
    first, name, _ = _with_blank_ids(two).partition(NAMES[1])
    _, value, rest = first.rpartition(list(ARGUMENTS.values())[-1])
    if not (name and value):
        return None
    rest = rest.replace(NAMES[0], CALL_NAME)
    return rest.removeprefix(frame.bare.after_value) if frame.bare else re.sub(r"^.\s*[})]", "", rest)
