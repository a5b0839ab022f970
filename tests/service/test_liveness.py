"""A real server goes on answering while its store is locked, its clients stop reading, or a stream never ends."""

import json
import shutil
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from storage.catalog.catalog import Catalog
from tests.support.rig import DOCUMENTS
from tests.support.servers import by_id, chat, fresh_server, metric, server_process, serving, sources, store, until

LONG = {"messages": [{"role": "user", "content": "Go"}], "stream": True, "ignore_eos": True, "max_tokens": 2000}


def test_queries_are_answered_while_the_store_is_locked_and_many_writers_wait(llama, tmp_path):
    with serving(llama, tmp_path, "--memory-cache-size", "0") as client, closing(Catalog(tmp_path)) as catalog:
        store(client, DOCUMENTS[:1]).raise_for_status()
        (damaged,) = tmp_path.glob("segments/*/*")
        store(client, DOCUMENTS[1:2]).raise_for_status()
        damaged.write_bytes(b"junk")
        with ThreadPoolExecutor(50) as pool:
            with catalog.database.lock():
                writes = [pool.submit(client.delete, f"/v1/documents/absent-{n}") for n in range(48)]
                writes.append(pool.submit(store, client, DOCUMENTS[2:]))
                until(lambda: metric(client, "num_requests_waiting") == len(writes))
                for _ in range(3):
                    answer = chat(client, documents=by_id(DOCUMENTS[:2]), blend={"mode": "blend"})
                    assert sources(answer) == ["miss", "disk"]
                assert not any(write.done() for write in writes)
            assert [write.result().status_code for write in writes] == [404] * 48 + [200]


def unread_stream(client):
    body = json.dumps(LONG | {"n": 8, "logprobs": True, "top_logprobs": 20}).encode()
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.connect((client.base_url.host, client.base_url.port))
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n"
    connection.sendall(f"{head}Content-Type: application/json\r\n\r\n".encode() + body)
    assert connection.recv(12) == b"HTTP/1.1 200"
    return connection


def test_clients_that_stop_reading_turn_nobody_away_and_are_dropped(llama, tmp_path):
    with serving(llama, tmp_path, "--max-waiting", "2", "--send-timeout-seconds", "3") as client, ExitStack() as stack:
        for _ in range(4):
            stack.enter_context(unread_stream(client))
        assert chat(client).status_code == 200
        until(lambda: metric(client, "num_requests_running") + metric(client, "num_requests_waiting") == 0)
        assert metric(client, "kv_cache_usage_perc") == 0
        assert metric(client, "request_success_total") == 1


def test_a_client_does_not_wait_for_a_job_with_the_same_text(llama, tmp_path):
    with (
        serving(llama, tmp_path, "--max-running", "2", "--background-share", "0") as client,
        client.stream("POST", "/v1/chat/completions", json=LONG | {"n": 128}) as response,
        ThreadPoolExecutor() as pool,
    ):
        lines = response.iter_lines()
        next(lines)
        job = store(client, DOCUMENTS[:1], wait=False).json()["id"]
        until(lambda: next(lines) is not None and client.get(f"/v1/jobs/{job}").json()["status"] == "running")
        stored = pool.submit(store, client, DOCUMENTS[:1])
        assert any(stored.done() for _ in lines)
        assert stored.result().status_code == 200


@pytest.mark.parametrize("background", ["job", "learning"])
def test_background_work_is_done_while_a_stream_never_ends(llama, tmp_path, background):
    def stream():
        with client.stream("POST", "/v1/chat/completions", json=LONG | {"n": 128}) as response:
            return any(enough.is_set() for _ in response.iter_lines())

    enough = threading.Event()
    with (
        serving(llama, tmp_path, "--max-running", "2", "--background-share", "0.2") as client,
        ThreadPoolExecutor() as pool,
    ):
        cut_short = pool.submit(stream)
        try:
            until(lambda: metric(client, "num_requests_running"))
            if background == "job":
                job = store(client, DOCUMENTS[:1], wait=False).json()["id"]
                until(lambda: client.get(f"/v1/jobs/{job}").json()["status"] == "completed")
            else:
                chat(client, documents=[{"text": DOCUMENTS[0].text}]).raise_for_status()
                until(lambda: metric(client, "learned_tokens_total"))
        finally:
            enough.set()
        assert cut_short.result()


def last_event(lines):
    return json.loads([line for line in lines if line.startswith("data: {")][-1].removeprefix("data: "))


def test_a_stream_that_outlasts_the_drain_time_gets_an_error(llama, tmp_path):
    with (
        server_process(llama, tmp_path, "--drain-seconds", "1", "--max-running", "1") as client,
        client.stream("POST", "/v1/chat/completions", json=LONG | {"n": 128}) as response,
    ):
        client.process.terminate()
        assert last_event(response.iter_lines())["error"]["code"] == "server_stopping"
        assert client.process.wait(60) == 0


DYING = """if True:
    import runpy
    from blender.engine.scheduler import Scheduler
    schedule = Scheduler.schedule
    Scheduler.schedule = lambda self: 1 / 0 if len(self.queue.requests()) > 1 else schedule(self)
    runpy.run_module("service.cli", run_name="__main__")"""


@pytest.mark.slow
def test_when_the_engine_dies_its_requests_fail_and_the_server_exits(llama, tmp_path, monkeypatch):
    start = subprocess.Popen
    monkeypatch.setattr(
        subprocess, "Popen", lambda line, **options: start([line[0], "-c", DYING, *line[4:]], **options)
    )
    with (
        fresh_server(llama, tmp_path) as client,
        client.stream("POST", "/v1/chat/completions", json=LONG | {"n": 128}) as response,
    ):
        assert chat(client).json()["error"]["code"] == "engine_stopped"
        assert last_event(response.iter_lines())["error"]["code"] == "engine_stopped"
        assert client.process.wait(60) == 1


@pytest.mark.slow
@pytest.mark.parametrize("silent", [False, True])
def test_cached_models_are_served_when_the_hub_does_not_answer(llama, tmp_path, monkeypatch, silent):
    cached = tmp_path / "hub" / "models--someone--tiny"
    shutil.copytree(llama, cached / "snapshots" / ("0" * 40))
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text("0" * 40)
    with socket.socket() as hub:
        hub.bind(("127.0.0.1", 0))
        if silent:
            hub.listen()
        for name, value in (
            ("HF_HUB_CACHE", cached.parent),
            ("HF_ENDPOINT", f"http://127.0.0.1:{hub.getsockname()[1]}"),
        ):
            monkeypatch.setenv(name, str(value))
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        with fresh_server("someone/tiny", tmp_path / "store") as client:
            assert chat(client).status_code == 200
            assert "hub does not answer" in "".join(client.log())
            assert "Retrying" not in "".join(client.log())
