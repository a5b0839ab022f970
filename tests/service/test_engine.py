"""The engine and the routes that watch it, with work that the test holds still."""

import asyncio
import threading
from dataclasses import replace
from unittest.mock import Mock

import httpx
import pytest

from blender.engine.scheduler import Request
from blender.prompt import Prompt
from blender.settings import BlendSettings, Sampling
from service.engine import Engine, Priority
from service.http.app import create_app
from service.http.state import AppState
from service.runtime.worker import Worker
from service.settings import ServerSettings
from storage.catalog.catalog import Catalog
from tests.support.rig import Rig

QUESTION = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def service(llama, tmp_path):
    """An engine that loads once `loadable` is set, stalls at once and lets one request wait; and a client."""
    blender, loadable = Rig(llama, tmp_path).blender, threading.Event()
    engine = Engine(lambda: loadable.wait() and blender, max_waiting=1, stall_seconds=0)
    engine.start()
    app = create_app(AppState(Worker(ServerSettings(store=tmp_path), engine, Catalog(tmp_path))))
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost") as client:
        yield engine, loadable, client
    loadable.set()
    engine.stop()


async def hold(engine, loadable):
    """Occupies the engine until the returned event is set."""
    loadable.set()
    running, release = threading.Event(), threading.Event()
    task = asyncio.create_task(engine.run(Priority.QUERY, lambda *_: running.set() or release.wait(60)))
    await asyncio.to_thread(running.wait)
    return task, release


async def statuses(client):
    return [(await client.get(path)).status_code for path in ("/health", "/ready", "/v1/models")]


async def test_health_and_readiness_follow_loading_stalling_and_death(service):
    engine, loadable, client = service
    assert await statuses(client) == [200, 503, 200]
    assert (await client.post("/v1/chat/completions", json=QUESTION)).json()["error"]["code"] == "model_loading"
    task, release = await hold(engine, loadable)
    assert await statuses(client) == [503, 503, 200]
    release.set()
    await task
    assert await statuses(client) == [200, 200, 200]
    engine.stop()
    assert await statuses(client) == [503, 503, 200]


async def test_requests_past_the_waiting_limit_get_429_and_the_others_finish(service):
    engine, loadable, client = service
    task, release = await hold(engine, loadable)
    requests = [asyncio.create_task(client.post("/v1/chat/completions", json=QUESTION)) for _ in range(3)]
    refused = await next(asyncio.as_completed(requests))
    assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
    release.set()
    await task
    assert sorted(response.status_code for response in await asyncio.gather(*requests)) == [200, 200, 429]


async def test_queries_go_before_precompute_and_cancelled_work_never_starts(service):
    engine, loadable, _ = service
    task, release = await hold(engine, loadable)
    order = []
    queued = [
        asyncio.create_task(engine.run(priority, lambda *_, name=name: order.append(name)))
        for name, priority in [("precompute", Priority.PRECOMPUTE), ("gone", Priority.QUERY), ("query", Priority.QUERY)]
    ]
    await asyncio.sleep(0)
    queued[1].cancel()
    await asyncio.wait([queued[1]])
    release.set()
    await asyncio.gather(task, queued[0], queued[2])
    assert order == ["query", "precompute"]


async def test_background_work_lets_a_query_run_between_its_layers_and_then_goes_on(service):
    engine, loadable, _ = service
    loadable.set()
    order, started = [], threading.Event()

    def background(_, pulse):
        started.set()
        while not order:
            pulse()
        order.append("background")

    task = asyncio.create_task(engine.run(Priority.LEARN, background))
    await asyncio.to_thread(started.wait)
    await asyncio.wait_for(engine.run(Priority.QUERY, lambda *_: order.append("query")), 60)
    await task
    assert order == ["query", "background"]


async def test_a_failed_task_leaves_the_engine_working(service):
    engine, loadable, _ = service
    loadable.set()
    with pytest.raises(ZeroDivisionError):
        await engine.run(Priority.QUERY, lambda *_: 1 / 0)
    assert await engine.run(Priority.QUERY, lambda *_: 7) == 7


async def test_a_precompute_that_a_client_waits_for_gets_turns_while_queries_never_end(service):
    engine, loadable, _ = service
    loadable.set()
    scheduler = (await asyncio.wrap_future(engine.startup)).scheduler
    endless = Request(
        Prompt((5, 6)), BlendSettings(), Sampling(2000), 1, listener := Mock(**{"cancelled.return_value": False})
    )
    listener.end.side_effect = lambda _: scheduler.submit(replace(endless, first=None))
    await engine.run(Priority.QUERY, lambda *_: scheduler.submit(endless))
    try:
        assert await asyncio.wait_for(
            engine.run(Priority.PRECOMPUTE, lambda _, pulse: [pulse(), scheduler.busy][1]), 60
        )
    finally:
        listener.cancelled.return_value = True
