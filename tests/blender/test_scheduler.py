"""Batched, pre-empted and sparse decoding, against stock transformers and against each request run alone."""

import itertools
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch

from blender.engine.decode import Decoder
from blender.errors import ModelError
from blender.profile import SparseSettings
from blender.prompt import Prompt
from blender.settings import BlendSettings, MemorySettings
from storage.kv.loading import Loading
from tests.support import tiny
from tests.support.engines import BLEND, FULL, Heard, Loop, ask, blocks, run
from tests.support.rig import DOCUMENTS, TARGETS, Rig, stock_pass

FAMILIES = [
    "llama",
    "mistral",
    "qwen3",
    "gemma2",
    "gemma3",
    "gemma4",
    "gemma4-moe",
    "phi3",
    "smollm3",
    "mixtral",
    "qwen3-moe",
    "deepseek-v2",
    "deepseek-v3",
    *("gpt-oss", "granite", "ministral3", *tiny.HYBRIDS),
]


def same(heard, other, tolerance=1e-4):
    assert (heard.error, heard.tokens) == (None, other.tokens)
    for choice, logits in heard.logits.items():
        torch.testing.assert_close(torch.stack(logits), torch.stack(other.logits[choice]), atol=tolerance, rtol=0)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("variant", FAMILIES)
