"""Citations and required sources on a server, through the real clients. A grammar dictates the answers."""

import json

import anthropic
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from openai.types.responses import Response, ResponseStreamEvent

from blender.settings import DEFAULT_RECORD_MODEL
from service.cli.ask import ask
from service.client import Client
from service.http.schemas.shapes import AnthropicMessage, ChatCompletion, Completion, ModelResponse
from storage.document import Document
from tests.support import tiny
from tests.support.commands import command, command_json
from tests.support.pdfs import at, save_pdf
from tests.support.servers import api_of, chat, metric, serving, store

FORM = "The {} pump is made for farms. It weighs {} kilograms, and is shipped on one pallet. The warranty is {} months."
PUMPS = {
    "penrith": FORM.format("Penrith", 316, 44),
    "farrow": FORM.format("Farrow", 143, 27),
    "whitby": FORM.format("Whitby", 135, 27),
}
QUESTION = "How heavy is the Whitby pump, and how long is its warranty?"
SAID = ["Whitby weighs 135 kilograms.", "It has a warranty of 27 months.", "It costs 900 euros."]
ANSWER = {"structured_outputs": {"choice": [" ".join(SAID)]}, "temperature": 0}
QUOTED = ["It weighs 135 kilograms, and is shipped on one pallet.", "The warranty is 27 months.", None]
ASKED = {"model": "tiny", "messages": [{"role": "user", "content": QUESTION}], "max_tokens": 200}
RETRIEVED = {"collection": "pumps", "retrieve": {"required": True}, "citations": True}
NOTHING = {"collection": "pumps", "retrieve": {"required": True, "query": "parental leave"}, "citations": True}
ENABLED = {"citations": {"enabled": True}}


def fill(client):
    documents = [Document(text, name, f"Sheet {name}") for name, text in PUMPS.items()]
    store(client, documents, collection="pumps").raise_for_status()


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    model = tiny.save_model(tmp_path_factory.mktemp("model"), max_position_embeddings=4096)
    with serving(model, tmp_path_factory.mktemp("store"), "--served-model-name", "tiny", "--no-learn") as client:
        fill(client)
        yield client


@pytest.fixture
def claude(client):
    with anthropic.Anthropic(base_url=str(client.base_url), api_key="unused") as api:
        yield api


def check(answer, citations, collection="pumps", title="Sheet whitby"):
    assert [answer[one["answer_start"] : one["answer_end"]] for one in citations] == SAID
    assert [one["text"] for one in citations] == QUOTED
    for one in citations[:2]:
        assert (one["collection"], one["document_id"], one["title"], one["page"]) == (collection, "whitby", title, None)
        assert PUMPS["whitby"][one["start"] : one["end"]] == one["text"]
    assert {name for name, value in citations[2].items() if value is not None} == {"answer_start", "answer_end"}
    assert citations[2].keys() == citations[0].keys()


@pytest.mark.parametrize(
    ("context", "names"),
    [
        (RETRIEVED, ()),
        ({"collection": "pumps", "documents": [{"id": name} for name in PUMPS]}, ()),
        ({"documents": [{"id": name, "text": text} for name, text in PUMPS.items()]}, (None, None)),
    ],
)
def test_a_chat_answer_cites_each_sentence_whole_and_streamed(client, context, names):
    create, extra = api_of(client).chat.completions.create, ANSWER | context | {"citations": True}
    whole = create(**ASKED, extra_body=extra)
    ChatCompletion.model_validate(whole.to_dict())
    check(whole.choices[0].message.content, whole.citations, *names)
    *earlier, last = create(**ASKED, extra_body=extra, stream=True)
    assert (last.citations, last.blend["warnings"]) == (whole.citations, [])
    assert not any(hasattr(chunk, "citations") for chunk in earlier)


def test_a_pasted_document_is_named_only_if_its_collection_is(client):
    pasted = "\n\n".join(["Use these.", *(f"Sheet {name}\n{text}" for name, text in PUMPS.items()), QUESTION])
    named = chat(client, pasted, **ANSWER, max_tokens=200, citations=True, collection="pumps").json()
    check(named["choices"][0]["message"]["content"], named["citations"])
    unnamed = chat(client, pasted, **ANSWER, max_tokens=200, citations=True).json()["citations"]
    assert [pasted[one["start"] : one["end"]] for one in unnamed[:2]] == QUOTED[:2]
    assert {one["document_id"] for one in unnamed} == {None}


def test_a_question_is_not_its_answers_source(client):
    echo = {"structured_outputs": {"choice": ["The Whitby pump is heavy."]}, "max_tokens": 99}
    assert [one["text"] for one in chat(client, QUESTION, **echo, citations=True).json()["citations"]] == [None]


def test_citations_are_given_only_on_request_and_for_one_choice(client):
    assert "citations" not in chat(client, documents=list(PUMPS.values())).json()
    assert chat(client, citations=True, n=2).json()["error"]["param"] == "citations"
    assert chat(client, citations="yes").status_code == 400


