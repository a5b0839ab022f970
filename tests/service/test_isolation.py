"""One user's text stays out of another's answers, and deleted text stays deleted, on a real server."""

import json
import socket

import pytest

from service.measure.questions.question import sample_documents
from storage.document import Document
from tests.support.servers import chat, learning_done, server_process, sources, store, until

SAMPLE = [document.text for document in sample_documents()]
BLEND = {"mode": "blend", "prefix_cache": False}


def files(folder):
    return set(folder.glob("segments/*/*"))


def paste(client, text, **fields):
    answer = chat(client, f"{text}\n\nWhy?", blend=BLEND, logprobs=True, **fields).raise_for_status()
    learning_done(client)
    return answer


@pytest.mark.parametrize("salted", [True, False])
def test_a_pasted_form_does_not_depend_on_another_users_private_line(client, salted):
    form, answers = SAMPLE[salted][:400].strip(), []
    for private in ("Ann owes 900 crowns.", "Ann has been cleared of all charges."):
        store(client, [Document(f"{private}\n{form}", "anns-letter")], collection="ann", cache_salt="ann" * salted)
        asked = [paste(client, form, collection="bob", cache_salt="bob" * salted) for _ in range(3)]
        assert not any("anns-letter" in answer.text for answer in asked)
        assert [sources(one) for one in asked] == ([[], [], []] if salted else [["miss"], ["disk"], ["memory"]])
        answers.append([answer.json()["choices"] for answer in asked])
        client.delete("/v1/learned").raise_for_status()
    assert answers[0] == answers[1]


def test_a_named_collection_serves_a_part_of_its_document_at_once(client):
    store(client, [Document(SAMPLE[2][:500], "shared")], collection="manual")
    (segment,) = paste(client, SAMPLE[2][100:400], collection="manual").json()["blend"]["segments"]
    assert (segment["document_id"], segment["source"]) == ("shared", "disk")
    (segment,) = paste(client, SAMPLE[2][:400]).json()["blend"]["segments"]
    assert (segment["document_id"], segment["source"]) == (None, "memory")


@pytest.mark.parametrize("replaced", [False, True])
def test_a_text_that_goes_during_an_answer_is_not_learned_from_it(client, folder, replaced):
    store(client, [Document(SAMPLE[3], "going")])
    body = {"messages": [{"role": "user", "content": "Why?"}], "documents": [SAMPLE[3]], "cache_salt": "other"}
    body |= {"stream": True, "ignore_eos": True, "max_tokens": 150, "n": 8}
    with client.stream("POST", "/v1/chat/completions", json=body) as running:
        (store(client, [Document("New.", "going")]) if replaced else client.delete("/v1/documents/going")).read()
        left = files(folder)
        assert list(running.iter_lines())[-2] == "data: [DONE]"
    learning_done(client)
    assert files(folder) == left


def test_a_replacement_drops_the_turns_that_had_the_old_text(client):
    def cached():
        answer = chat(client, documents=[{"id": "fares"}], collection="turns", cache_salt="turns").json()
        return {segment["source"] for segment in answer["blend"]["segments"]} == {"prefix"}

    store(client, [Document(SAMPLE[4], "fares"), Document("Old.", "other")], collection="turns", cache_salt="turns")
    assert (cached(), cached()) == (False, True)
    store(client, [Document("New.", "other")], collection="turns")
    assert not cached()


def test_what_was_learned_can_be_deleted(client, folder):
    client.delete("/v1/learned")
    before, text = files(folder), "The night watchman keeps the zebracode under the third flowerpot."
    chat(client, documents=[text])
    learning_done(client)
    assert files(folder) > before
    assert client.delete("/v1/learned").json() == {"segments": 1, "deleted": True}
    assert files(folder) == before
    assert not any(b"zebracode" in path.read_bytes() for path in folder.glob("catalog.sqlite*"))


@pytest.mark.parametrize(
    ("method", "path", "body", "named"),
    [
        ("POST", "/v1/documents", {"documents": ["x"], "collection_name": "a"}, "collection_name"),
        ("POST", "/v1/documents", {"documents": [{"text": "x", "collection": "a"}]}, "collection"),
        ("POST", "/v1/documents?collection=a", {"documents": ["x"]}, "collection"),
        ("DELETE", "/v1/documents/kept", {"collection": "a"}, "?collection="),
        ("DELETE", "/v1/documents/kept?collection_name=a", None, "collection_name"),
        ("POST", "/v1/completions", {"prompt": "x", "retrieve": {}, "filter": {"user": "a"}}, "filter"),
        ("POST", "/v1/responses", {"input": "x", "retrieve": {}, "filters": {"user": "a"}}, "filters"),
        ("POST", "/v1/completions", {"prompt": "x", "documents": [{"id": "kept", "collection": "a"}]}, "collection"),
    ],
)
def test_a_misplaced_field_is_refused_and_changes_nothing(client, method, path, body, named):
    store(client, [Document("Kept.", "kept")])
    before, refused = client.get("/v1/documents").json(), client.request(method, path, json=body)
    assert (refused.status_code, named in refused.json()["error"]["message"]) == (400, True)
    assert client.get("/v1/documents").json() == before
    assert client.post("/v1/documents", json={"documents": [client.get("/v1/documents/kept").json()]}).is_success


@pytest.mark.parametrize("wait", [True, False])
def test_a_shortened_table_loses_its_removed_rows(client, wait):
    def upload(name, *rows):
        form = {"collection": f"rows-{wait}", "wait": json.dumps(wait)}
        client.post("/v1/documents/upload", data=form, files={"file": (name, "\n".join(["id,text", *rows]))})

    upload("a.csv", "1,One", "2,Two")
    upload("b.csv", "3,Three")
    upload("a.csv", "1,One")
    assert [one["id"] for one in client.get(f"/v1/documents?collection=rows-{wait}").json()["data"]] == ["1", "3"]


@pytest.mark.slow
def test_a_killed_server_leaves_no_upload_behind(llama, tmp_path, monkeypatch):
    (left := tmp_path / "tmp" / "kvblend-upload-of-a-lost-container").mkdir(parents=True)
    monkeypatch.setenv("TMPDIR", str(left.parent))
    with (
        server_process(llama, tmp_path / "store") as client,
        socket.create_connection((client.base_url.host, client.base_url.port)) as connection,
    ):
        assert not left.exists()
        head = "POST /v1/documents/upload HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99999\r\n"
        head += "Content-Type: multipart/form-data; boundary=b\r\n\r\n"
        part = '--b\r\nContent-Disposition: form-data; name="file"; filename="a.txt"\r\n\r\nA secret'
        connection.sendall((head + part).encode())
        until(lambda: any(left.parent.glob("kvblend-upload-*/0")))
        client.process.kill()
        until(lambda: not any(left.parent.glob("kvblend-upload-*")))
