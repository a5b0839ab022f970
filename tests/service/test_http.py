"""A real server process on a tiny model."""

import json
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import pytest
import transformers

from service.measure.questions.question import sample_documents
from storage.document import Document
from tests.support import tiny
from tests.support.commands import command, command_json
from tests.support.rig import DOCUMENTS
from tests.support.servers import by_id, chat, serving, sources, store, text

BLEND = {"mode": "blend", "ratio": 0.25}
LIMITS = ["--max-body-size", "200KB", "--max-precompute-tokens", "9000", "--max-query-documents", "20"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("store")


@pytest.fixture(scope="module")
def client(llama, folder):
    with serving(llama, folder, "--dtype", "float32", "--served-model-name", "tiny", "--no-learn", *LIMITS) as client:
        store(client, DOCUMENTS).raise_for_status()
        yield client


def files(folder):
    return set(folder.glob("**/segments/*/*"))


def test_it_listens_on_loopback_and_lists_its_names(client, llama):
    assert client.base_url.host == "127.0.0.1"
    assert [model["id"] for model in client.get("/v1/models").json()["data"]] == [llama, "tiny"]
    assert "/v1/documents" in client.get("/openapi.json").json()["paths"]


@pytest.mark.parametrize("blend", [{"mode": "full"}, {"mode": "blend", "ratio": 1}])
def test_exact_modes_answer_as_stock_transformers_does_on_the_pasted_text(client, llama, blend):
    given = [{"id": DOCUMENTS[1].id}, {"title": "Memo", "text": "Inline text."}, "A bare string."]
    pasted = f"{DOCUMENTS[1].title}\n{DOCUMENTS[1].text}\n\nMemo\nInline text.\n\nA bare string.\n\nWhy?"
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama)
    tokens = tokenizer.apply_chat_template([{"role": "user", "content": pasted}], add_generation_prompt=True)[
        "input_ids"
    ]
    response = chat(client, "Why?", documents=given, blend=blend)
    assert response.json()["usage"]["prompt_tokens"] == len(tokens)
    assert text(response) == tokenizer.decode(tiny.stock_greedy(tiny.load_stock(llama), tokens, 8), True)
    assert response.json()["blend"]["reused_tokens"] == 0


def test_stored_unseen_and_repeated_segments_mix_and_the_counts_add_up(client):
    stored = store(client, DOCUMENTS[:2], cache_salt="mix").json()["data"]
    given = [*by_id(DOCUMENTS[1:2]), "Never seen before.", *by_id(DOCUMENTS[:2])]
    first, second = (chat(client, documents=given, blend=BLEND, cache_salt="mix") for _ in range(2))
    assert sources(first) == ["disk", "miss", "disk", "disk"]
    assert sources(second) == ["memory", "miss", "memory", "memory"]
    assert text(first) == text(second)

    blend, hits = second.json()["blend"], stored[0]["tokens"] + 2 * stored[1]["tokens"]
    assert [segment["document_id"] for segment in blend["segments"]][:2] == [DOCUMENTS[1].id, None]
    assert blend["recomputed_tokens"] == round(hits / 4) == sum(segment["recomputed"] for segment in blend["segments"])
    assert (
        blend["reused_tokens"] + blend["recomputed_tokens"] == hits == blend["context_tokens"] - blend["missed_tokens"]
    )
    assert set(blend["timings_ms"]) == {"queue", "load", "probe", "blend", "first_token"}
    cached = [response.json()["usage"]["prompt_tokens_details"]["cached_tokens"] for response in (first, second)]
    assert blend["reused_tokens"] == cached[0] < cached[1]


def test_auto_with_every_segment_a_miss_is_exact_prefill(client):
    assert chat(client, documents=by_id(DOCUMENTS), cache_salt="nothing stored").json()["blend"]["mode"] == "full"


def test_a_messages_own_documents_stay_in_place(client):
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "First?"}], "documents": by_id(DOCUMENTS[2:3])},
        {"role": "assistant", "content": "Yes."},
        {"role": "user", "content": "Second?"},
    ]
    segments = chat(client, messages=messages, documents=by_id(DOCUMENTS[:1]), blend=BLEND).json()["blend"]["segments"]
    assert [segment["document_id"] for segment in segments] == [DOCUMENTS[2].id, DOCUMENTS[0].id]


def test_explain_gives_the_recomputed_characters(client):
    blend = {**BLEND, "selector": "leading", "explain": True}
    (segment,) = chat(client, documents=by_id(DOCUMENTS[:1]), blend=blend).json()["blend"]["segments"]
    recomputed = "".join(segment["text"][found["start"] : found["end"]] for found in segment["ranges"])
    assert segment["text"] == DOCUMENTS[0].body
    assert segment["text"].startswith(recomputed)
    assert [found["score"] for found in segment["ranges"]] == pytest.approx(
        [1 / (n + 1) for n in range(segment["recomputed"])]
    )


