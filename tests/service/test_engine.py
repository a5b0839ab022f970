"""The engine and the routes that watch it, with work that the test holds still."""

import asyncio
import threading
from contextlib import ExitStack
from dataclasses import replace

import httpx
import pytest

from blender.engine.thread import Engine
from blender.prompt import Prompt
from blender.settings import BlendSettings, Rules, Sampling
from service.admission import Admission
from service.answers.answering import Query
from service.answers.parsing import Parsing
from service.answers.relay import Relay
from service.errors import RequestError
from service.http.app import create_app
from service.http.state import AppState
from service.runtime.worker import Worker
from service.settings import Limits, ServerSettings
from storage.catalog.catalog import Catalog
from tests.support.engines import Heard, ask
from tests.support.rig import Rig

QUESTION = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def service(llama, tmp_path):
    """A worker that loads once `loadable` is set, stalls at once and lets one request wait; and a client."""
    runtime, loadable = Rig(llama, tmp_path).runtime, threading.Event()
    settings = ServerSettings(store=tmp_path, limits=Limits(max_waiting=1), stall_seconds=0, send_timeout_seconds=0.5)
    worker = Worker(settings, Engine(lambda: loadable.wait() and runtime, settings.scheduler), Catalog(tmp_path))
    app = create_app(AppState(worker))
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost") as client:
        yield worker, loadable, client
    loadable.set()
    worker.engine.thread.stop()


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.01)


async def hold(worker, loadable):
    """Stops the engine in mid-step until the returned event is set."""
    loadable.set()
    await worker.engine.until_loaded()
    running, release, heard = threading.Event(), threading.Event(), Heard()
    heard.begin = lambda: running.set() or release.wait(60)
    worker.engine.thread.submit(ask(Prompt((5, 6)), tokens=1, heard=heard))
    await asyncio.to_thread(running.wait)
    return release


async def statuses(client):
    return [(await client.get(path)).status_code for path in ("/health", "/ready", "/v1/models")]


async def test_health_and_readiness_follow_loading_stalling_and_death(service):
    worker, loadable, client = service
    assert await statuses(client) == [200, 503, 200]
    assert (await client.post("/v1/chat/completions", json=QUESTION)).json()["error"]["code"] == "model_loading"
    release = await hold(worker, loadable)
    assert await statuses(client) == [503, 503, 200]
    release.set()
    await worker.engine.precompute([[5]], awaited=True)
    async with asyncio.timeout(60):
        while await statuses(client) != [200, 200, 200]:  # the engine may still be in its last step
            await asyncio.sleep(0.01)
    worker.engine.thread.stop()
    assert await statuses(client) == [503, 503, 200]


async def test_requests_past_the_waiting_limit_get_429_and_the_others_finish(service):
    worker, loadable, client = service
    release = await hold(worker, loadable)
    requests = [asyncio.create_task(client.post("/v1/chat/completions", json=QUESTION)) for _ in range(3)]
    refused = await next(asyncio.as_completed(requests))
    assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
    release.set()
    assert sorted(response.status_code for response in await asyncio.gather(*requests)) == [200, 200, 429]


def test_one_tenant_cannot_fill_the_queue_for_another():
    admission = Admission(max_waiting=4, tenants=2, served=lambda: 0)
    with ExitStack() as places:
        for tenant in "aaaabb":
            places.enter_context(admission.place(tenant))
        for tenant in "ab":
            with pytest.raises(RequestError, match="--max-waiting"):
                admission.check_room(tenant)


def stream(worker, tokens, choices=1):
    sampling = Sampling(tokens)
    query = Query([Prompt((5, 6))], BlendSettings("full"), sampling, [], choices, None, Rules(), Parsing(), 0)
    return worker.answer([], query)


async def test_an_unread_stream_is_paused_and_then_dropped_with_its_place_and_blocks(service, monkeypatch):
    worker, loadable, _ = service
    loadable.set()
    await worker.engine.until_loaded()
    sent, send = [], Relay._send
    monkeypatch.setattr(Relay, "_send", lambda own, item: sent.append(item) or send(own, item))
    monkeypatch.setattr("service.answers.relay._MOST_UNREAD", 8)
    await anext(pieces := stream(worker, 1000, 4))
    await until(lambda: not worker.admitted and not worker.engine.thread.pool_usage().held_by_requests)
    assert len(sent) <= 1 + 8 + 4
    with pytest.raises(RequestError, match="--send-timeout-seconds"):
        await anext(pieces)


async def test_a_slow_reader_gets_every_token(service, monkeypatch):
    worker, loadable, _ = service
    loadable.set()
    await worker.engine.until_loaded()
    monkeypatch.setattr("service.answers.relay._MOST_UNREAD", 2)
    worker.settings = replace(worker.settings, send_timeout_seconds=3600)
    async with asyncio.timeout(60):
        *_, ending = [await asyncio.sleep(0.02, piece) async for piece in stream(worker, 40)]
    assert ending.tokens == 40


async def test_a_stop_string_frees_the_engine_though_nobody_reads(service):
    worker, loadable, _ = service
    loadable.set()
    await worker.engine.until_loaded()
    query = Query([Prompt((5, 6))], BlendSettings("full"), Sampling(1000, 0), [], 1, None, Rules(), Parsing(), 0)
    *deltas, _ = [piece async for piece in worker.answer([], replace(query, sampling=Sampling(30, 0)))]
    stop = next(delta.text for delta in deltas[5:] if delta.text)
    worker.settings = replace(worker.settings, send_timeout_seconds=3600)
    await anext(pieces := worker.answer([], replace(query, stops=[stop])))
    await until(lambda: not worker.admitted)
    *_, ending = [piece async for piece in pieces]
    assert (ending.finishes, ending.tokens <= 30) == (["stop"], True)
