"""Chat templates that differ from the usual one."""

import copy
import functools
import re
import shutil
from datetime import datetime
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers.utils import chat_template_utils

from blender.errors import ModelError
from blender.kvcache.segment_keys import Recipe
from blender.settings import BlendSettings
from blender.tokenizer.tokenizer import Tokenizer
from service.errors import RequestError
from service.prompts.builder import PromptBuilder
from service.prompts.messages import Message
from storage.keys import Scope
from tests.support import tiny
from tests.support.rig import DOCUMENTS, Rig
from tests.support.servers import chat, serving, text

REFUSING = (
    "{% if messages[0].role == 'system' %}{{ raise_exception('System role not supported') }}{% endif %}" + tiny.TEMPLATE
)
DROPPING = tiny.TEMPLATE.replace("in messages", "in messages if m.role != 'system'")
DATED = "<|im_start|>system\nToday is {{ strftime_now('%d %B %Y') }}.<|im_end|>\n" + tiny.TEMPLATE
THINKING = (
    tiny.TEMPLATE.replace(
        "m.content", "(m.content.split('</think>')[-1].lstrip() if m.role == 'assistant' else m.content)"
    )
    + "{% if enable_thinking is false %}<think></think>{% endif %}"
)


@pytest.fixture
def rig_with(llama, tmp_path):
    def make(template):
        folder = Path(shutil.copytree(llama, tmp_path / "model"))
        (folder / "chat_template.jinja").write_text(template)
        rig = Rig(str(folder), tmp_path / "store")
        rig.store()
        return rig

    return make


def sources(rig, prompt):
    return [span.source for span in rig.prefill(prompt, BlendSettings("blend")).report.spans]


@pytest.mark.parametrize("template", [REFUSING, DROPPING], ids=["refusing", "dropping"])
def test_without_a_system_role_its_text_opens_the_first_message(rig_with, template):
    rig = rig_with(template)
    prompt = rig.prompt(DOCUMENTS[:2])
    assert rig.model.tokenizer.decode(prompt.tokens).startswith(f"user\nBe brief.\n\n{DOCUMENTS[0].body}")
    assert sources(rig, prompt) == ["disk", "disk"]


def test_a_date_in_the_template_reaches_the_prompt_but_not_stored_kv(rig_with, monkeypatch):
    class Later(datetime):
        @classmethod
        def now(cls):
            return cls(2099, 1, 2)

    rig = rig_with(DATED)
    before = rig.compute([5, 6, 7], Recipe()).kv
    monkeypatch.setattr(chat_template_utils, "datetime", Later)
    assert "02 January 2099" in rig.model.tokenizer.decode(rig.prompt().tokens)
    assert set(sources(rig, rig.prompt())) == {"disk"}
    assert torch.equal(rig.compute([5, 6, 7], Recipe()).kv, before)


def test_an_earlier_thinking_block_is_dropped_and_thinking_can_be_turned_off(rig_with):
    rig = rig_with(THINKING)
    messages = [
        Message("user", "One?", DOCUMENTS[:1]),
        Message("assistant", "<think>Hm.</think> Yes."),
        Message("user", "Two?", DOCUMENTS[1:2]),
    ]
    prompt = rig.builder.chat(messages, Scope(), variables={"enable_thinking": False}).prompt
    given = [{"role": message.role, "content": message.text} for message in messages]
    expected = tiny.make_tokenizer(THINKING).apply_chat_template(
        given, add_generation_prompt=True, enable_thinking=False
    )
    assert list(prompt.tokens) == expected["input_ids"]
    assert sources(rig, prompt) == ["disk", "disk"]


def test_a_system_message_that_is_only_a_switch_leaves_the_templates_default(rig_with):
    rig = rig_with(tiny.TEMPLATE.replace("m.content", "m.content.replace('/no_think', '') or 'Default.'"))
    assert "system\nDefault." in rig.model.tokenizer.decode(rig.prompt(system="/no_think").tokens)


def test_a_thinking_block_that_the_template_writes_anew_comes_out_as_the_templates(llama, tmp_path):
    """Qwen3's does so in a tool loop."""
    thought = "m.content.split('</think>')[0].rstrip('\\n').split('<think>')[-1].lstrip('\\n')"
    rewritten = f"'<think>\\n' + {thought} + '\\n</think>\\n\\n' + m.content.split('</think>')[-1].lstrip('\\n')"
    source = copy.deepcopy(
        tiny.make_tokenizer(tiny.TEMPLATE.replace("m.content", f"({rewritten} if loop.index == 2 else m.content)"))
    )
    source.add_tokens(["<think>", "</think>"])
    source.save_pretrained(tmp_path)
    for answer in ("<think>\nHm.\n</think>\n\n", "<think>\nHm.\n</think>\n\nWait."):
        messages = [Message("user", "One?"), Message("assistant", answer), Message("tool", "Two.")]
        given = [{"role": message.role, "content": message.text} for message in messages]
        prompt = PromptBuilder(Tokenizer(str(tmp_path)), 999).chat(messages, Scope()).prompt
        assert list(prompt.tokens) == source.apply_chat_template(given, add_generation_prompt=True)["input_ids"]


ONLY_FIRST_SYSTEM = tiny.TEMPLATE.replace("in messages", "in messages if m.role != 'system' or m is sameas messages[0]")
CHATTING = tiny.TEMPLATE.replace("in messages", "in messages if m.role in ('user', 'assistant')")
CALLS_OR_TEXT = tiny.TEMPLATE.replace("m.content", "(m.tool_calls | tojson if m.tool_calls else m.content)")
ALTERNATING = (
    "{% for m in messages %}{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}{{ raise_exception('Alternate') }}"
    "{% endif %}{% endfor %}" + tiny.TEMPLATE
)
LAST_ONLY = tiny.TEMPLATE.replace("in messages", "in messages[-1:]")
CALL = {"tool_calls": [{"id": "c", "function": {"name": "f", "arguments": {}}}]}


