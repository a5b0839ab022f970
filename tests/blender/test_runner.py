"""Rows that share a pass, and a decode step that is captured once and replayed."""

import itertools
from unittest.mock import Mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from blender.engine.decode import Decoder, Input
from blender.kernels.plain import PlainKernels, _attend
from blender.kvcache.block_table import BlockTable
from blender.method.precompute import in_passes
from blender.models.layers import DecoderLayer
from blender.prompt import Prompt
from blender.runner import PrefillRows, Runner, extend
from blender.work import finish
from tests.support import tiny
from tests.support.engines import BLEND, Loop, ask
from tests.support.rig import DOCUMENTS, TARGETS, Rig, stock_pass


@pytest.fixture
def passes(monkeypatch):
    """How many rows each pass has in the first attention layer. Every turn takes the same time, so turns alternate."""
    monkeypatch.setattr("blender.engine.loop.time", Mock(perf_counter=itertools.count().__next__))
    sizes, step = [], DecoderLayer.__call__

    def first(batch):
        return getattr(batch, "_members", [batch])[0]

    def noting(layer, batch):
        sizes.extend([len(batch.state)] if layer.index == first(batch).model.geometry.attending[0] else [])
        step(layer, batch)

    monkeypatch.setattr(DecoderLayer, "__call__", noting)
    return sizes


def prompts(*lengths):
    return [ask(Prompt(tuple(range(5 + n, 5 + n + length))), tokens=1) for n, length in enumerate(lengths)]


