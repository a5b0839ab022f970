"""The real clients at their defaults, with the recipes in the docs, and the Responses API."""

import gc
import json
import os
import re
import subprocess
from pathlib import Path

import jsonschema
import openai
import pydantic
import pytest
from openai.types.responses import ResponseStreamEvent

from blender.kvcache.turns import Turns
from blender.tokenizer.template_habits import ToolHabits
from service.answers.tool_calls import parser_for
from service.http.queries.tools import offer_of
from service.http.schemas.chat_request import ChatRequest
from service.http.schemas.responses_tools import ClientTool, Toolset
from tests.support.clerk import THINKING, save_clerk
from tests.support.rig import DOCUMENTS
from tests.support.servers import api_of, chat, metric, serving, store, until

MODEL = "HuggingFaceTB/SmolLM3-3B"
PAGE = (Path(__file__).parents[2] / "docs" / "agents.md").read_text()
AI_SDK = Path(__file__).parent / "ai_sdk"
PARAMETERS = {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]}
SEARCH = {"type": "function", "name": "search", "parameters": PARAMETERS, "strict": True}
NOTES = {"type": "namespace", "name": "notes", "description": "Kept by the crew.", "tools": [SEARCH]}
PATCH = {"type": "custom", "name": "patch", "description": "Edits."}
FORMAT = {"format": {"type": "json_schema", "name": "n", "schema": PARAMETERS}}


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    model = save_clerk(tmp_path_factory.mktemp("clerk"))
    with serving(model, tmp_path_factory.mktemp("store"), "--served-model-name", MODEL, "--no-learn") as client:
        store(client, DOCUMENTS)
        yield client


@pytest.fixture(autouse=True)
def _collected():
    """The recipes leave their clients open, and one that is collected in a later test's event loop fails that test."""
    yield
    gc.collect()


@pytest.fixture
def api(client):
    with api_of(client) as api:
        yield api


def recipe(heading, client):
    queries = []

    def search(query: str) -> str:
        """Finds passages."""
        queries.append(query)
        return DOCUMENTS[3].text

    names = {"search": search, "__name__": __name__}
    for own in ("## Recipes", f"### {heading}"):
        code = re.search(rf"{own}\n.*?```python\n(.*?)```", PAGE, re.DOTALL)[1]
        exec(code.replace("http://127.0.0.1:8000", str(client.base_url).rstrip("/")), names)
    return names, queries


@pytest.mark.parametrize(
    "heading", ["openai", "LangChain", "LlamaIndex", "OpenAI Agents SDK", "Pydantic-AI", "anthropic"]
)
def test_each_client_gets_its_type_and_what_it_searched_for_is_a_hit(client, heading):
    before = metric(client, "looked_up_tokens_total") - metric(client, "missed_tokens_total")
    names, queries = recipe(heading, client)
    assert isinstance(names["answer"], names["Capacity"])
    assert len(queries) == 1
    assert metric(client, "looked_up_tokens_total") - metric(client, "missed_tokens_total") > before + 50


@pytest.mark.slow
@pytest.mark.skipif(not (AI_SDK / "node_modules").exists() and not os.environ.get("CI"), reason="It needs `npm ci`.")
def test_the_vercel_ai_sdk_has_a_second_turn(llama, tmp_path):
    code = re.search(r"```js\n(.*?)```", PAGE, re.DOTALL)[1]
    with serving(llama, tmp_path, "--served-model-name", MODEL) as client:
        command = ["node", "--input-type=module", "-e", code.replace("http://127.0.0.1:8000", str(client.base_url))]
        printed = subprocess.run(command, cwd=AI_SDK, stdout=subprocess.PIPE, check=True, timeout=120).stdout
        first, _, tokens = json.loads(printed)
        said = zip(("user", "assistant", "user"), ("When is the first ferry?", first, "And the last?"), strict=True)
        messages = [{"role": role, "content": content} for role, content in said]
        assert tokens == chat(client, messages=messages).json()["usage"]["prompt_tokens"]


