"""Who gets the engine's steps. The loop's clock counts them, so nothing here depends on the machine's speed."""

import itertools
from unittest.mock import Mock

import pytest

from blender.engine.loop import BackgroundWork
from blender.prompt import Prompt
from storage.keys import Scope
from tests.support.engines import Heard, Loop, ask, blocks, run
from tests.support.rig import Rig


@pytest.fixture
def rig(llama, tmp_path, monkeypatch):
    monkeypatch.setattr("blender.engine.loop.time", Mock(perf_counter=itertools.count().__next__))
    return Rig(llama, tmp_path)


def prompt(first, length=8, tenant="default"):
    return Prompt((first, *[9] * (length - 1)), scope=Scope(tenant))


def endless_precompute(awaited, urgent=False):
    def work():
        while True:
            layers.append(None)
            yield

    layers = []
    return BackgroundWork(work(), awaited, urgent=urgent), layers


def test_a_small_request_does_not_wait_for_another_requests_many_choices(rig):
    large, small = ask(prompt(5), tokens=50, choices=128), ask(prompt(6), tokens=2)
    loop = Loop(rig, large, max_running=4)
    loop.until(lambda: large.listener.tokens)
    loop.add(small)
    assert loop.until(lambda: small.listener.ended) < 10


def test_a_tenant_does_not_wait_for_all_of_another_tenants_requests(rig):
    crowd, other = [ask(prompt(5 + n, tenant="a")) for n in range(12)], ask(prompt(5, tenant="b"))
    Loop(rig, *crowd, other, max_running=1).until(lambda: other.listener.ended)
    assert [bool(request.listener.ended) for request in crowd] == [True] + [False] * 11


def test_a_small_request_takes_blocks_from_the_choices_behind_it_and_changes_no_answer(llama, rig, tmp_path):
    short, small = Rig(llama, tmp_path, pool=blocks(rig, 8)), ask(prompt(6), tokens=2)
    large, alone = (ask(prompt(5), tokens=30, choices=16) for _ in range(2))
    loop = Loop(short, large)
    loop.until(lambda: len(large.listener.tokens[0]) > 2)
    loop.add(small)
    loop.until(lambda: small.listener.ended)
    assert not large.listener.ended
    loop.drain()
    run(rig, alone)
    assert large.listener.tokens == alone.listener.tokens


def test_a_short_prompt_overtakes_a_long_prefill_which_goes_on_meanwhile(rig):
    long, alone = ask(prompt(5, 900), tokens=3), ask(prompt(5, 900), tokens=3)
    loop, order = Loop(rig, long), []
    long.listener.on_token = lambda _: order.append("long")
    work = iter(range(40))
    loop.step()
    loop.scheduler.prefills[0].work = yield_then(work, loop.scheduler.prefills[0].work)
    loop.add(ask(prompt(6), tokens=1, heard=Heard(lambda _: order.append(next(work)))))
    loop.drain()
    assert 0 < order[0] < 10
    run(rig, alone)
    assert long.listener.tokens == alone.listener.tokens


def yield_then(extra, work):
    """Stands for a model with that many more layers."""
    for _ in extra:
        yield
    return (yield from work)


def test_a_burst_of_plain_chats_prefills_their_system_prompt_once(rig):
    system = "Answer briefly, and only from what you know. " * 12
    burst = [ask(rig.prompt([], system, question=f"{n}: why?")) for n in range(6)]
    Loop(rig, *burst).drain()
    cached, shared = [one.listener.report.prefix_tokens for one in burst], len(rig.model.tokenizer.encode(system).ids)
    assert cached[0] == 0
    assert min(cached[1:]) >= shared


def test_a_paused_request_gets_no_tokens_holds_no_place_and_later_goes_on(rig):
    paused, alone, other = ask(prompt(5)), ask(prompt(5)), ask(prompt(6))
    loop = Loop(rig, paused, other, max_running=1)
    loop.until(lambda: len(paused.listener.tokens[0]) == 3)
    paused.listener.paused = True
    loop.until(lambda: other.listener.ended)
    assert (loop.step(), len(paused.listener.tokens[0])) == (False, 3)
    paused.listener.paused = False
    loop.drain()
    run(rig, alone)
    assert paused.listener.tokens == alone.listener.tokens