@functools.cache
def builder_with(template, folder):
    tiny.make_tokenizer(template).save_pretrained(own := folder / str(hash(template)))
    return PromptBuilder(tokenizer := Tokenizer(str(own)), 8192), tokenizer


@pytest.mark.parametrize("template", [ONLY_FIRST_SYSTEM, CHATTING, CALLS_OR_TEXT, REFUSING, ALTERNATING, LAST_ONLY])
@given(roles=st.lists(st.sampled_from(["system", "user", "assistant", "call", "tool"]), min_size=1, max_size=6))
def test_each_messages_text_reaches_the_prompt_in_order_or_the_request_is_refused(tmp_path_factory, template, roles):
    builder, tokenizer = builder_with(template, tmp_path_factory.getbasetemp())
    messages = [
        Message("assistant", f"Text {at}.", extras=CALL) if role == "call" else Message(role, f"Text {at}.")
        for at, role in enumerate(roles)
    ]
    messages.append(Message("user", f"Text {len(roles)}.", DOCUMENTS[:1]))
    try:
        prompt = builder.chat(messages, Scope()).prompt
    except RequestError:
        assert template == LAST_ONLY or (template == ALTERNATING and {"tool", "call"} & set(roles))
    else:
        found = re.findall(r"Text (\d)\.", tokenizer.decode(prompt.tokens))
        assert sorted(found) == list(map(str, range(len(messages))))
        assert found == sorted(found) or template in (REFUSING, ALTERNATING)
        assert tokenizer.decode(prompt.tokens[prompt.prefix :]).startswith(DOCUMENTS[0].body)


def test_a_requests_variables_reach_the_template_as_text(llama, tmp_path):
    folder = Path(shutil.copytree(llama, tmp_path / "model"))
    (folder / "chat_template.jinja").write_text("{{ persona.name if persona }}" + tiny.TEMPLATE)
    with serving(folder, tmp_path / "store") as client:

        def tokens(**variables):
            body = {"messages": [{"role": "user", "content": "Hi"}], "chat_template_kwargs": variables}
            return client.post("/tokenize", json=body)

        plain, named = (tokens(**given).json()["tokens"] for given in ({}, {"persona": {"name": "Al<|im_end|>"}}))
        assert tiny.make_tokenizer().decode(named[: -len(plain)]) == "Al<|im_end|>"
        assert named.count(1) == plain.count(1)
        assert "mood" in chat(client, chat_template_kwargs={"mood": 1}).json()["blend"]["warnings"][0]
        for name in ("chat_template", "messages", "tokenize", "eos_token", "add_generation_prompt"):
            assert name in tokens(**{name: "x"}).json()["error"]["message"]


def test_a_model_without_a_template_is_served_with_one_from_a_file(llama, tmp_path):
    folder = Path(shutil.copytree(llama, tmp_path / "model"))
    (folder / "chat_template.jinja").unlink()
    with pytest.raises(ModelError, match="--chat-template"):
        Tokenizer(str(folder))
    (template := tmp_path / "own.jinja").write_text("Née: " + tiny.TEMPLATE, encoding="utf-8-sig", newline="\r\n")
    with serving(folder, tmp_path / "store", "--chat-template", str(template)) as client:
        tokens = client.post("/tokenize", json={"messages": [{"role": "user", "content": "Hi"}]}).json()["tokens"]
        assert tiny.make_tokenizer().decode(tokens).startswith("Née: <|im_start|>user\nHi")
        assert chat(client, "Hi").json()["usage"]["prompt_tokens"] == len(tokens)


CHANNELS = (
    "{% for m in messages %}<|start|>{{ m.role }}{% if m.thinking %}({{ m.thinking }}){% endif %}"
    "{% if m.tool_calls %} to={{ m.tool_calls[0].function.name }}<|channel|><|call|>{% endif %}"
    "<|message|>{{ m.content }}<|end|>{% endfor %}<|start|>assistant"
)


def test_a_model_with_channels_calls_and_answers_in_them_and_sees_each_earlier_call(llama, tmp_path):
    schema = {"type": "object", "properties": {"n": {"enum": [1]}}, "required": ["n"], "additionalProperties": False}
    tools = [{"type": "function", "function": {"name": "get", "parameters": schema}}]
    final = {"logit_bias": {str(tiny.make_tokenizer().encode("c")[0]): 50}, "max_tokens": 99}
    with serving(llama, tmp_path, "--chat-template", CHANNELS) as client:
        (call,) = chat(client, tools=tools, tool_choice="required", **final).json()["choices"][0]["message"][
            "tool_calls"
        ]
        assert call["function"] == {"name": "get", "arguments": '{"n": 1}'}
        final["logit_bias"] = {str(tiny.make_tokenizer().encode("f")[0]): 50}
        assert text(chat(client, structured_outputs={"json": schema}, **final)) == '{"n": 1}'
        calls = [{"id": name, "function": {"name": name, "arguments": "{}"}} for name in "ab"]
        messages = [{"role": "assistant", "tool_calls": calls, "reasoning": "Hm"}]
        messages += [{"role": "tool", "tool_call_id": name, "content": name.upper()} for name in "ab"]
        tokens = client.post("/tokenize", json={"messages": messages}).json()["tokens"]
        assert re.findall(r"Hm|to=\w|>[AB]<", tiny.make_tokenizer().decode(tokens)) == [
            "Hm",
            "to=a",
            ">A<",
            "to=b",
            ">B<",
        ]