def test_concurrent_requests_answer_as_they_do_alone(client):
    def ask(number):
        return text(chat(client, documents=by_id(DOCUMENTS[number:]), blend=BLEND))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ask, range(4))) == list(map(ask, range(4)))


def test_replacing_a_document_computes_only_what_changed(client, folder):
    original = Document("\n\n".join(document.text for document in sample_documents()[6:]), "long")
    start = files(folder)
    assert store(client, [original]).json()["data"][0]["segments"] == len(files(folder) - start) > 4
    before = {path: path.stat().st_mtime_ns for path in files(folder)}
    store(client, [Document(original.text.replace("haddock", "cod"), "long")]).raise_for_status()
    assert len(files(folder) - set(before)) == len(set(before) - files(folder)) == 1
    assert all(path.stat().st_mtime_ns == before[path] for path in files(folder) & set(before))


def test_an_id_defaults_to_a_hash_and_a_repeat_is_listed_each_time(client):
    data = client.post("/v1/documents", json={"documents": [{"text": "Same."}, "Same.", "Other."]}).json()["data"]
    assert data[0] == data[1] != data[2]
    assert data[0]["status"] == "ready"
    assert sources(chat(client, documents=[{"id": data[0]["id"]}], blend=BLEND)) == ["disk"]


def test_a_damaged_file_is_a_miss_until_its_document_is_sent_again(client, folder):
    before = files(folder)
    store(client, DOCUMENTS[:1], cache_salt="damage")
    (path,) = files(folder) - before
    sound = path.read_bytes()
    request = {"documents": by_id(DOCUMENTS[:1]), "cache_salt": "damage"}
    path.write_bytes(sound[:-9] + bytes(9))
    answer = chat(client, blend=BLEND, **request)
    assert sources(answer) == ["miss"]
    assert text(answer) == text(chat(client, blend={"mode": "full"}, **request))
    path.write_bytes(sound[:-9] + bytes(9))
    store(client, DOCUMENTS[:1], cache_salt="damage")
    assert sources(chat(client, blend=BLEND, **request)) == ["disk"]