def test_references_stand_for_the_items_and_documents_of_a_recent_response(api, client):
    store(client, DOCUMENTS[:1], collection="own")
    place, user = {"collection": "own"}, {"role": "user", "content": "Hi", "documents": [{"id": DOCUMENTS[0].id}]}
    extra, tools = {"documents": user["documents"], **place}, {"tools": [SEARCH], "tool_choice": "required"}
    first = api.responses.create(model=MODEL, input="Hi", instructions="Only once.", **tools, extra_body=extra)
    result = {"type": "function_call_output", "call_id": first.output[0].call_id, "output": "None."}

    def tokens(items, **options):
        return api.responses.create(model=MODEL, input=items, max_output_tokens=1, **options).usage.input_tokens

    assert (
        tokens([user, *first.output, result], extra_body=place)
        == tokens([user, {"type": "item_reference", "id": first.output[0].id}, result], extra_body=place)
        == tokens([user, {"id": first.output[0].id}, result], extra_body=place)
        == tokens([result], previous_response_id=first.id)
    )
    with pytest.raises(openai.BadRequestError, match="the collection 'own'"):
        tokens([result], previous_response_id=first.id, extra_body={"collection": "default"})
    client.delete("/v1/collections/own")
    with pytest.raises(openai.BadRequestError, match="goes with any document"):
        tokens([result], previous_response_id=first.id)
    unkept = api.responses.create(model=MODEL, input="Hi", store=False, **tools)
    for options in ({"previous_response_id": unkept.id, "items": "So?"}, {"items": [{"id": unkept.output[0].id}]}):
        with pytest.raises(openai.BadRequestError, match="Send the earlier items"):
            tokens(**options)


@pytest.fixture
def parents(monkeypatch):
    """The turn that each finished one has continued, or None."""
    found, add = [], Turns.add
    monkeypatch.setattr(Turns, "add", lambda *arguments: found.append(add(*arguments)) or found[-1])
    return found


@pytest.mark.parametrize(
    "named",
    [
        lambda name: {"user": name},
        lambda name: {"safety_identifier": name},
        lambda name: {"metadata": {"user_id": name}},
    ],
    ids=["user", "safety_identifier", "user_id"],
)
def test_a_respelled_call_continues_a_turn_only_with_its_id_and_for_its_user(client, parents, named):
    def turn(messages, user):
        count, tools = len(parents), [{"name": "search", "input_schema": PARAMETERS, "strict": True}]
        body = {"messages": messages, "tools": tools, "max_tokens": 60, "temperature": 0, "cache_salt": str(named(""))}
        answer = client.post("/v1/messages", json=body | named(user)).raise_for_status().json()
        until(lambda: len(parents) > count)
        return answer["content"]

    def continues(identity, user):
        result = {"type": "tool_result", "tool_use_id": identity, "content": "None."}
        past = call | {"id": identity, "input": {"query": "respelled"}}
        turn([question, {"role": "assistant", "content": [past]}, {"role": "user", "content": [result]}], user)
        return parents[-1] is not None

    question = {"role": "user", "content": DOCUMENTS[0].text}
    (call,) = turn([question], "alice")
    assert not continues("call_1", "alice")
    assert not continues(call["id"], "bob")
    assert continues(call["id"], "alice")


def test_langchains_other_methods(client):
    names, _ = recipe("LangChain", client)
    llm, kind = names["llm"], names["Capacity"]
    assert isinstance(llm.with_structured_output(kind, method="function_calling").invoke("Hi"), kind)
    assert isinstance(llm.with_structured_output(method="json_mode").invoke("Hi"), dict)


