"""Who may read a stored response, and that it goes with the text that it holds."""

import json
from contextlib import closing

import openai
import pytest

from service.measure.questions.question import sample_documents
from service.runtime.responses import Ownership, RecentResponses, StoredResponse, outdated
from storage.catalog.catalog import Catalog
from storage.document import Document
from storage.keys import Scope
from tests.support.files import holds
from tests.support.servers import api_of, chat, learning_done, serving, store

SECRET, OTHER, INLINE, *REST = (document.text[:400].strip() for document in sample_documents())
SECRET = f"The zebracode opens the safe. {SECRET}"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("store")


@pytest.fixture(scope="module")
def client(llama, folder):
    with serving(llama, folder, "--served-model-name", "tiny") as client:
        yield client


@pytest.fixture
def api(client):
    with api_of(client) as api:
        yield api


def respond(client, given="Why?", **fields):
    return client.post("/v1/responses", json={"input": given, "max_output_tokens": 2, "temperature": 0, **fields})


def made(client, given="Why?", **fields):
    return respond(client, given, **fields).raise_for_status().json()


def is_found(client, response, **fields):
    """Whether it is found by GET, by a follow-up and by a reference to its item."""
    item = [{"role": "user", "content": "Hi"}, {"id": response["output"][0]["id"]}, {"role": "user", "content": "So?"}]
    statuses = [
        client.get(f"/v1/responses/{response['id']}", params=fields).status_code,
        respond(client, previous_response_id=response["id"], **fields).status_code,
        respond(client, item, **fields).status_code,
    ]
    assert statuses in ([200, 200, 200], [404, 400, 400])
    return statuses[0] == 200


@pytest.mark.parametrize("stream", [False, True])
def test_openais_client_retrieves_and_deletes_a_response(api, client, stream):
    first = api.responses.create(model="tiny", input="Hi", max_output_tokens=4, metadata={"a": "b"}, stream=stream)
    if stream:
        first = list(first)[-1].response
    second = api.responses.create(model="tiny", input="So?", max_output_tokens=2, previous_response_id=first.id)
    assert api.responses.retrieve(first.id).to_dict() == first.to_dict()
    with pytest.raises(openai.BadRequestError, match="stream"):
        api.responses.retrieve(first.id, stream=True)
    with pytest.raises(openai.NotFoundError):
        api.responses.retrieve(first.output[0].id)
    deleted = api.responses.with_raw_response.delete(first.id).http_response.json()
    assert deleted == {"id": first.id, "object": "response", "deleted": True}
    assert not is_found(client, first.to_dict())
    assert is_found(client, second.to_dict())
    with pytest.raises(openai.NotFoundError, match="no response"):
        api.responses.delete(first.id)


def test_a_response_that_was_not_stored_cannot_be_read(client):
    assert not is_found(client, made(client, store=False))


@pytest.mark.parametrize("field", ["cache_salt", "user", "safety_identifier"])
def test_another_salt_or_user_cannot_read_a_response_or_its_follow_ups(client, field):
    first = made(client, **{field: "alice"})
    for response in (first, made(client, previous_response_id=first["id"])):
        assert client.delete(f"/v1/responses/{response['id']}", params={field: "bob"}).status_code == 404
        assert not is_found(client, response, **{field: "bob"})
        assert is_found(client, response, **{field: "alice"})
        assert is_found(client, response)
    assert not is_found(client, made(client), **{field: "bob"})


def test_responses_of_two_salts_do_not_mix_and_an_empty_salt_is_another(client):
    one, other = (made(client, cache_salt=salt) for salt in ("one", "other"))
    assert not is_found(client, one, cache_salt="")
    mixed = respond(client, [{"id": other["output"][0]["id"]}], previous_response_id=one["id"])
    assert mixed.json()["error"]["code"] == "item_not_found"


def test_a_follow_up_is_cached_and_learned_under_the_first_salt(client):
    first = made(client, REST[0], cache_salt="pepper")
    second = made(client, documents=[REST[1]], previous_response_id=first["id"])
    learning_done(client)
    assert second["usage"]["input_tokens_details"]["cached_tokens"] > 64
    assert made(client, REST[0])["usage"]["input_tokens_details"]["cached_tokens"] < 16
    for salt, segments in (("", 0), ("pepper", 1)):
        assert len(chat(client, f"{REST[1]}\n\nWhy?", cache_salt=salt).json()["blend"]["segments"]) == segments


CALL = {"type": "function_call", "call_id": "1", "name": "find", "arguments": "{}"}
RESULT = {"type": "function_call_output", "call_id": "1", "output": "None."}
ASK = {"role": "user", "content": "Why?"}
HOLDING = {
    "by id": {"documents": [{"id": "secret"}]},
    "by id in an item": {"given": [ASK | {"documents": [{"id": "secret"}]}]},
    "inline": {"documents": [SECRET]},
    "inline and edited": {"documents": [f"{SECRET[:200]} And some more."]},
    "retrieved": {"retrieve": {"query": "zebracode", "top_k": 1}},
    "pasted": {"given": f"{SECRET}\n\nWhy?"},
    "in the instructions": {"instructions": SECRET},
    "in a result": {"given": [ASK, CALL, RESULT | {"output": json.dumps([SECRET])}]},
    "in a call": {"given": [ASK, CALL | {"arguments": json.dumps({"text": SECRET})}, RESULT]},
    "quoted": {"given": [ASK, {"role": "assistant", "content": SECRET[:150]}, ASK]},
}