def test_a_request_that_waits_for_blocks_takes_those_of_one_that_pauses(llama, rig, tmp_path):
    holder, waiting = ask(prompt(5, 200), tokens=40), ask(prompt(6, 200), tokens=2)
    loop = Loop(Rig(llama, tmp_path, pool=blocks(rig, 7)), holder, waiting)
    loop.until(lambda: len(holder.listener.tokens[0]) == 20)
    assert not waiting.listener.tokens
    holder.listener.paused = True
    while loop.step():
        pass
    assert waiting.listener.ended


def test_requests_that_have_lost_their_places_count_as_waiting(rig):
    loop, counts = Loop(rig, *(ask(prompt(5 + n), tokens=3, choices=4) for n in range(6)), max_running=2), set()
    while loop.step():
        counts.add(loop.scheduler.running)
    assert max(counts) == 2


def test_a_choice_that_is_under_way_does_not_go_behind_those_that_came_later(rig):
    first, later = ask(prompt(5), choices=2), [ask(prompt(6 + n)) for n in range(6)]
    loop = Loop(rig, first, max_running=2)
    loop.until(lambda: len(first.listener.tokens[1]) == 5)
    loop.add(*later)
    loop.until(lambda: len(first.listener.ended) == 2)
    assert sum(bool(request.listener.ended) for request in later) == 1


def test_a_fault_in_foreseeing_a_prefill_does_not_stop_the_loop(rig, monkeypatch):
    plan = rig.runtime.planner.plan  # a prefill's own call has more arguments than a forecast
    monkeypatch.setattr(
        rig.runtime.planner, "plan", lambda *given: plan(*given) if given[2:] or given[0].tokens[0] == 7 else 1 / 0
    )
    monkeypatch.setattr(rig.runtime.prefiller, "load_ahead", Mock(side_effect=OSError))
    requests = [ask(prompt(5 + n, 99), tokens=2) for n in range(3)]
    Loop(rig, *requests).drain()
    assert [request.listener.ended for request in requests] == [[0]] * 3
    assert requests[1].forecasts == {0: None}
    assert rig.runtime.prefiller.load_ahead.called


@pytest.mark.parametrize(
    ("share", "awaited", "expected"), [(0.05, False, 10), (0.3, False, 60), (0, False, 0), (0, True, 40)]
)
def test_precompute_gets_its_share_of_a_busy_engine(rig, share, awaited, expected):
    loop, (precompute, layers) = (
        Loop(rig, ask(prompt(5), tokens=999), background_share=share),
        endless_precompute(awaited),
    )
    loop.precomputes.append(precompute)
    assert all(loop.step() for _ in range(200))
    assert len(layers) == pytest.approx(expected, abs=2)


@pytest.mark.parametrize(
    ("share", "awaited", "expected"), [(0.05, False, [0, 40]), (0.05, True, [40, 0]), (0, False, [0, 0])]
)
def test_embedding_overtakes_only_the_precomputes_that_nobody_awaits(rig, share, awaited, expected):
    loop = Loop(rig, ask(prompt(5), tokens=999), background_share=share)
    precompute, layers = endless_precompute(awaited)
    embedding, batches = endless_precompute(False, urgent=True)
    loop.enqueue(precompute)
    loop.enqueue(embedding)
    assert all(loop.step() for _ in range(200))
    assert [len(layers), len(batches)] == pytest.approx(expected, abs=2)


def test_cancelling_closes_the_work_and_frees_its_blocks(rig):
    request, (precompute, layers) = ask(prompt(5, 300)), endless_precompute(True)
    loop = Loop(rig, request, background_share=0.5)
    loop.precomputes.append(precompute)
    loop.until(lambda: layers)
    assert rig.runtime.pool.free < rig.runtime.pool.blocks
    request.listener.cancelled = precompute.result.cancel()
    assert (loop.step(), precompute.work.gi_frame, request.listener.tokens) == (False, None, {})
    assert rig.runtime.pool.free == rig.runtime.pool.blocks


def test_a_failed_precompute_leaves_the_next_untouched(rig):
    loop, compute = Loop(rig), rig.runtime.precomputer.compute
    loop.precomputes += (bad := BackgroundWork(compute([10**6]), True), good := BackgroundWork(compute([5, 6]), True))
    loop.until(good.result.done)
    assert (type(bad.result.exception()), good.result.result()[0].shape.tokens) == (IndexError, 2)