@pytest.mark.parametrize(
    ("options", "kinds"),
    [
        ({"tools": [SEARCH]}, ["function_call"]),
        ({"tools": [NOTES]}, ["function_call"]),
        ({"tools": [PATCH], "tool_choice": {"type": "custom", "name": "patch"}}, ["custom_tool_call"]),
        ({"text": FORMAT, "include": ["message.output_text.logprobs"]}, ["message"]),
        ({"text": FORMAT, "reasoning": {"effort": "low"}, "extra_body": THINKING}, ["reasoning", "message"]),
        ({"text": FORMAT, "max_output_tokens": 3}, ["message"]),
    ],
)
def test_a_stream_has_openais_events_and_builds_the_whole_response(api, options, kinds):
    request = {"model": MODEL, "input": "Hi", "instructions": "Be brief.", "temperature": 0} | options
    whole = api.responses.create(**request)
    events = list(api.responses.create(**request, stream=True))
    for event in events:
        pydantic.TypeAdapter(ResponseStreamEvent).validate_python(event.to_dict())
    assert [event.sequence_number for event in events] == list(range(len(events)))
    status = "incomplete" if "max_output_tokens" in options else "completed"
    assert (events[0].type, events[-1].type, whole.status) == ("response.created", f"response.{status}", status)
    done = [event.item for event in events if event.type == "response.output_item.done"]
    assert done == events[-1].response.output
    assert [item.type for item in done] == [item.type for item in whole.output] == kinds
    assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == whole.output_text
    if "include" in options:
        assert "".join(one.token for one in whole.output[0].content[0].logprobs) == whole.output_text


def test_reasoning_is_an_item_of_its_own_and_items_come_back_as_chat_messages_would(api, client):
    thinking = {"reasoning": {"effort": "low"}, "extra_body": THINKING}
    first = api.responses.create(model=MODEL, input="Hi", tools=[SEARCH], tool_choice="required", **thinking)
    assert [item.type for item in first.output] == ["reasoning", "function_call"]
    assert 0 < first.usage.output_tokens_details.reasoning_tokens < first.usage.output_tokens

    call, text = first.output[1], DOCUMENTS[2].text
    result = {"type": "function_call_output", "call_id": call.call_id, "output": text}
    second = api.responses.create(
        model=MODEL, input=[{"role": "user", "content": "Hi"}, *first.output, result], max_output_tokens=1
    )
    past = {"id": call.call_id, "function": {"name": call.name, "arguments": call.arguments}}
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "tool_calls": [past]}]
    messages.append({"role": "tool", "content": text})
    assert second.usage.input_tokens == chat(client, messages=messages).json()["usage"]["prompt_tokens"]
    assert [segment["tokens"] > 50 for segment in second.blend["segments"]] == [True]


def test_a_call_in_a_namespace_names_it_and_comes_back_under_the_name_that_the_model_knows(api, client):
    tools, choice = [SEARCH | {"name": "other"}, NOTES], {"type": "function", "name": "search"}
    first = api.responses.create(model=MODEL, input="Hi", tools=tools, tool_choice=choice)
    (call,) = first.output
    assert (call.type, call.namespace, call.name) == ("function_call", "notes", "search")

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "None."}
    second = api.responses.create(
        model=MODEL, input=[result], previous_response_id=first.id, tools=tools, max_output_tokens=1
    )
    about = "About all tools named notes__*: Kept by the crew."
    functions = [{"name": "other"}, {"name": "notes__search", "description": about}]
    offered = [{"type": "function", "function": one | {"parameters": PARAMETERS, "strict": True}} for one in functions]
    past = {"function": {"name": "notes__search", "arguments": call.arguments}}
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "tool_calls": [past]}]
    messages.append({"role": "tool", "content": "None."})
    assert second.usage.input_tokens == chat(client, messages=messages, tools=offered).json()["usage"]["prompt_tokens"]


def test_tools_that_an_item_adds_are_offered_once_like_the_others(api):
    user, added = {"role": "user", "content": "Hi"}, {"type": "additional_tools", "role": "developer", "tools": [NOTES]}
    listed = api.responses.create(model=MODEL, input=[user], tools=[NOTES])
    answer = api.responses.create(model=MODEL, input=[added, added, user])
    assert (answer.output[0].namespace, answer.usage.input_tokens) == ("notes", listed.usage.input_tokens)


