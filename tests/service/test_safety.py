"""Keys, tenants, web pages, clients that leave and shutting down, on servers that the tests start."""

import contextlib
import json
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from tests.support import tiny
from tests.support.rig import DOCUMENTS
from tests.support.servers import by_id, chat, learning_done, metric, server_process, serving, sources, store, until

BLEND = {"mode": "blend", "ratio": 0.25}
HI = {"messages": [{"role": "user", "content": "Hi"}], "temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def endless_model(tmp_path_factory):
    """Its window never ends an answer."""
    return tiny.save_model(tmp_path_factory.mktemp("model"), max_position_embeddings=1_000_000)


@pytest.fixture(scope="module")
def keyless(endless_model, tmp_path_factory):
    with serving(endless_model, tmp_path_factory.mktemp("store"), "--allowed-host", "Rag.Test") as client:
        yield client


@pytest.fixture(scope="module")
def keyed(llama, tmp_path_factory):
    arguments = ["--api-key", "red:one", "--api-key", "blue:two", "--log-format", "json", "--max-body-size", "100KB"]
    with server_process(llama, tmp_path_factory.mktemp("store"), *arguments) as client:
        yield client


def use(client, key):
    client.headers["Authorization"] = f"Bearer {key}"


def cached(answer):
    return answer.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize("key", ["wrong", "red:one", "on"])
def test_every_route_but_the_polled_ones_needs_a_valid_key(keyed, key):
    use(keyed, key)
    for path, methods in keyed.get("/openapi.json").json()["paths"].items():
        for method in methods:
            assert keyed.request(method, path).status_code == (
                200 if path in ("/health", "/ready", "/metrics") else 401
            )


def test_tenants_share_no_document_kv_search_result_prefix_or_learned_text(keyed):
    name, pasted, inline = DOCUMENTS[0].id, f"{DOCUMENTS[0].text}\n\n{DOCUMENTS[1].text}\n\nWhy?", [DOCUMENTS[1].text]
    use(keyed, "one")
    store(keyed, DOCUMENTS[:1])
    chat(keyed, documents=inline)
    learning_done(keyed)
    own = chat(keyed, pasted, blend=BLEND, collection="default")
    assert [source in ("disk", "remote") for source in sources(own)] == [True, True]
    assert sources(chat(keyed, DOCUMENTS[0].title, retrieve={}))

    use(keyed, "two")
    answer = chat(keyed, pasted, blend=BLEND)
    assert (sources(answer), cached(answer)) == ([], 0)
    assert sources(chat(keyed, DOCUMENTS[0].title, retrieve={})) == []
    assert sources(chat(keyed, documents=[DOCUMENTS[0].body], blend=BLEND)) == ["miss"]
    assert keyed.get("/v1/documents").json()["data"] == keyed.get("/v1/collections").json()["data"] == []
    refused = chat(keyed, documents=by_id(DOCUMENTS[:1])), keyed.get(f"/v1/documents/{name}")
    assert [answer.status_code for answer in (*refused, keyed.delete(f"/v1/documents/{name}"))] == [404] * 3

    use(keyed, "one")
    assert keyed.get(f"/v1/documents/{name}").status_code == 200
    assert cached(chat(keyed, pasted, blend=BLEND, cache_salt="salted")) == 0


def test_logs_are_json_with_request_ids_and_without_users_text(keyed):
    use(keyed, "one")
    keyed.post("/v1/documents", json={"documents": [{"id": "zebra", "text": "zebra"}], "collection": "zebra"})
    keyed.get("/v1/documents/zebra?collection=zebra")
    chat(keyed, "zebra", documents=[{"id": "zebra"}])
    hostile = keyed.get("/v1/models", headers={"X-Request-Id": '"zebra" \\n'})
    answer = keyed.post("/v1/completions", json={"prompt": "zebra"}, headers={"X-Request-Id": "mine-1"})
    until(lambda: "mine-1" in keyed.log()[-1])
    lines = {line.get("request_id"): line for line in map(json.loads, keyed.log())}
    assert lines[hostile.headers["x-request-id"]]["route"] == "/v1/models"
    usage = answer.json()["usage"]
    expected = {"tenant": "red", "status": 200, "prompt_tokens": usage["prompt_tokens"]}
    expected |= usage["prompt_tokens_details"]
    assert expected.items() <= lines[answer.headers["x-request-id"]].items()
    assert "zebra" not in "".join(keyed.log())


def test_metrics_count_what_the_answer_reports(keyed):
    use(keyed, "one")
    store(keyed, DOCUMENTS[2:])
    counters = ["looked_up", "reused", "recomputed", "missed", "prompt", "generation", "cached"]
    timers = ["request_queue_time", "time_to_first_token", "request_probe_time", "request_blend_time"]
    names = [*(f"{name}_tokens_total" for name in counters), *(f"{name}_seconds_sum" for name in timers)]
    before = [metric(keyed, name) for name in names]
    answer = chat(keyed, documents=[*by_id(DOCUMENTS[2:]), "Never seen."], blend=BLEND).json()
    blend, usage = answer["blend"], answer["usage"]
    expected = [blend[f"{name}_tokens"] for name in ("context", "reused", "recomputed", "missed")]
    expected += [usage["prompt_tokens"], usage["completion_tokens"], usage["prompt_tokens_details"]["cached_tokens"]]
    expected += [blend["timings_ms"][name] / 1000 for name in ("queue", "first_token", "probe", "blend")]
    assert [metric(keyed, name) - old for name, old in zip(names, before, strict=True)] == pytest.approx(
        expected, abs=1e-3
    )


@pytest.mark.slow
def test_schemathesis_finds_no_server_error(keyed, tmp_path):
    line = [Path(sys.executable).with_name("schemathesis"), "run", str(keyed.base_url.join("/openapi.json"))]
    line += ["--checks", "not_a_server_error", "--phases", "fuzzing", "--max-examples", "25", "--seed", "1"]
    line += ["--header", "Authorization: Bearer two", "--request-timeout", "300", "--suppress-health-check", "all"]
    done = subprocess.run(line, capture_output=True, text=True, cwd=tmp_path, timeout=600, check=False)
    assert done.returncode == 0, done.stdout
    assert metric(keyed, "http_requests_total", route="/v1/completions") > 10


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://elsewhere.test"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://localhost:3000", "Host": "localhost:8000"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
        ({"Host": "rebound.test:8000"}, 403),
        ({"Host": "rebound.test:8000", "Origin": "http://rebound.test:8000"}, 403),
        ({"Host": "localhost:8000", "Origin": "http://localhost:8000", "Sec-Fetch-Site": "same-origin"}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Host": "rag.test"}, 200),
    ],
)
def test_a_page_from_another_origin_cannot_use_a_keyless_server(keyless, headers, status):
    answers = [
        keyless.post("/v1/chat/completions", json=HI | {"max_tokens": 1}, headers=headers),
        keyless.get("/v1/documents", headers=headers),
        keyless.get("/metrics", headers=headers),
    ]
    assert [answer.status_code for answer in answers] == [status] * 3
    assert not any("access-control-allow-origin" in answer.headers for answer in answers)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/completions"])
def test_a_client_that_leaves_frees_the_engine(keyless, path, stream):
    body = HI | {"prompt": "Hi", "max_tokens": 999_000, "stream": stream}
    with contextlib.suppress(httpx.ReadTimeout), keyless.stream("POST", path, json=body, timeout=1):
        pass
    until(lambda: metric(keyless, "num_requests_running") + metric(keyless, "num_requests_waiting") == 0)
    assert chat(keyless, ignore_eos=True).json()["usage"]["completion_tokens"] == 8


def test_sigterm_lets_the_running_answer_finish(endless_model, tmp_path):
    with server_process(endless_model, tmp_path, "--drain-seconds", "300") as client:
        with client.stream("POST", "/v1/chat/completions", json=HI | {"max_tokens": 1500, "stream": True}) as answer:
            client.process.terminate()
            *_, last, done = filter(None, answer.iter_lines())
        assert (json.loads(last.removeprefix("data: "))["usage"]["completion_tokens"], done) == (1500, "data: [DONE]")
        assert client.process.wait(60) == 0
