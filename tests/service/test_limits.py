"""What is past a limit is refused before it is built."""

import asyncio
import json
import random
import threading
from unittest.mock import Mock

import pytest

from service.errors import RequestError
from service.http.middleware import intake
from service.http.schemas import parsing
from service.ingestion.serving import Ingestor
from service.settings import Limits, ServerSettings
from storage.catalog import listing
from storage.catalog.catalog import Catalog
from storage.document import Document
from storage.keys import Scope
from tests.support.synthetic import put_job


@pytest.mark.parametrize("unit", ["[],", "{},", "1,", '"\\\\",'])
def test_json_of_very_many_values_is_refused_before_it_is_parsed(monkeypatch, unit):
    monkeypatch.setattr(parsing, "from_json", None)
    with pytest.raises(RequestError, match="1,100,000 values"):
        parsing.read_json(f"[{unit * 1_200_000}0]".encode())


def test_brackets_and_commas_within_strings_do_not_count():
    chance = random.Random(0)
    texts = ["".join(chance.choices('[{,:"\\', k=20_000)) for _ in range(150)]
    assert parsing.read_json(json.dumps(texts).encode()) == texts


def test_bodies_in_flight_are_bounded_and_leave_room_for_small_ones():
    async def story():
        done = asyncio.Event()

        async def app(scope, receive, send):
            await receive()
            await done.wait()

        guarded = intake.bounded(app, ServerSettings(limits=Limits(max_body_size=32 << 20)))

        def call(size):
            async def receive():
                return {"type": "http.request", "body": range(size), "more_body": True}

            return asyncio.ensure_future(guarded({"type": "http", "headers": []}, receive, None))

        calls = [call(size) for size in (*[32 << 20] * 4, 1 << 20, 1000)]
        await asyncio.sleep(0)
        done.set()
        return [*await asyncio.gather(*calls, return_exceptions=True), await call(32 << 20)]

    assert [getattr(outcome, "status", None) for outcome in asyncio.run(story())] == [*[None] * 4, 429, None, None]


def test_long_metadata_makes_for_shorter_pages_that_still_hold_every_document(tmp_path, monkeypatch):
    monkeypatch.setattr(listing, "PAGE_CHARACTERS", 2500)
    catalog = Catalog(tmp_path)
    put_job(catalog, Scope(), "c", [Document("A.", str(n), metadata={"m": "x" * 1000}) for n in range(5)])
    page, has_more = catalog.page("default", "c", "", 100)
    assert (len(page), has_more, len(list(catalog.listings("default", "c")))) == (2, True, 5)
    catalog.close()


def test_cancelling_a_job_stops_the_cutting_of_its_text():
    begun, cancelled, left = threading.Event(), threading.Event(), iter(range(100_000))

    def rows(_):
        begun.set()
        assert cancelled.wait(60)
        yield from left

    async def story():
        ingestor = Ingestor(Mock(), Mock(get=lambda *_: {"d": Document("Long.")}))
        job = asyncio.create_task(ingestor.take_step(Mock(rows=rows), "d", (), Mock()))
        assert await asyncio.to_thread(begun.wait, 60)
        job.cancel()
        await asyncio.wait([job])
        cancelled.set()
        ingestor._threads.shutdown()

    asyncio.run(story())
    assert 0 < next(left) < 1000