@pytest.mark.parametrize("way", HOLDING)
def test_a_response_and_its_follow_ups_go_with_a_document_that_it_holds(client, folder, way):
    store(client, [Document(SECRET, "secret"), Document(OTHER, "other")]).raise_for_status()
    chain, unrelated = [made(client, **HOLDING[way])], made(client, documents=[{"id": "other"}])
    for _ in range(2):
        chain.append(made(client, previous_response_id=chain[-1]["id"]))
    client.delete("/v1/documents/secret").raise_for_status()
    assert not any(is_found(client, response) for response in chain)
    assert is_found(client, unrelated)
    learning_done(client)
    assert not holds(folder, "zebracode")


def row(**cells):
    return {"documents": [{"id": "secret", "text": SECRET, "source": "a.csv", "metadata": cells}], "collection": "c"}


CHANGES = {
    "replaced": lambda client: store(client, [Document("New.", "secret")], collection="c"),
    "another cell": lambda client: client.post("/v1/documents", json=row(salary=2)),
    "collection": lambda client: client.delete("/v1/collections/c"),
    "learned": lambda client: client.delete("/v1/learned"),
    "stored again": lambda client: client.delete("/v1/collections/c") and client.post("/v1/documents", json=row()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_every_kind_of_delete_takes_a_response_along_and_the_same_text_again_does_not(client, change):
    client.post("/v1/documents", json=row(salary=1)).raise_for_status()
    response = made(client, documents=[{"id": "secret"}], collection="c")
    client.post("/v1/documents", json=row(salary=1)).raise_for_status()
    assert is_found(client, response)
    CHANGES[change](client).raise_for_status()
    assert not is_found(client, response)
    assert is_found(client, made(client))
    client.delete("/v1/collections/c")


def test_a_delete_by_another_process_counts_at_once(client, folder):
    store(client, [Document(SECRET, "secret")]).raise_for_status()
    response = made(client, documents=[{"id": "secret"}])
    with closing(Catalog(folder)) as catalog:
        catalog.delete("default", "default", "secret")
    assert not is_found(client, response)


def test_an_answer_that_ends_after_a_delete_is_not_kept(client, folder, monkeypatch):
    keep = RecentResponses.keep

    def delete_first(*arguments):
        with closing(Catalog(folder)) as catalog:
            catalog.delete("default", "default", "secret")
        keep(*arguments)

    store(client, [Document(SECRET, "secret")]).raise_for_status()
    with monkeypatch.context() as patch:
        patch.setattr(RecentResponses, "keep", delete_first)
        response = made(client, documents=[{"id": "secret"}])
    store(client, [Document(SECRET, "secret")]).raise_for_status()
    assert not is_found(client, response)
    client.delete("/v1/documents/secret")


def test_a_follow_up_does_not_write_earlier_text_again_even_if_the_document_came_later(client, folder):
    text = f"The quaggacode is new. {INLINE}"
    response = made(client, [{"role": "system", "content": text}, ASK], documents=[text])
    learning_done(client)
    assert holds(folder, "quaggacode")
    store(client, [Document(text, "later")]).raise_for_status()
    client.delete("/v1/documents/later").raise_for_status()
    for number in range(3):
        made(client, f"And {number}?", previous_response_id=response["id"], blend={"prefix_cache": False})
        learning_done(client)
    assert not holds(folder, "quaggacode")


@pytest.mark.parametrize("path", ["responses", "chat/completions", "completions", "messages"])
def test_nothing_of_a_request_that_is_not_to_be_stored_reaches_the_disk(client, folder, path):
    word = f"okapi{path.replace('/', '')}code"
    pasted, inline = (f"{word} {text}" for text in REST[2:4])
    question = f"{pasted}\n\n{'Why is that so? ' * 20}"
    own = {"responses": {"input": question}, "completions": {"prompt": question}}
    body = own.get(path, {"messages": [{"role": "user", "content": question}]})
    body |= {"documents": [inline], "max_tokens": 1, "cache_salt": path}
    files = set(folder.glob("segments/*/*"))
    for _ in range(3):
        answer = client.post(f"/v1/{path}", json=body | {"store": False}).raise_for_status()
        assert answer.json()["blend"]["warnings"] == []
        learning_done(client)
    assert not holds(folder, word)
    assert set(folder.glob("segments/*/*")) == files
    client.post(f"/v1/{path}", json=body | {"blend": {"mode": "blend"}}).raise_for_status()
    learning_done(client)
    assert holds(folder, word)


def test_recent_responses_are_each_tenants_own_and_the_one_with_the_most_makes_room():
    recent = RecentResponses(5000)
    recent.keep("a", StoredResponse(Ownership(Scope("quiet")), bytes(1000)))
    for identity in "bcde":
        recent.keep(identity, StoredResponse(Ownership(Scope("busy")), bytes(1000)))
        recent.recall("busy", "b")
    assert (list(recent.recall("quiet", "abcde")), list(recent.recall("busy", "abcde"))) == (["a"], ["b", "e"])


def test_a_review_finds_what_a_delete_has_outdated_even_if_it_was_kept_later(tmp_path):
    recent, stored = RecentResponses(), StoredResponse(Ownership(Scope()), b"")
    with closing(Catalog(tmp_path)) as catalog:
        recent.keep("before", stored)
        assert not recent.take_for_review(catalog.deletions)
        catalog.delete_learned("default")
        catalog.deletions.news()
        for identity in ("before", "after"):
            if identity == "after":
                recent.keep(identity, stored)
            gone = outdated(catalog.deletions, "default", recent.take_for_review(catalog.deletions)["default"])
            assert gone == [identity]
            recent.drop("default", gone)
            assert not recent.take_for_review(catalog.deletions)