def test_a_name_without_its_namespace_means_a_tool_only_if_no_other_has_it():
    logs = NOTES | {"name": "logs"}
    assert Toolset([NOTES]).called("search") == ClientTool("search", "notes")
    assert Toolset([NOTES, logs]).called("logs__search") == ClientTool("search", "logs")
    assert Toolset([NOTES, logs]).called("search") == ClientTool("search")
    assert Toolset([NOTES, SEARCH]).called("search") == ClientTool("search")


@pytest.mark.parametrize(
    ("form", "answer"),
    [
        ("qwen-xml", "<tool_call><function=search><parameter=query>7</parameter></function></tool_call>"),
        ("granite", '[{"name": "search", "arguments": {"query": "7"}}]'),
        ("llama", '{"name": "search", "parameters": {"query": "7"}}'),
    ],
)
def test_a_call_without_its_namespace_is_read_by_its_tools_schema(form, answer):
    toolset = Toolset([NOTES | {"tools": [SEARCH | {"strict": False}]}])
    body = ChatRequest(messages=[{"role": "user", "content": "Hi"}], tools=toolset.functions)
    offer = offer_of(body, ToolHabits("tools", form), toolset.aliases)
    text, calls = parser_for(offer.calling).add(answer, final=True)
    assert (text, [(call.name, call.arguments) for call in calls]) == ("", [("search", '{"query": "7"}')])


@pytest.mark.parametrize(
    ("arguments", "text"),
    [('{"input": "a\\n\\"b\\""}', 'a\n"b"'), ('{"input": 3}', None), ('{"input": "a", "path": "b"}', None)],
)
def test_a_custom_tool_gets_its_text_or_else_all_that_the_model_wrote(arguments, text):
    assert ClientTool("patch", is_custom=True).input_of(arguments) == (text or arguments)


def test_a_custom_tools_grammar_is_shown_and_its_call_comes_back_as_a_functions_would(api):
    def respond(items, tools=()):
        return api.responses.create(model=MODEL, input=items, tools=list(tools), max_output_tokens=1)

    grammar = {"type": "grammar", "syntax": "regex", "definition": "a+b" * 50}
    plain, bound = respond("Hi", [PATCH]), respond("Hi", [PATCH | {"format": grammar}])
    assert bound.usage.input_tokens > plain.usage.input_tokens + 50
    assert (plain.blend["warnings"], "not enforced" in bound.blend["warnings"][0]) == ([], True)

    user, call = {"role": "user", "content": "Hi"}, {"call_id": "a", "name": "patch"}
    result = {"call_id": "a", "output": "Done."}
    custom = [call | {"type": "custom_tool_call", "input": "x\ny"}, result | {"type": "custom_tool_call_output"}]
    function = [call | {"type": "function_call", "arguments": '{"input": "x\\ny"}'}]
    function.append(result | {"type": "function_call_output"})
    assert respond([user, *custom]).usage.input_tokens == respond([user, *function]).usage.input_tokens