def test_a_response_has_citations_when_whole_streamed_and_recalled(client):
    api, asked = api_of(client), {"model": "tiny", "input": QUESTION, "extra_body": ANSWER | RETRIEVED}
    whole = api.responses.create(**asked)
    ModelResponse.model_validate(whole.to_dict())
    check(whole.output_text, whole.citations)
    assert list(api.responses.create(**asked, stream=True))[-1].response.citations == whole.citations
    assert api.responses.retrieve(whole.id).citations == whole.citations


def blocks_of(text):
    return [{"type": "text", "text": f"{sentence.rstrip('.')}."} for sentence in text.split(". ")]


def plain(name, text):
    return {"type": "document", "title": name, "source": {"type": "text", "media_type": "text/plain", "data": text}}


def custom(name, text):
    return {"type": "document", "title": name, "source": {"type": "content", "content": blocks_of(text)}}


def result(name, text):
    return {"type": "search_result", "title": name, "source": f"kb/{name}", "content": blocks_of(text)}


def in_tool_result(blocks):
    return [
        {"role": "user", "content": QUESTION},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "t", "name": "search", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "t", "content": blocks}]},
    ]


def in_message(blocks):
    return [{"role": "user", "content": [*blocks, {"type": "text", "text": QUESTION}]}]


IN_DOCUMENT = {"document_index": 2, "document_title": "whitby"}
IN_RESULT = {"type": "search_result_location", "search_result_index": 2, "source": "kb/whitby", "title": "whitby"}
SECOND_BLOCK = {"start_block_index": 1, "end_block_index": 2}


@pytest.mark.parametrize(
    ("block", "place", "expected"),
    [
        (plain, in_message, {"type": "char_location", **IN_DOCUMENT, "start_char_index": 35, "end_char_index": 89}),
        (custom, in_message, {"type": "content_block_location", **IN_DOCUMENT, **SECOND_BLOCK}),
        (result, in_message, IN_RESULT | SECOND_BLOCK),
        (result, in_tool_result, IN_RESULT | SECOND_BLOCK),
    ],
)
def test_anthropics_blocks_are_cited_in_its_own_form(claude, block, place, expected):
    asked = ASKED | {"messages": place([block(*pump) | ENABLED for pump in PUMPS.items()]), "extra_body": ANSWER}
    whole = claude.messages.create(**asked)
    Message.model_validate(whole.to_dict())
    AnthropicMessage.model_validate(whole.to_dict())
    assert "".join(one.text for one in whole.content) == " ".join(SAID)
    assert [one.text.strip() for one in whole.content] == SAID
    assert [one.citations and one.citations[0].cited_text for one in whole.content] == QUOTED
    assert whole.content[0].citations[0].to_dict() == expected | {"cited_text": QUOTED[0]}
    assert whole.content[1].citations[0].to_dict().get("document_index", 2) == 2

    for event in claude.messages.create(**asked, stream=True):
        pydantic.TypeAdapter(RawMessageStreamEvent).validate_python(event.to_dict())
    with claude.messages.stream(**asked) as stream:
        built = stream.get_final_message()
    assert [(one.text, one.citations) for one in built.content] == [(one.text, one.citations) for one in whole.content]

    again = [*asked["messages"], {"role": "assistant", "content": whole.content}, {"role": "user", "content": "Sure?"}]
    joined = [*again[:-2], {"role": "assistant", "content": " ".join(SAID)}, again[-1]]
    counts = [claude.messages.count_tokens(model="tiny", messages=one).input_tokens for one in (again, joined)]
    assert counts[0] == counts[1]


def test_inline_documents_are_cited_beside_blocks(claude):
    asked = ASKED | {"messages": in_message([plain("farrow", PUMPS["farrow"]) | ENABLED])}
    extra = ANSWER | {"documents": [{"id": "whitby", "text": PUMPS["whitby"]}], "citations": True}
    citations = claude.messages.create(**asked, extra_body=extra).citations
    assert (citations[0]["document_id"], citations[0]["text"]) == ("whitby", QUOTED[0])


def test_sentences_without_a_source_come_back_as_the_text_that_they_were(claude):
    said = "Nobody knows.\n\n**Ask** elsewhere.\nGoodbye."
    asked = ASKED | {"messages": in_message([plain("farrow", PUMPS["farrow"]) | ENABLED])}
    blocks = claude.messages.create(**asked, extra_body={"structured_outputs": {"choice": [said]}}).content
    assert [one.citations for one in blocks] == [None] * 3

    def count(content):
        turns = [{"role": "assistant", "content": content}, {"role": "user", "content": "Sure?"}]
        return claude.messages.count_tokens(model="tiny", messages=[*asked["messages"], *turns]).input_tokens

    assert count(blocks) == count(said)


def test_blocks_that_do_not_ask_for_citations_get_one_plain_text(claude):
    asked = ASKED | {"messages": in_message([plain(*pump) for pump in PUMPS.items()]), "extra_body": ANSWER}
    assert [one.to_dict() for one in claude.messages.create(**asked).content] == [
        {"type": "text", "text": " ".join(SAID)}
    ]