def check(folder, request):
    expected = stock_pass(tiny.load_stock(folder), request.prompts[0].tokens)[0].logits[0, -1]
    torch.testing.assert_close(request.listener.logits[0][0], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("variant", ["llama", "gemma4", "gemma4-moe", "deepseek-v3", "qwen3.5"])
def test_short_prompts_share_a_pass_within_the_budget(model_folder, variant, target, tmp_path, passes):
    rig, requests = Rig(model_folder(variant), tmp_path, target), prompts(20, 9, 30, 25, 25)
    passes.clear()
    Loop(rig, *requests).drain()
    assert passes == [59, 50]
    for request in requests:
        check(model_folder(variant), request)


def test_blends_share_their_passes_and_answer_as_they_do_alone(llama, tmp_path, passes):
    rig = Rig(llama, tmp_path, memory=1 << 24)
    rig.store()
    rig.runtime.prefiller.runner.budget = 400
    given = [rig.prompt(DOCUMENTS[:2]), rig.prompt(DOCUMENTS[2:])]
    alone, together = [rig.prefill(prompt, BLEND) for prompt in given], [ask(prompt, BLEND, 1) for prompt in given]
    passes.clear()
    Loop(rig, *together).drain()
    assert len(passes) == 2  # the probes, and then the blends
    for request, prefill in zip(together, alone, strict=True):
        torch.testing.assert_close(request.listener.logits[0][0], prefill.logits[0], atol=1e-5, rtol=0)


def test_one_that_is_cancelled_or_fails_leaves_the_pass_and_the_others_go_on(llama, tmp_path, monkeypatch):
    rig, (good, leaving, failing) = Rig(llama, tmp_path), prompts(10, 11, 12)
    attend = PrefillRows.attend
    monkeypatch.setattr(
        PrefillRows,
        "attend",
        lambda rows, layer, *rest: [1 / (layer + len(rows.state) - 14), attend(rows, layer, *rest)][1],
    )
    loop, under_way = Loop(rig, good, leaving, failing), lambda: rig.runtime.prefiller.runner._under_way
    loop.until(lambda: [rows.layer for rows in under_way()] == [1, 1, 1])
    leaving.listener.cancelled = True
    loop.drain()
    check(llama, good)
    assert (leaving.listener.tokens, type(failing.listener.error), under_way()) == ({}, ZeroDivisionError, [])


@pytest.mark.parametrize("variant", ["llama", "gemma4", "qwen3.5"])
def test_segments_that_share_a_pass_get_the_kv_that_they_do_alone(model_folder, variant, tmp_path, passes):
    compute = Rig(model_folder(variant), tmp_path, kv_dtype="int8").runtime.precomputer.compute
    segments = [range(5, 5 + length) for length in (60, 1, 200, 64, 187, 512, *[70] * 7, *[1] * 3)]
    alone, groups = [finish(compute(tokens))[0] for tokens in segments], list(in_passes(segments, len))
    passes.clear()
    together = [segment for group in groups for segment in finish(compute(*group))]
    assert (list(map(len, groups)), len(passes)) == ([5, 1, 8, 2], 4)
    for one, other in zip(together, alone, strict=True):
        torch.testing.assert_close(one.parts(), other.parts(), atol=0, rtol=0)


def test_layers_that_share_kv_see_only_the_rows_that_give_logits(model_folder, tmp_path, monkeypatch):
    model, seen, step = Rig(model_folder("gemma4"), tmp_path).model, [], DecoderLayer.__call__
    monkeypatch.setattr(DecoderLayer, "__call__", lambda own, batch: seen.append(len(batch.state)) or step(own, batch))
    for outputs in (2, 0):
        finish(extend(BlockTable.alone(model, 9), range(9), 0, outputs=outputs, runner=Runner()))
    assert seen == [9, 9, 9, 9, 2, 2, 9, 9, 9, 9]


class Graph(TorchDispatchMode):
    """As a CUDA graph does, it replays operations on the memory that they had, with the numbers that they had."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        assert not {torch.Tag.data_dependent_output} & set(operation.tags), f"{operation} waits for the device"
        result = operation(*arguments, **options or {})
        self.operations.append((operation, arguments, options or {}, result))
        return result

    def replay(self):
        new = {}

        def renewed(old):
            return new.get(id(old), old)

        for operation, arguments, options, result in self.operations:
            arguments, options = tree_map_only(torch.Tensor, renewed, (arguments, options))
            last = operation(*arguments, **options)
            new.update(zip(map(id, tree_leaves(result)), tree_leaves(last), strict=True))
        return last


def masked_step(kernels, queries, pages, metadata, scoring, chosen):
    """The plain kernels' own reads the lengths, which costs a CPU nothing. This takes them as Triton's does."""
    positions, rows = torch.arange(metadata.end), []
    for row, table in enumerate(metadata.tables):
        mask = (metadata.first[row] <= positions) & (positions <= metadata.last[row])
        kv = kernels._gather(pages, table, metadata.end).masked_fill(~mask[:, None], 0)
        rows.append(_attend(queries[:, row, None], kv, mask[None, None], scoring, None))
    return torch.cat(rows)


@pytest.mark.parametrize("variant", ["llama", "gemma4", "gemma4-moe", "qwen3-moe", "deepseek-v3", "qwen3-next"])
def test_a_decode_step_that_is_captured_once_gives_stock_logits_at_other_lengths(
    model_folder, variant, tmp_path, monkeypatch
):
    monkeypatch.setattr(PlainKernels, "step", masked_step)
    pool, tokens = Rig(model_folder(variant), tmp_path, "torch").runtime.pool, list(range(5, 205))
    expected, decoder = stock_pass(tiny.load_stock(model_folder(variant)), tokens)[0].logits[0], Decoder(pool, 4)

    def load(*lengths):
        caches = [BlockTable(pool) for _ in lengths]
        for cache, length in zip(caches, lengths, strict=True):
            finish(extend(cache, tokens[:length], 0))
        decoder.load([Input(cache, tokens[length], length) for cache, length in zip(caches, lengths, strict=True)])
        return expected[list(lengths)]

    load(3, 10)
    with pytest.MonkeyPatch.context() as patch, Graph() as graph:
        for name in ("tolist", "numpy", "cpu"):
            patch.setattr(torch.Tensor, name, Mock(side_effect=AssertionError(f"{name} waits for the device")))
        finish(decoder.run(2))
    for lengths in ((64, 199), (130, 1)):
        wanted = load(*lengths)
        torch.testing.assert_close(graph.replay(), wanted, atol=2e-4, rtol=0)


def test_rows_that_keep_all_of_themselves_in_a_shared_layer_still_get_its_result(llama, tmp_path):
    class Keeping(PrefillRows):
        def attend(self, layer, queries, kv):
            return super().attend(layer, self.keep(torch.ones(len(self.state), dtype=torch.bool), queries), kv)

    model, tokens = Rig(llama, tmp_path).model, torch.arange(9)
    both = [kind(BlockTable.alone(model, 9), tokens, tokens, 1) for kind in (Keeping, PrefillRows)]
    finish(Runner(18).run(*both))
    torch.testing.assert_close(both[0].logits(), both[1].logits())