def test_hosted_tools_and_a_tools_image_are_left_out_with_a_warning(api):
    def respond(part, tools):
        call = {"type": "function_call", "call_id": "a", "name": "search", "arguments": "{}"}
        result = {"type": "function_call_output", "call_id": "a", "output": [part]}
        items = [{"role": "user", "content": "Hi"}, call, result]
        return api.responses.create(model=MODEL, input=items, tools=tools, max_output_tokens=1)

    given = respond({"type": "input_image", "image_url": "data:,"}, [{"type": "web_search"}, SEARCH])
    note = {"type": "input_text", "text": "[The tool's image was left out: you can read only text.]"}
    assert given.usage.input_tokens == respond(note, [SEARCH]).usage.input_tokens
    hosted, image = given.blend["warnings"]
    assert "no hosted tools: web_search" in hosted
    assert "image was left out" in image


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"previous_response_id": "resp_1"}, "Send the earlier items"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "a function or a custom tool"),
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "not among the tools"),
        ({"tools": [{"name": "search"}]}, "needs a type"),
        ({"input": [{"type": "additional_tools", "tools": ["search"]}]}, r"input\[0\].tools\[0\]"),
        ({"tools": [NOTES | {"tools": None}]}, "needs a list of tools"),
        ({"tools": [NOTES | {"tools": [NOTES]}]}, r"tools\[0\].tools\[0\]"),
        ({"tools": [NOTES | {"tools": [PATCH | {"name": str(n)} for n in range(4097)]}]}, "4,096 tools at most"),
        ({"tools": [NOTES, SEARCH | {"name": "notes__search"}]}, "Two tools"),
        ({"tools": [PATCH | {"name": ""}]}, "needs a name"),
        ({"tools": [PATCH | {"format": {"type": "grammar"}}]}, "a syntax and a definition"),
        ({"input": [{"type": "item_reference", "id": "x"}]}, "Send the earlier items"),
        ({"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "x"}]}]}, "only parts with text"),
        ({"input": [{"role": "bystander", "content": "Hi"}]}, r"input \(role\)"),
        ({"text": {"format": {"type": "yaml"}}}, "text.format"),
    ],
)
def test_what_needs_state_or_a_host_is_refused_with_what_to_send(api, options, said):
    with pytest.raises(openai.BadRequestError, match=said):
        api.responses.create(**{"model": MODEL, "input": "Hi"} | options)


def test_answers_are_as_the_openapi_description_has_them(client):
    spec, ids = client.get("/openapi.json").json(), [{"id": DOCUMENTS[0].id}]
    common = {"documents": ids, "blend": {"mode": "blend", "explain": True}, "max_tokens": 40}
    calling = {"tools": [{"type": "function", "function": SEARCH}], "logprobs": True}
    for path, body in (
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}], **calling}),
        ("/v1/completions", {"prompt": "Hi", "logprobs": 1}),
        ("/v1/responses", {"input": "Hi", "tools": [SEARCH]}),
        ("/v1/responses", {"input": "Hi", "tools": [NOTES]}),
        ("/v1/responses", {"input": "Hi", "tools": [PATCH], "tool_choice": "required"}),
        ("/v1/responses", {"input": "Hi", "text": FORMAT}),
        ("/v1/messages", {"messages": [{"role": "user", "content": "Hi"}]}),
    ):
        schema = spec["paths"][path]["post"]["responses"]["200"]["content"]["application/json"]["schema"]
        jsonschema.validate(client.post(path, json=common | body).json(), schema | {"components": spec["components"]})
    assert "warnings" in json.dumps(spec["components"]["schemas"]["Blend"])


def test_the_docs_page_needs_no_other_host_and_an_unknown_route_is_named(client):
    links = re.findall(r'(?:src|href)="([^"]+)"', client.get("/docs").text)
    assert len(links) >= 2
    assert all(link.startswith("/") and client.get(link).is_success for link in links)
    assert "POST /v1/nothing" in client.post("/v1/nothing", json={}).json()["error"]["message"]


def test_a_thinking_block_stays_in_the_text_unless_the_server_parses_it(client, tmp_path):
    request = {"reasoning_effort": "high", "max_tokens": 30, **THINKING}
    request["logit_bias"] = THINKING["logit_bias"] | {"1": -100}
    model = client.get("/v1/models").json()["data"][0]["id"]
    with serving(model, tmp_path, "--reasoning-parser", "auto") as parsing, api_of(parsing) as api:
        kept = chat(client, **request).json()["choices"][0]["message"]
        asked = {"model": model, "messages": [{"role": "user", "content": "How many cars fit?"}], "temperature": 0}
        whole = api.chat.completions.create(**asked, **request).choices[0].message
        deltas = [chunk.choices[0].delta for chunk in api.chat.completions.create(**asked, **request, stream=True)]
    reasoning, _, content = kept["content"].partition("</think>")
    assert "reasoning_content" not in kept
    assert (whole.reasoning, whole.reasoning_content, whole.content) == (reasoning, reasoning, content)
    assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == reasoning != ""
