"""Anthropic's Messages API, through its own client."""

import re

import anthropic
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent

from tests.support.clerk import THINKING, save_clerk
from tests.support.rig import DOCUMENTS
from tests.support.servers import by_id, chat, serving, store

PARAMETERS = {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]}
SEARCH = {"name": "search", "description": "Finds.", "input_schema": PARAMETERS, "strict": True}
FORMAT = {"format": {"type": "json_schema", "schema": PARAMETERS}}
CACHED = {"cache_control": {"type": "ephemeral"}}
HI = {"model": "clerk", "max_tokens": 200, "messages": [{"role": "user", "content": "Hi"}]}


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    model, arguments = (
        save_clerk(tmp_path_factory.mktemp("clerk")),
        ["--served-model-name", "clerk", "--api-key", "key"],
    )
    with serving(model, tmp_path_factory.mktemp("store"), *arguments, "--no-learn") as client:
        client.headers["x-api-key"] = "key"
        store(client, DOCUMENTS).raise_for_status()
        yield client


@pytest.fixture
def api(client):
    with anthropic.Anthropic(base_url=str(client.base_url), api_key="key") as api:
        yield api


@pytest.mark.parametrize(
    ("options", "kinds", "reason"),
    [
        ({"tools": [SEARCH]}, ["tool_use"], "tool_use"),
        ({"output_config": FORMAT}, ["text"], "end_turn"),
        ({"output_config": FORMAT, "max_tokens": 3}, ["text"], "max_tokens"),
        ({"output_config": FORMAT, "stop_sequences": ["zzz", "ery"]}, ["text"], "stop_sequence"),
        ({"output_config": FORMAT, "thinking": {"type": "adaptive"}}, ["thinking", "text"], "end_turn"),
    ],
)
def test_a_stream_has_anthropics_events_and_builds_the_whole_message(api, options, kinds, reason):
    request = HI | {"extra_body": {"temperature": 0} | (THINKING if "thinking" in options else {})} | options
    whole = api.messages.create(**request)
    Message.model_validate(whole.to_dict())
    assert ([block.type for block in whole.content], whole.stop_reason) == (kinds, reason)
    assert whole.stop_sequence == ("ery" if reason == "stop_sequence" else None)

    events = list(api.messages.create(**request, stream=True))
    for event in events:
        pydantic.TypeAdapter(RawMessageStreamEvent).validate_python(event.to_dict())
    order = [event.type for event in events if event.type != "content_block_delta"]
    blocks = ["content_block_start", "content_block_stop"] * len(kinds)
    assert order == ["message_start", *blocks, "message_delta", "message_stop"]
    first, last = events[0].message.usage, events[-2].usage
    assert (first.input_tokens, first.cache_read_input_tokens) == (1, last.cache_read_input_tokens)

    with api.messages.stream(**request) as stream:
        built = stream.get_final_message()
    for ours, theirs in zip(built.content, whole.content, strict=True):
        assert all(getattr(ours, name, None) == getattr(theirs, name, None) for name in ("text", "thinking", "input"))
    assert (built.stop_reason, built.usage.output_tokens) == (reason, whole.usage.output_tokens)


def test_blocks_give_the_prompt_that_chat_messages_would(api, client):
    text, call = DOCUMENTS[2].text, {"type": "tool_use", "id": "a", "name": "search", "input": {"query": "boats"}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "text", "text": text}], **CACHED}
    memo = {"type": "document", "title": "Memo", "source": {"type": "text", "media_type": "text/plain", "data": "No."}}
    request = {
        "model": "clerk",
        "system": [{"type": "text", "text": "One."}, {"type": "text", "text": "Two.", **CACHED}],
        "tools": [SEARCH | CACHED],
        "messages": [
            {"role": "user", "content": "Hi"},
            {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm.", "signature": "s"}, call]},
            {"role": "user", "content": [result, memo]},
            {"role": "user", "content": "So?"},
        ],
    }
    messages = [
        {"role": "system", "content": "One.\n\nTwo."},
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "tool_calls": [{"function": {"name": "search", "arguments": '{"query": "boats"}'}}]},
        {"role": "tool", "content": text},
        {"role": "user", "content": "Memo\nNo.\n\nSo?"},
    ]
    function = {"name": "search", "description": "Finds.", "parameters": PARAMETERS, "strict": True}
    options = {"tools": [{"type": "function", "function": function}], "reasoning_effort": "none"}
    tokens = chat(client, messages=messages, blend={"mode": "full"}, **options).json()["usage"]["prompt_tokens"]
    answer = api.messages.create(**request, **CACHED, max_tokens=1)
    assert (answer.usage.input_tokens, answer.usage.cache_read_input_tokens) == (1, tokens - 1)
    assert api.messages.count_tokens(**request).input_tokens == tokens
    assert answer.blend["warnings"] == []


def test_it_takes_documents_and_retrieve_and_continues_an_answer(api):
    extra = {"documents": by_id(DOCUMENTS[:1]), "retrieve": {"top_k": 1, "query": "ferry"}, "blend": {"mode": "blend"}}
    answer = api.messages.create(**HI, extra_body=extra)
    assert (len(answer.sources), len(answer.blend["segments"]), answer.blend["mode"]) == (1, 2, "blend")
    begun = [*HI["messages"], {"role": "assistant", "content": "A"}]
    counts = [api.messages.count_tokens(model="clerk", messages=one).input_tokens for one in (HI["messages"], begun)]
    assert counts[1] == counts[0] - 2 + 1  # without the empty thinking block, and with no end