def test_a_batch_of_unequal_lengths_gives_stock_logits_with_every_block_selected_too(
    model_folder, variant, target, tmp_path
):
    sparse = SparseSettings(min_tokens=100, share=1.0, unblended=True)
    rig, stock = Rig(model_folder(variant), tmp_path, target, sparse=sparse), tiny.load_stock(model_folder(variant))
    blend = BlendSettings("auto")  # with nothing stored it is exact, but may decode sparsely
    requests = [ask(rig.prompt(DOCUMENTS[:n]), blend, 70 - 20 * n, 1 + n % 2) for n in range(3)]
    run(rig, *requests)
    for request in requests:
        assert (request.listener.error, sorted(request.listener.ended)) == (None, list(range(request.choices)))
        for choice, tokens in request.listener.tokens.items():
            expected = stock_pass(stock, [*request.prompts[0].tokens, *tokens[:-1]])[0].logits[0, -len(tokens) :]
            torch.testing.assert_close(torch.stack(request.listener.logits[choice]), expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("variant", ["llama", "gemma3", "qwen3.5"])
def test_in_a_short_pool_requests_wait_or_are_pre_empted_and_answer_as_they_do_alone(model_folder, variant, tmp_path):
    roomy = Rig(model_folder(variant), tmp_path)
    roomy.store()
    short = Rig(model_folder(variant), tmp_path, pool=blocks(roomy, 10 if variant == "llama" else 9))
    orders = [DOCUMENTS[:1], DOCUMENTS[1:2], DOCUMENTS[1::-1], DOCUMENTS[2:3]]
    together, alone = ([ask(roomy.prompt(order), BLEND, 100, 3) for order in orders] for _ in range(2))
    assert run(short, *together).preemptions > 0
    for one, other in zip(together, alone, strict=True):
        run(roomy, other)
        same(one.listener, other.listener)


def test_choices_and_a_shared_prefix_take_no_blocks_until_they_differ(llama, tmp_path):
    rig, used = Rig(llama, tmp_path), []
    prompt, pool = rig.prompt(), rig.runtime.pool
    heard = Heard(lambda _: used.append(pool.blocks - pool.free))
    run(rig, ask(prompt, tokens=2, choices=8, heard=heard))
    whole = -(-len(prompt.tokens) // 64)
    assert (used[0], max(used)) == (whole, whole + 8)  # the prefix cache has the last one too


def test_a_failure_or_a_cancellation_leaves_the_others_untouched(llama, tmp_path):
    rig = Rig(llama, tmp_path)
    good, alone = ask(rig.prompt(), tokens=40), ask(rig.prompt(), tokens=40)
    failing = ask(rig.prompt(DOCUMENTS[:1]), choices=2, heard=Heard(lambda heard: 1 / (3 - len(heard.tokens[0]))))
    leaving = ask(
        rig.prompt(DOCUMENTS[:2]), heard=Heard(lambda heard: setattr(heard, "cancelled", len(heard.tokens[0]) > 3))
    )
    unknown_token = ask(Prompt((5, 10**6)))
    run(rig, good, failing, leaving, unknown_token)
    run(rig, alone)
    same(good.listener, alone.listener)
    assert (type(failing.listener.error), type(unknown_token.listener.error)) == (ZeroDivisionError, IndexError)
    assert (len(leaving.listener.tokens[0]), leaving.listener.ended) == (4, [])


def test_a_step_that_fails_for_one_row_fails_that_request_only(llama, tmp_path, monkeypatch):
    rig, step = Rig(llama, tmp_path), Decoder.stepping
    good, alone, bad = ask(rig.prompt()), ask(rig.prompt()), ask(Prompt((5, 6, 7)))
    monkeypatch.setattr(
        Decoder,
        "stepping",
        lambda own, inputs: [[1 / (one.position - 6) for one in inputs], step(own, inputs)][1],
    )
    run(rig, good, bad)
    run(rig, alone)
    same(good.listener, alone.listener)
    assert isinstance(bad.listener.error, ZeroDivisionError)


def test_steps_go_on_during_a_prefill_while_the_next_requests_kv_loads(llama, tmp_path, monkeypatch):
    rig, events, start = Rig(llama, tmp_path), [], Loading.__init__
    rig.store()
    monkeypatch.setattr("blender.engine.loop._PREFILL_WEIGHT", 0.5)
    monkeypatch.setattr("blender.engine.loop.time", Mock(perf_counter=itertools.count().__next__))
    monkeypatch.setattr(
        Loading,
        "__init__",
        lambda own, store, shapes, order: events.append(len(shapes)) or start(own, store, shapes, order),
    )
    loop = Loop(rig)
    for name, documents in (("a", []), ("b", DOCUMENTS[:2]), ("c", DOCUMENTS[1:])):
        loop.add(ask(rig.prompt(documents), BLEND, 99, heard=Heard(lambda _, name=name: events.append(name))))
    loop.drain()
    assert events[: events.index("b")].count("a") > 4
    assert [event for event in events if event in (2, 3)] == [2, 3]
    assert events.index(3) < events.index("b")


def test_an_answer_ends_where_the_pool_does_and_a_deleted_tenants_turn_is_not_kept(llama, tmp_path):
    rig = Rig(llama, tmp_path, pool=MemorySettings(0))
    loop, request = Loop(rig), ask(Prompt((5, 6, 7)), tokens=999)
    loop.add(request)
    loop.until(lambda: request.listener.tokens)
    loop.scheduler.forget("default")
    loop.drain()
    assert (len(request.listener.tokens[0]), rig.runtime.pool.free) == (64 - 3, rig.runtime.pool.blocks)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("variant", ["llama", "gemma2", "gemma4", "deepseek-v3"])
def test_sparse_decoding_is_the_same_in_any_batch_and_never_serves_full(model_folder, variant, target, tmp_path):
    sparse = SparseSettings(min_tokens=200, layers={0: "dense", 2: "reuse", 3: 0.5}, last_blocks=1)
    rig, dense = (Rig(model_folder(variant), tmp_path, target, sparse=one) for one in (sparse, None))
    rig.store()
    cases = [(DOCUMENTS, BLEND), (DOCUMENTS[:1], BLEND), (DOCUMENTS, FULL), (DOCUMENTS[::-1], BLEND)]
    together, alone, plain = ([ask(rig.prompt(documents), blend, 6, 2) for documents, blend in cases] for _ in range(3))
    run(rig, *together)
    run(dense, *plain)
    for one, other in zip(together, alone, strict=True):
        run(rig, other)
        same(one.listener, other.listener)
    gaps = [
        (a.listener.logits[0][1] - b.listener.logits[0][1]).abs().max() for a, b in zip(together, plain, strict=True)
    ]
    assert [gap > 1e-3 for gap in gaps] == [True, False, False, True]


def test_sparse_settings_decide_the_blocks_the_matrix_and_which_layers_keep_codes(llama, model_folder, tmp_path):
    def sparsity(folder=llama, **settings):
        return Rig(folder, tmp_path, sparse=SparseSettings(min_tokens=0, **settings)).runtime.sparsity

    own = sparsity(layers={0: "dense", 2: "reuse", 3: 0.5}, max_tokens=320)
    searches = own.searches([40, 400, 1000, 1000], [True, True, True, False])
    assert {layer: search.counts.tolist() for layer, search in searches.items()} == {
        1: [3, 7, 16, 63],
        3: [3, 13, 20, 63],
    }
    assert own.codes == replace(own.codes, layers=(1, 3), bytes=16)
    torch.testing.assert_close(own.matrix @ own.matrix.T, 8 * torch.eye(16), atol=1e-5, rtol=0)
    assert not torch.equal(own.matrix, sparsity(seed=1).matrix)
    assert torch.equal(sparsity(matrix=(2 * own.matrix).tolist()).matrix, 2 * own.matrix)
    latent = sparsity(model_folder("deepseek-v3")).matrix
    assert (latent.shape, latent[:32, 128:].any(), latent[32:, :128].any()) == ((48, 256), False, False)
    for wrong in ({"layers": {0: "reuse"}}, {"matrix": [[1.0]]}):
        with pytest.raises(ModelError):
            sparsity(**wrong)


def test_sparsely_decoded_kv_never_serves_full_however_many_turns_it_has_been_through(llama, tmp_path):
    rig = Rig(llama, tmp_path, sparse=SparseSettings(min_tokens=0, unblended=True))
    loop, tokens = Loop(rig), rig.prompt().tokens
    for settings in (BLEND, BLEND, FULL):
        loop.add(request := ask(Prompt(tokens, prefix=len(tokens) - 1), settings))
        loop.drain()
        tokens = (*tokens, *request.listener.tokens[0], 7)
    assert request.listener.report.prefix_tokens == len(rig.prompt().tokens)


def test_a_system_prompt_is_reused_after_it_has_left_the_sliding_window(model_folder, tmp_path):
    rig = Rig(model_folder("mistral"), tmp_path)
    loop, shared = Loop(rig), tuple(range(5, 105))
    for own in (200, 201):
        loop.add(request := ask(Prompt((*shared, *[own] * 300), prefix=399), tokens=2))
        loop.drain()
    assert request.listener.report.prefix_tokens == len(shared)


def test_an_answer_ends_for_its_text_a_stop_token_or_its_length_and_keeps_only_what_counts(llama, tmp_path):
    rig, reasons = Rig(llama, tmp_path), []
    run(rig, whole := ask(rig.prompt()))
    tokens = whole.listener.tokens[0]
    cut = ask(rig.prompt(), heard=Heard(lambda heard: heard.stops.update({0: 3} if len(heard.tokens[0]) == 9 else {})))
    stopped = replace(ask(rig.prompt()), stop_tokens=frozenset([tokens[4]]))
    for request, counted in ((cut, 3), (stopped, tokens.index(tokens[4]) + 1), (ask(rig.prompt()), 20)):
        request.listener.end = lambda choice, reason, sparse: reasons.append(reason)
        Loop(rig, request).drain()
        follow_up = replace(rig.prompt(), tokens=(*rig.prompt().tokens, *tokens, 7))
        assert rig.runtime.planner.plan(follow_up, FULL).known.tokens == len(rig.prompt().tokens) + counted - 1
        rig.runtime.conversations.forget("default")
    assert reasons == ["stop", "stop", "length"]
