"""Many clients on a real server whose pool is too small for them all."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.rig import DOCUMENTS
from tests.support.servers import api_of, by_id, chat, metric, serving, store, until


@pytest.fixture(scope="module")
def server(model_folder, tmp_path_factory):
    arguments = ["--dtype", "float32", "--no-learn", "--kv-pool-size", "800KiB", "--max-running", "6"]
    with serving(model_folder("gemma2"), tmp_path_factory.mktemp("store"), *arguments) as client:
        store(client, DOCUMENTS).raise_for_status()
        yield client


def test_concurrent_answers_equal_serial_ones_and_every_block_comes_back(server):
    def ask(number):
        options = {"max_tokens": 150, "ignore_eos": True, "temperature": 1, "seed": number, "n": 1 + number % 3}
        blend = {"mode": "blend" if number % 2 else "full"}
        answer = chat(server, f"{number}?", documents=by_id(DOCUMENTS[number % 3 :][:2]), blend=blend, **options).json()
        assert answer["usage"]["completion_tokens"] == 150 * options["n"]
        return answer["choices"]

    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(ask, range(8)))
    assert metric(server, "num_preemptions_total") > 0
    assert together == [ask(number) for number in range(8)]
    until(lambda: metric(server, "kv_cache_usage_perc") == 0)
    store(server, DOCUMENTS[:1], collection="other").raise_for_status()
    server.delete(f"/v1/documents/{DOCUMENTS[0].id}", params={"collection": "other"}).raise_for_status()
    assert metric(server, "kv_blocks_free") == metric(server, "kv_blocks")


def test_streamed_choices_interleave_and_the_last_chunk_has_the_account(server):
    request = {
        "model": server.get("/v1/models").json()["data"][0]["id"],
        "prompt": ["One", "Two"],
        "n": 2,
        "seed": 3,
        "max_tokens": 30,
    }
    chunks, whole = (
        list(api_of(server).completions.create(**request, stream=True)),
        api_of(server).completions.create(**request),
    )
    order = [chunk.choices[0].index for chunk in chunks]
    assert order != sorted(order)
    assert ["".join(c.choices[0].text for c in chunks if c.choices[0].index == n) for n in range(4)] == [
        c.text for c in whole.choices
    ]
    assert chunks[-1].usage.completion_tokens == whole.usage.completion_tokens


def test_a_prompt_that_the_pool_cannot_hold_is_refused_by_the_limits_name(server):
    error = chat(server, documents=by_id(DOCUMENTS * 3)).json()["error"]
    assert (error["code"], "--kv-pool-size" in error["message"]) == ("context_length_exceeded", True)


def test_top_k_of_one_is_greedy(server):
    assert chat(server, temperature=2, top_k=1).json()["choices"] == chat(server).json()["choices"]
