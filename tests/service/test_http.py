"""A real server process on a tiny model."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
import transformers

from service.evaluation.questions import sample_documents
from storage.document import Document
from tests.support import tiny
from tests.support.rig import DOCUMENTS
from tests.support.servers import by_id, chat, serving, sources, store, text

BLEND = {"mode": "blend", "ratio": 0.25}
LIMITS = ["--max-body-size", "200KB", "--max-precompute-tokens", "9000", "--max-query-documents", "20"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("store")


@pytest.fixture(scope="module")
def client(llama, folder):
    with serving(llama, folder, "--dtype", "float32", "--served-model-name", "tiny", *LIMITS) as client:
        store(client, DOCUMENTS).raise_for_status()
        yield client


def files(folder):
    return set(folder.glob("segments/*/*"))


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


@pytest.mark.parametrize("include_usage", [False, True])
def test_the_openai_client_streams_what_it_gets_whole(client, include_usage):
    request = {
        "model": "tiny",
        "messages": [{"role": "user", "content": "Hi"}],
        "max_completion_tokens": 30,
        "seed": 4,
        "tools": [],
        "extra_body": {"documents": by_id(DOCUMENTS), "blend": BLEND, "unknown": 1},
    }
    with openai.OpenAI(base_url=str(client.base_url.join("/v1")), api_key="unused") as api:
        whole = api.chat.completions.create(**request)
        chunks = list(
            api.chat.completions.create(**request, stream=True, stream_options={"include_usage": include_usage})
        )
    choices = [choice for chunk in chunks for choice in chunk.choices]
    assert "".join(choice.delta.content or "" for choice in choices) == whole.choices[0].message.content
    assert choices[-1].finish_reason == whole.choices[0].finish_reason == "length"
    assert chunks[-1].usage.completion_tokens == 30
    assert chunks[-1].blend["reused_tokens"] == whole.blend["reused_tokens"] > 0
    assert (not chunks[-1].choices) == include_usage


def test_a_stop_string_ends_the_answer_before_it(client):
    whole = text(chat(client, max_tokens=20))
    stopped = chat(client, max_tokens=20, stop=whole[10:14])
    assert text(stopped) == whole[: whole.index(whole[10:14])]
    assert stopped.json()["choices"][0]["finish_reason"] == "stop"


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
        ({"max_tokens": 0}, 400, "max_tokens", "greater than"),
        ({"logit_bias": {"5": 1}}, 400, "logit_bias", "not supported"),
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
    "body", [b"", b"{", b"[]", b"null", b"\xff", b'{"documents": ["\\ud800"]}', b'{"a": NaN}', b"[" * 9999]
)
def test_a_malformed_body_is_a_400(client, body):
    response = client.post("/v1/documents", content=body, headers={"Content-Type": "application/json"})
    assert (response.status_code, set(response.json()["error"])) == (400, {"message", "type", "param", "code"})


def test_a_body_of_undeclared_length_is_cut_off_at_the_limit(client):
    chunks = (b" " * 10_000 for _ in range(21))
    assert client.post("/v1/documents", content=chunks, headers={"Content-Type": "application/json"}).status_code == 413


def test_keys_map_to_tenants_that_share_nothing(llama, tmp_path):
    with serving(llama, tmp_path, "--api-key", "red:one", "--api-key", "blue:two") as client:
        assert client.get("/ready").status_code == 200
        assert client.get("/v1/models").status_code == chat(client).status_code == 401
        client.headers["Authorization"] = "Bearer one"
        store(client, DOCUMENTS[:1])
        inline = [{"title": DOCUMENTS[0].title, "text": DOCUMENTS[0].text}]
        assert sources(chat(client, documents=inline, blend=BLEND)) == ["disk"]
        client.headers["Authorization"] = "Bearer two"
        assert chat(client, documents=by_id(DOCUMENTS[:1])).status_code == 404
        assert (
            chat(client, documents=inline, blend=BLEND).json()["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
        )
        client.headers["Authorization"] = "Bearer red:one"
        assert chat(client).json()["error"]["code"] == "invalid_api_key"


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_the_engine(tmp_path, stream):
    """The model never stops by itself, so the next request is answered only if the first one's work was dropped."""
    endless = tiny.save_model(tmp_path / "model", max_position_embeddings=1_000_000, initializer_range=0.0)
    body = {"messages": [{"role": "user", "content": "Hi"}], "temperature": 0, "stream": stream}
    with serving(endless, tmp_path / "store") as client:
        with (
            contextlib.suppress(httpx.ReadTimeout),
            client.stream("POST", "/v1/chat/completions", json=body, timeout=2),
        ):
            pass
        assert chat(client).json()["usage"]["completion_tokens"] == 8