IMAGE = {"type": "image", "source": {"type": "url", "url": "x"}}
PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "JVBERg=="}}


def after_a_search(*blocks):
    call = {"type": "tool_use", "id": "a", "name": "search", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": list(blocks)}
    return [*HI["messages"], {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]


def count(api, messages=HI["messages"], **options):
    return api.messages.count_tokens(model="clerk", messages=messages, **options).input_tokens


def test_a_billing_line_is_left_out_so_that_a_new_conversation_reuses_the_system_prompt(api):
    rules, line = "Log each change. " * 40, "x-anthropic-billing-header: cc_version=3.0.1; cch={};"
    for number in range(2):
        system = [{"type": "text", "text": text} for text in (line.format(number), rules)]
        usage = api.messages.create(**HI | {"max_tokens": 1}, system=system).usage
    assert (usage.input_tokens, usage.cache_read_input_tokens) == (1, count(api, system=rules) - 1)
    assert count(api, system=f"{line}\n{rules}") == count(api, system=rules)
    assert count(api, system=line) == count(api)
    assert count(api, system=f"{rules}\n{line}") > count(api, system=rules) + 10


@pytest.mark.parametrize(("block", "kind"), [(IMAGE, "image"), (PDF, "file")])
def test_a_note_stands_for_what_is_not_text_in_a_tools_result(api, block, kind):
    texts = ("Loaded.", f"[The tool's {kind} was left out: you can read only text.]")
    loaded, note = ({"type": "text", "text": text} for text in texts)
    answer = api.messages.create(model="clerk", max_tokens=1, messages=after_a_search(loaded, block))
    assert answer.usage.input_tokens + answer.usage.cache_read_input_tokens == count(api, after_a_search(loaded, note))
    assert [f"{kind} was left out" in warning for warning in answer.blend["warnings"]] == [True]


def test_a_deferred_tool_is_offered_once_it_is_referred_to_called_or_chosen(api):
    book, cancel = (SEARCH | {"name": name} for name in ("book", "cancel_a_booking"))
    deferred = [tool | {"defer_loading": True} for tool in (book, cancel)]
    tools = [*deferred, SEARCH]
    assert count(api, tools=tools) == count(api, tools=[SEARCH])
    assert count(api, tools=deferred) == count(api, tools=[book, cancel])

    referred = after_a_search({"type": "tool_reference", "tool_name": "book"})
    spelled = after_a_search({"type": "text", "text": "Found the tool book."})
    assert count(api, referred, tools=tools) == count(api, spelled, tools=[SEARCH, book])
    assert count(api, spelled, tools=[SEARCH | {"defer_loading": True}, book]) == count(
        api, spelled, tools=[book, SEARCH]
    )
    (call,) = api.messages.create(**HI, tools=tools, tool_choice={"type": "tool", "name": "book"}).content
    assert call.name == "book"


def test_the_last_of_over_128_tools_can_be_called(api):
    tools = [{"name": f"t{number}", "input_schema": {}} for number in range(130)]
    (call,) = api.messages.create(**HI, tools=tools, tool_choice={"type": "tool", "name": "t129"}).content
    assert call.name == "t129"


@pytest.mark.parametrize("stream", [False, True])
def test_an_overflow_has_the_words_by_which_clients_know_to_compact(api, stream):
    long, huge = ([{"role": "user", "content": "~ " * words}] for words in (8200, 200_000))
    for messages, tokens in ((long, count(api, long)), (huge, "over 8192")):
        with pytest.raises(anthropic.BadRequestError) as raised:
            api.messages.create(**HI | {"messages": messages}, stream=stream)
        assert raised.value.body["error"]["message"].startswith(f"prompt is too long: {tokens} tokens > 8191 maximum")


@pytest.mark.parametrize(
    ("options", "error", "kind", "said"),
    [
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, 400, "invalid_request_error", r"content\[0\].*'image'"),
        ({"messages": [{"role": "user", "content": [{"type": "text"}]}]}, 400, "invalid_request_error", "'text'"),
        ({"messages": [{"role": "tool", "content": "Hi"}]}, 400, "invalid_request_error", "role"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, 400, "invalid_request_error", "hosted"),
        ({"tools": [SEARCH], "tool_choice": {"type": "tool", "name": "x"}}, 400, "invalid_request_error", "not among"),
        ({"model": "other"}, 404, "not_found_error", "not served"),
        ({"api_key": "wrong"}, 401, "authentication_error", "x-api-key"),
    ],
)
def test_errors_have_anthropics_shape(api, options, error, kind, said):
    with pytest.raises(anthropic.APIStatusError) as raised:
        api.with_options(api_key=options.pop("api_key", "key")).messages.create(**HI | options)
    body = raised.value.body
    assert (raised.value.status_code, body["type"], body["error"]["type"]) == (error, "error", kind)
    assert re.search(said, body["error"]["message"])