@pytest.mark.parametrize(
    ("fields", "status", "param", "cause"),
    [
        ({"documents": [{"id": "absent"}]}, 404, "documents", "'absent'"),
        ({"documents": by_id(DOCUMENTS), "collection": "other"}, 404, "documents", "'other'"),
        ({"documents": [" \n"]}, 400, "documents[0].text", "blank"),
        ({"documents": [{}]}, 400, "documents[0]", "an id or a text"),
        ({"documents": ["x"] * 21}, 400, "documents", "--max-query-documents"),
        ({"documents": ["word " * 3000]}, 400, "messages", "window of 2048"),
        ({"documents": ["word " * 30000]}, 400, "messages", "window of 2048"),
        ({"documents": ["x"], "messages": [{"role": "system", "content": "x"}]}, 400, "messages", "user message"),
        ({"blend": {"ratio": 1.5}}, 400, "blend.ratio", "less than or equal to 1"),
        ({"blend": {"ratio": -0.1}}, 400, "blend.ratio", "greater than or equal to 0"),
        ({"blend": {"selector": "best"}}, 400, "blend.selector", "digest"),
        ({"blend": {"ration": 0.1}}, 400, "blend.ration", "not supported"),
        ({"model": "gpt-4"}, 404, "model", "gpt-4"),
        ({"messages": [1] * 2048}, 400, "messages", "window of 2048"),
        ({"messages": []}, 400, "messages", "at least 1"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            400,
            "messages[0].content",
            "only parts",
        ),
        ({"retrieve": {"top_k": 21}}, 400, "retrieve.top_k", "--max-query-documents"),
        ({"blend": {"separator": ""}}, 400, "blend.separator", "length"),
        ({"blend": {"separator": [5]}}, 400, "blend.separator", "a string"),
        (
            {"blend": {"separator": "|"}, "messages": [{"role": "user", "content": "|x" * 22}]},
            400,
            "blend.separator",
            "20",
        ),
        ({"tools": [{"type": "custom"}]}, 400, "tools[0]", "function"),
        ({"tool_choice": "required"}, 400, "tool_choice", "not among"),
        ({"top_logprobs": 2}, 400, "top_logprobs", "logprobs"),
        ({"response_format": {"type": "json_schema"}}, 400, "response_format", "needs a json_schema"),
        ({"max_tokens": 0}, 400, "max_tokens", "greater than"),
        ({"echo": True}, 400, "echo", "not supported"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_query_gets_an_error_that_names_the_cause(client, fields, status, param, cause, stream):
    response = chat(client, stream=stream, **fields)
    error = response.json()["error"]
    assert (response.status_code, error["param"], error["type"]) == (status, param, "invalid_request_error")
    assert cause in error["message"]
    assert (error["code"] == "context_length_exceeded") == ("window" in cause)


@pytest.mark.parametrize(
    ("bad", "status", "cause"),
    [
        ([{"text": "\t"}], 400, "documents[1].text: is blank"),
        ([{"id": DOCUMENTS[0].id, "text": "Another."}], 400, "two different texts"),
        (["word " * 9000], 400, "--max-precompute-tokens"),
        (["x"] * 1000, 400, "--max-precompute-documents"),
        (["x" * 200_000], 413, "--max-body-size"),
        ([{"text": "x", "metadata": {"a": json.loads("[" * 70 + "]" * 70)}}], 400, "--max-json-depth"),
    ],
)
def test_a_bad_precompute_call_names_the_cause_and_changes_nothing(client, folder, bad, status, cause):
    before = files(folder)
    response = client.post("/v1/documents", json={"documents": [{"id": DOCUMENTS[0].id, "text": "Replaced."}, *bad]})
    assert response.status_code == status
    assert cause in response.json()["error"]["message"]
    assert files(folder) == before
    kept = chat(client, documents=by_id(DOCUMENTS[:1]), blend={"explain": True}).json()["blend"]["segments"][0]
    assert kept["text"] == DOCUMENTS[0].body


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b"null", b"\xff", b'{"documents": ["\\ud80"]}', b'{"a": NaN}', b"[" * 9999]
)
def test_a_malformed_body_is_a_400(client, body):
    response = client.post("/v1/documents", content=body, headers={"Content-Type": "application/json"})
    assert (response.status_code, set(response.json()["error"])) == (400, {"message", "type", "param", "code"})


def test_a_body_of_undeclared_length_is_cut_off_at_the_limit(client):
    chunks = (b" " * 10_000 for _ in range(21))
    assert client.post("/v1/documents", content=chunks, headers={"Content-Type": "application/json"}).status_code == 413


def test_documents_are_listed_by_page_read_replaced_and_deleted_within_their_collection(client, folder):
    names, where = ["../../up", "a/b c?d#e%f", "line\nbreak", "z/", "é"], {"collection": "shelf/1"}
    given = [
        {"id": name, "title": "T", "text": f"Secret text {n}.", "metadata": {"n": n}} for n, name in enumerate(names)
    ]
    before = files(folder)
    stored = client.post("/v1/documents", json={"documents": given, **where}).json()["data"]
    first = client.get("/v1/documents", params={"limit": 3, **where}).json()
    second = client.get("/v1/documents", params={"limit": 2, "after": first["data"][-1]["id"], **where}).json()
    assert (first["has_more"], second["has_more"]) == (True, False)
    assert first["data"] + second["data"] == [
        entry | {"title": "T", "metadata": {"n": n}, "source": None} for n, entry in enumerate(stored)
    ]
    assert {"id": "shelf/1", "documents": 5} in client.get("/v1/collections").json()["data"]

    client.post("/v1/documents", json={"documents": [given[0] | {"text": "Secret too."}], **where})
    for entry in [given[0] | {"text": "Secret too."}, *given[1:]]:
        path = f"/v1/documents/{quote(entry['id'], safe='')}"
        assert client.get(path).status_code == client.delete(path).status_code == 404
        assert entry.items() <= client.get(path, params=where).json().items()
        assert client.delete(path, params=where).json() == {"id": entry["id"], "deleted": True}
        assert client.get(path, params=where).json()["error"]["code"] == "document_not_found"
    assert files(folder) == before
    assert not any(b"Secret t" in path.read_bytes() for path in folder.glob("catalog*"))
    assert client.get("/v1/documents", params={"limit": 0}).json()["error"]["param"] == "limit"


def test_deleting_one_of_two_equal_documents_keeps_their_kv(client):
    store(client, [Document("Twins share this.", "left"), Document("Twins share this.", "right")])
    client.delete("/v1/documents/left").raise_for_status()
    assert sources(chat(client, documents=[{"id": "right"}], blend=BLEND)) == ["disk"]


def test_retrieved_segments_follow_the_documents_and_are_hits(client):
    store(client, sample_documents()[:8], collection="handbook")
    question = 'What is the "Kittiwake" built of? AND (NOT* NEAR -- ;'
    request = {"collection": "handbook", "documents": ["Inline."], "retrieve": {"top_k": 2}}
    answer = chat(client, question, blend=BLEND | {"explain": True}, **request).json()
    inline, _, best = segments = answer["blend"]["segments"]
    assert (inline["text"], best["document_id"], best["source"]) == ("Inline.", "fleet/kittiwake.md", "disk")
    pasted = "".join(f"{segment['text']}\n\n" for segment in segments) + question
    assert chat(client, pasted).json()["usage"]["prompt_tokens"] == answer["usage"]["prompt_tokens"]


def test_ask_streams_an_answer_and_names_its_sources(client):
    store(client, sample_documents()[:8], collection="handbook")
    arguments = ["ask", "What is the Kittiwake built of?", "--url", client.base_url, "--top-k", 2, "--max-tokens", 4]
    found = command_json(*arguments, "--collection", "handbook")
    assert (found["sources"][0], found["usage"]["completion_tokens"]) == ("fleet/kittiwake.md", 4)
    assert "\n  fleet/kittiwake.md\n" in command(*arguments, "--collection", "handbook").stdout
    assert "'typo' has no documents" in command(*arguments, "--collection", "typo").stderr


@pytest.mark.parametrize("blend", [BLEND, {"mode": "full"}])
def test_a_follow_up_reuses_its_turn_only_under_the_same_settings(client, blend):
    first = [
        {"role": "system", "content": str(blend)},
        {"role": "user", "content": "One?", "documents": by_id(DOCUMENTS)},
    ]
    turn = chat(client, messages=first, blend=blend)
    messages = [*first, {"role": "assistant", "content": text(turn)}, {"role": "user", "content": "And then?"}]
    for other in (BLEND, BLEND | {"ratio": 0.5}, {"mode": "full"}):
        answer = chat(client, messages=messages, blend=other)
        cached = answer.json()["usage"]["prompt_tokens_details"]["cached_tokens"]
        assert (set(sources(answer)) == {"prefix"}) == (other == blend)
        cached += answer.json()["blend"]["recomputed_tokens"] * (other == blend)
        assert (cached >= turn.json()["usage"]["prompt_tokens"] - 1) == (other == blend)
        assert answer.json()["blend"]["mode"] == other["mode"]


def test_a_separator_marks_segments_and_never_reaches_the_model(client):
    parts = ["Read: ", f"{DOCUMENTS[0].body}\n\n", "Not stored.\n\n", f"{DOCUMENTS[1].text}\n\n", "Why?"]
    marked, full = "<|blendsep|>".join(parts), {"mode": "full"}
    answer = chat(client, marked, collection="default", blend=BLEND | {"separator": "<|blendsep|>"})
    assert [source == "miss" for source in sources(answer)] == [False, True, False]
    exact, plain = (
        chat(client, marked, blend=full | {"separator": "<|blendsep|>"}),
        chat(client, "".join(parts), blend=full),
    )
    assert (text(exact), exact.json()["usage"]["prompt_tokens"]) == (
        text(plain),
        plain.json()["usage"]["prompt_tokens"],
    )
    assert chat(client, marked).json()["usage"]["prompt_tokens"] > plain.json()["usage"]["prompt_tokens"]


def test_a_prompt_of_token_ids_gets_hits_with_and_without_a_separator(client, llama):
    encode = transformers.AutoTokenizer.from_pretrained(llama).encode
    parts = [encode(part) for part in ("Read:\n", DOCUMENTS[2].body, "\n\nWhy?")]
    marked = [*parts[0], 0, 0, *parts[1], 0, 0, *parts[2]]
    for prompt, separator in ((marked, [0, 0]), ([token for part in parts for token in part], None)):
        body = {"prompt": prompt, "max_tokens": 1, "blend": BLEND | {"separator": separator}}
        answer = client.post("/v1/completions", json=body).json()
        assert answer["usage"]["prompt_tokens"] == sum(map(len, parts))
        assert (answer["blend"]["context_tokens"], answer["blend"]["missed_tokens"]) == (len(parts[1]), 0)


def test_labels_and_metadata_have_limits(client):
    for fields in ({"title": "x" * 20_000}, {"source": "x" * 20_000}, {"page_starts": [3, 1]}):
        assert client.post("/v1/documents", json={"documents": [{"text": "Text.", **fields}]}).status_code == 400
    call = {"function": {"name": "f", "arguments": f'{{"a": [{"0," * 35_000}'}}
    refusal = chat(client, messages=[{"role": "assistant", "tool_calls": [call]}]).json()["error"]
    assert refusal["code"] == "context_length_exceeded"  # and not that it is no JSON
    assert chat(client, cache_salt="x" * 20_000).json()["error"]["param"] == "cache_salt"