def test_without_a_required_source_each_api_refuses_and_the_model_does_not_run(client, claude):
    api, before = api_of(client), metric(client, "prompt_tokens_total")
    whole = api.chat.completions.create(**ASKED, extra_body=NOTHING)
    ChatCompletion.model_validate(whole.to_dict())
    refusal = whole.choices[0].message.refusal
    assert "Nothing in the collection 'pumps'" in refusal
    assert (whole.choices[0].message.content, whole.usage.total_tokens) == (None, 0)
    assert (whole.sources, whole.citations) == ([], [])
    with api.chat.completions.stream(**ASKED, n=2, extra_body=NOTHING | {"citations": False}) as stream:
        assert [one.message.refusal for one in stream.get_final_completion().choices] == [refusal] * 2

    text = api.completions.create(model="tiny", prompt="Hi", extra_body=NOTHING)
    assert Completion.model_validate(text.to_dict()).choices[0].refusal == refusal

    asked = {"model": "tiny", "input": QUESTION, "extra_body": NOTHING}
    response = api.responses.create(**asked)
    Response.model_validate(response.to_dict())
    assert ModelResponse.model_validate(response.to_dict()).output[0].content[0].refusal == refusal
    with api.responses.stream(**asked) as stream:
        assert stream.get_final_response().output[0].content[0].refusal == refusal
    for event in api.responses.create(**asked, stream=True):
        pydantic.TypeAdapter(ResponseStreamEvent).validate_python(event.to_dict())

    with claude.messages.stream(**ASKED, extra_body=NOTHING) as stream:
        for message in (stream.get_final_message(), claude.messages.create(**ASKED, extra_body=NOTHING)):
            assert (message.stop_reason, message.content[0].text) == ("refusal", refusal)
    assert metric(client, "prompt_tokens_total") == before
    assert api.responses.create(model="tiny", input="Why?", previous_response_id=response.id, max_output_tokens=1).id
    assert metric(client, "prompt_tokens_total") > before


def test_required_sources_must_be_about_the_question_and_not_just_share_its_words(llama, tmp_path):
    manual = "The buffer cache evicts cold pages first. A full scan of a table reads each page once."
    with serving(llama, tmp_path, "--record-model", DEFAULT_RECORD_MODEL, "--no-learn") as client:
        store(client, [Document(manual, "cache")]).raise_for_status()

        def found(question, **retrieve):
            return len(chat(client, question, retrieve=retrieve, max_tokens=1).json()["sources"])

        assert found("When is the first full moon?") == 1
        assert found("When is the first full moon?", required=True) == 0
        assert found("Which pages are evicted first?", required=True) == 1


def test_ask_quotes_sources_with_their_heading_and_page_and_names_what_has_none(client, tmp_path, monkeypatch, capsys):
    sheet = "# Whitby\n\nA pump.\n\n## Weight\n\nIt weighs 135 kilograms."
    terms = save_pdf(tmp_path / "terms.pdf", [at(50, 700, "Terms of sale"), at(50, 700, "The warranty is 27 months.")])
    files = [("file", ("whitby.md", sheet.encode())), ("file", ("terms.pdf", terms.read_bytes()))]
    client.post("/v1/documents/upload", data={"collection": "files"}, files=files).raise_for_status()
    send = Client.ask
    monkeypatch.setattr(Client, "ask", lambda self, body, show: send(self, body | ANSWER, show))
    ask(QUESTION, collection="files", url=str(client.base_url))
    answer, sources, unsourced = capsys.readouterr().out.split("\n\n")
    assert answer == " ".join(SAID)
    assert sources.splitlines() == [
        "Sources:",
        "  whitby.md, Weight",
        '    "It weighs 135 kilograms."',
        "  terms.pdf, page 2",
        '    "The warranty is 27 months."',
    ]
    assert unsourced == 'No source was found for:\n  "It costs 900 euros."\n'


def test_ask_requires_sources_and_takes_a_system_prompt_and_a_filter(client):
    options = ["--collection", "pumps", "--url", client.base_url, "--max-tokens", 2]
    refused = command("ask", "Parental leave?", *options)
    assert refused.stdout == "No source was found. Nothing in the collection 'pumps' suits the question.\n"
    assert (refused.returncode, refused.stderr) == (0, "")
    bare = command_json("ask", "Parental leave?", *options, "--no-required")
    assert (bare["refusal"], bare["sources"], bare["usage"]["completion_tokens"]) == (None, [], 2)

    only = {"$id": "farrow"}
    found = command_json("ask", "Warranty?", *options, "--system", "Be brief.", "--filter", json.dumps(only))
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Warranty?"}]
    same = chat(client, messages=messages, collection="pumps", retrieve={"filter": only}).json()
    assert (found["sources"], found["usage"]["prompt_tokens"]) == (["farrow"], same["usage"]["prompt_tokens"])
    for wrong, cause in (("{team", "not valid JSON"), ("null", "a JSON object"), ('{"$no": 1}', "400")):
        failed = command("ask", "Warranty?", *options, "--filter", wrong)
        assert (failed.returncode != 0, failed.stderr.count("\n"), cause in failed.stderr) == (True, 1, True)
