"""The real `openai` client against a real server, with stock transformers as the truth."""

from collections import Counter

import openai
import pytest
import torch
import transformers

from tests.support import tiny
from tests.support.rig import DOCUMENTS
from tests.support.servers import api_of, by_id, serving, store

HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def api(llama, tmp_path_factory):
    arguments = ["--dtype", "float32", "--served-model-name", "tiny"]
    with serving(llama, tmp_path_factory.mktemp("store"), *arguments) as client, api_of(client) as api:
        store(client, DOCUMENTS).raise_for_status()
        yield api


@pytest.fixture(scope="module")
def stock(llama):
    return tiny.load_stock(llama)


@pytest.fixture(scope="module")
def tokenizer(llama):
    return transformers.AutoTokenizer.from_pretrained(llama)


def text_of(choice):
    return choice.text if hasattr(choice, "text") else (getattr(choice, "delta", None) or choice.message).content or ""


@pytest.mark.parametrize("include_usage", [False, True])
@pytest.mark.parametrize("route", ["chat", "completions"])
def test_a_stream_has_what_the_whole_answer_has(api, route, include_usage):
    create, asked = (api.chat.completions.create, {"messages": HI, "tools": []})
    if route == "completions":
        create, asked = api.completions.create, {"prompt": "Hi"}
    extra = {"documents": by_id(DOCUMENTS), "blend": {"mode": "blend", "ratio": 0.25}, "unknown": 1}
    request = {"model": "tiny", "max_tokens": 30, "seed": 4, "n": 3, "extra_body": extra, **asked}
    whole = create(**request)
    chunks = list(create(**request, stream=True, stream_options={"include_usage": include_usage}))
    for choice in whole.choices:
        own = [found for chunk in chunks for found in chunk.choices if found.index == choice.index]
        assert "".join(map(text_of, own)) == text_of(choice)
        assert [found.finish_reason for found in own] == [None] * (len(own) - 1) + [choice.finish_reason]
        assert route == "completions" or own[0].delta.role == "assistant"
    assert [choice.index for choice in whole.choices] == [0, 1, 2]
    assert len({text_of(choice) for choice in whole.choices}) == 3
    assert chunks[-1].usage.completion_tokens == whole.usage.completion_tokens > 30
    assert chunks[-1].blend["reused_tokens"] == whole.blend["reused_tokens"] > 0
    assert (not chunks[-1].choices) == include_usage


def test_turns_and_content_parts_go_through_the_chat_template(api, stock, tokenizer):
    turns = [("system", "Be brief."), ("user", "One\nTwo"), ("assistant", "Yes."), ("user", "And?")]
    plain = [{"role": role, "content": content} for role, content in turns]
    tokens = tokenizer.apply_chat_template(plain, add_generation_prompt=True)["input_ids"]
    parts = {"role": "user", "content": [{"type": "text", "text": "One"}, {"type": "text", "text": "Two"}]}
    messages = [plain[0] | {"role": "developer"}, parts, *plain[2:]]
    answer = api.chat.completions.create(model="tiny", messages=messages, temperature=0, max_completion_tokens=9, n=2)
    expected = tokenizer.decode(tiny.stock_greedy(stock, tokens, 9), True)
    assert [(text_of(choice), choice.finish_reason) for choice in answer.choices] == [(expected, "length")] * 2
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (len(tokens), 18)


def test_a_batch_of_texts_or_of_token_ids_is_answered_in_order(api, stock, tokenizer):
    texts = ["The ferry", "<|im_start|>user\nHi"]
    ids = [tokenizer.encode(text) for text in texts]
    expected = [tokenizer.decode(tiny.stock_greedy(stock, tokens, 16), True) for tokens in ids]
    for prompt in (texts, ids):
        answer = api.completions.create(model="tiny", prompt=prompt, temperature=0, n=2)
        assert [choice.text for choice in answer.choices] == [text for text in expected for _ in range(2)]
        assert answer.usage.prompt_tokens == sum(map(len, ids))


def test_log_probabilities_are_stock_transformers(api, stock, tokenizer):
    tokens = tokenizer.apply_chat_template(HI, add_generation_prompt=True)["input_ids"]
    answer = tiny.stock_greedy(stock, tokens, 40)
    expected = stock(torch.tensor([tokens + answer[:-1]])).logits[0, -40:].log_softmax(-1).topk(3).values
    common = {"model": "tiny", "temperature": 0, "max_tokens": 40}
    request = {"messages": HI, "logprobs": True, "top_logprobs": 3, **common}
    (choice,) = api.chat.completions.create(**request).choices
    streamed = [e for c in api.chat.completions.create(**request, stream=True) for e in c.choices[0].logprobs.content]
    for entries in (choice.logprobs.content, streamed):
        found = torch.tensor([[top.logprob for top in entry.top_logprobs] for entry in entries])
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
        assert [entry.logprob for entry in entries] == found[:, 0].tolist()
        assert bytes(byte for entry in entries for byte in entry.bytes).decode(errors="replace") == text_of(choice)
    legacy = api.completions.create(prompt=tokens, logprobs=3, **common).choices[0].logprobs
    assert legacy.token_logprobs == pytest.approx(expected[:, 0].tolist(), abs=1e-4)
    assert [max(top, key=top.get) for top in legacy.top_logprobs] == legacy.tokens


@pytest.mark.parametrize(("frequency", "presence"), [(-0.4, 0), (0, -1), (2, 2)])
def test_penalties_follow_openais_formula(api, stock, tokenizer, frequency, presence):
    tokens, answer = tokenizer.encode("The ferry"), []
    for _ in range(60):
        logits = stock(torch.tensor([tokens + answer])).logits[0, -1]
        for token, count in Counter(answer).items():
            logits[token] -= count * frequency + presence
        answer.append(int(logits.argmax()))
    penalties = {"frequency_penalty": frequency, "presence_penalty": presence}
    found = api.completions.create(model="tiny", prompt=tokens, temperature=0, max_tokens=60, **penalties)
    assert found.choices[0].text == tokenizer.decode(answer, True)
    assert answer != tiny.stock_greedy(stock, tokens, 60)


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_across_tokens_ends_the_answer_before_it(api, stream):
    request = {"model": "tiny", "messages": HI, "temperature": 0, "max_tokens": 20}
    pieces = [text_of(chunk.choices[0]) for chunk in api.chat.completions.create(**request, stream=True)]
    whole, stop = "".join(pieces), pieces[5][-1:] + pieces[6] + pieces[7][:1]
    found = api.chat.completions.create(**request, stop=["never said", stop], stream=stream)
    choices = [chunk.choices[0] for chunk in found] if stream else found.choices
    assert ("".join(map(text_of, choices)), choices[-1].finish_reason) == (whole[: whole.index(stop)], "stop")


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"echo": True}, "echo"),
        ({"suffix": "x"}, "suffix"),
        ({"best_of": 2}, "best_of"),
        ({"prompt": ""}, "prompt"),
        ({"prompt": []}, "prompt"),
        ({"prompt": [5, 9999]}, "prompt"),
        ({"prompt": [-1]}, "prompt"),
        ({"prompt": [5] * 2048}, "prompt"),
        ({"prompt": ["a", "b"], "n": 100}, "n"),
        ({"prompt": [5], "extra_body": {"documents": ["x"]}}, "prompt"),
    ],
)
def test_what_cannot_be_honoured_is_named(api, fields, param):
    with pytest.raises(openai.BadRequestError) as caught:
        api.completions.create(**{"model": "tiny", "prompt": "Hi"} | fields)
    assert caught.value.param == param
