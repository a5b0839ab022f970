"""Tool calls, from a model whose weights make it say a script."""

import itertools
import json

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from service.answers.tool_calls import CallParser
from tests.support import tiny
from tests.support.servers import api_of, serving

TEMPLATE = (
    "{% if tools %}<|im_start|>system\nCall in <tool_call></tool_call>: {{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{% for c in m.tool_calls or [] %}"
    "<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}<|im_end|>\n"
    "{% endfor %}<|im_start|>assistant\n{# keeps the line break #}"
)
CALLS = ['{"name": "tide", "arguments": {"port": "Oban"}}', '{"name": "wind", "arguments": {}}']
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": {"type": "object"}}} for name in ("tide", "wind")
]
REQUEST = {"messages": [{"role": "user", "content": "Hi"}], "temperature": 0, "tools": TOOLS}


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    """Its layers add nothing, and each token of the script leads to the next. The ship takes four tokens."""
    folder = tiny.save_model(tmp_path_factory.mktemp("scripted"), vocab_size=720)
    tokenizer, model = tiny.make_tokenizer(TEMPLATE), tiny.load_stock(folder)
    tokenizer.add_tokens(["<tool_call>", "</tool_call>"], special_tokens=True)
    second = [f"\n<tool_call>{CALLS[1]}</t", "ool_call> "]
    tokenizer.add_tokens([CALLS[0], *second])
    script = ["<tool_call>", CALLS[0], "</tool_call>", *second, "<|im_end|>"]
    tokens = tokenizer.encode("\n🚢") + tokenizer.convert_tokens_to_ids(script)
    for weight in model.parameters():
        weight.fill_(weight.ndim == 1)
    for step, (token, following) in enumerate(itertools.pairwise(tokens)):
        model.model.embed_tokens.weight[token, step] = model.lm_head.weight[following, step] = 1
    model.to(torch.float32).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    with serving(folder, tmp_path_factory.mktemp("store")) as client, api_of(client) as api:
        yield api, folder


def called(message):
    return [
        {"name": call.function.name, "arguments": json.loads(call.function.arguments)} for call in message.tool_calls
    ]


def test_calls_are_parsed_whole_and_streamed_and_no_chunk_splits_a_character(scripted):
    api, model = scripted
    (whole,) = api.chat.completions.create(model=model, **REQUEST).choices
    with api.chat.completions.stream(model=model, **REQUEST) as stream:
        pieces = [event.delta for event in stream if event.type == "content.delta" and event.delta]
        (streamed,) = stream.get_final_completion().choices
    assert pieces == ["🚢"]
    for choice in (whole, streamed):
        assert (choice.message.content, choice.finish_reason) == ("🚢", "tool_calls")
        assert called(choice.message) == [*map(json.loads, CALLS)]
        assert len({call.id for call in choice.message.tool_calls}) == 2


def test_the_request_can_ask_for_one_call_or_none(scripted):
    api, model = scripted
    (one,) = api.chat.completions.create(model=model, parallel_tool_calls=False, **REQUEST).choices
    assert (called(one.message), one.finish_reason) == ([json.loads(CALLS[0])], "tool_calls")
    (none,) = api.chat.completions.create(model=model, tool_choice="none", **REQUEST).choices
    assert (none.message.tool_calls, none.finish_reason) == (None, "stop")


def test_tools_past_calls_and_results_go_through_the_template(scripted):
    api, model = scripted
    call = {"id": "1", "type": "function", "function": {"name": "tide", "arguments": '{"port":"Oban"}'}}
    result = {"role": "tool", "tool_call_id": "1", "content": "High at six."}
    messages = [*REQUEST["messages"], {"role": "assistant", "content": None, "tool_calls": [call]}, result]
    usage = api.chat.completions.create(model=model, **REQUEST | {"messages": messages}).usage
    messages[1] = {"role": "assistant", "content": "", "tool_calls": [{"function": json.loads(CALLS[0])}]}
    expected = transformers.AutoTokenizer.from_pretrained(model).apply_chat_template(messages, tools=TOOLS)
    assert usage.prompt_tokens == len(expected["input_ids"])


@pytest.mark.parametrize(
    ("text", "spoken", "arguments"),
    [
        (f"Let me see.\n<tool_call>\n{CALLS[1]}\n</tool_call>\n", "Let me see.", ["{}"]),
        ('<tool_call>{"name": "f", "arguments": {"a": "</tool_call>"}}</tool_call>', "", ['{"a": "</tool_call>"}']),
        (f"<tool_call>{CALLS[1]}", "", ["{}"]),
        (f"<tool_call>{{bad}}</tool_call><tool_call>{CALLS[1]}</tool_call>", "<tool_call>{bad}</tool_call>", ["{}"]),
        ('<tool_call>{"name": "f", "arguments": null}</tool_call>', "", ["{}"]),
        ('<tool_call>{"name": "f", "arguments": [1]}</tool_call>', None, []),
        ('<tool_call>{"name": "f", "parameters": {"a": 1}}</tool_call>', "", ['{"a": 1}']),
        ('<tool_call>{"name": "f", "input": {"a": 1}}</tool_call>', None, []),
        ("<tool_call>{broken</tool_call> so ", None, []),
        ('<tool_call>{"name": 5}</tool_call>', None, []),
        ("<tool_call>[1]</tool_call>", None, []),
        ("a < b <tool \n", None, []),
    ],
)
@given(data=st.data())
def test_parsing_does_not_depend_on_where_the_tokens_end(text, spoken, arguments, data):
    edges = [0, *sorted(data.draw(st.lists(st.integers(0, len(text))))), len(text)]
    parser = CallParser()
    steps = [*(parser.add(text[a:b]) for a, b in itertools.pairwise(edges)), parser.add("", final=True)]
    assert "".join(said for said, _ in steps) == (text if spoken is None else spoken)
    assert [call.arguments for _, calls in steps for call in calls] == arguments
