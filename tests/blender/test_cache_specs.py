"""The pool, the segment files, staging and the correction, on layers of every kind side by side."""

from contextlib import closing
from dataclasses import replace

import pytest
import torch

from blender.kvcache.block_table import BlockTable
from blender.kvcache.pool import KVCacheConfig, Pool
from blender.kvcache.segment_keys import Recipe, SegmentKeys
from blender.kvcache.staging import Staging, runs_of
from blender.method.correction import pack, unpack
from blender.profile import Knots
from blender.prompt import Lookup, Span
from blender.specs import CacheSpec
from storage.catalog.catalog import Catalog
from storage.keys import Scope
from storage.kv.loading import Loading
from storage.kv.segment import SegmentKV
from storage.kv.segment_store import SegmentStore
from storage.kv.segment_writer import SegmentWriter
from tests.support.rig import built

NARROW, WIDE, STATE = CacheSpec(2, 2, 16, 70), CacheSpec(2, 1, 48), CacheSpec.delta_net(3, 16, 32, 4)
SPECS = (NARROW, STATE, replace(NARROW, source=0), WIDE, STATE, replace(WIDE, source=3))


def with_specs(llama, specs):
    return replace(model := built(llama), geometry=replace(model.geometry, specs=specs))


def test_a_fork_shares_a_state_and_a_sequence_keeps_only_those_that_it_needs(llama):
    pool = Pool(KVCacheConfig(with_specs(llama, SPECS)), 60)
    assert (pool.pages[2].data_ptr(), pool.pages[5].data_ptr()) == (pool.pages[0].data_ptr(), pool.pages[3].data_ptr())
    with BlockTable(pool) as first:
        first.states.want([100])
        for start, ends in ((0, [100, 150]), (150, [200]), (200, [201])):
            first.states.reserve(start, ends)
        assert (sorted(first.states.held), free := pool.free) == ([100, 200, 201], 60 - 3 * pool.config.state_blocks)
        with first.fork(200) as second:
            assert (list(second.states.held), pool.free) == ([200], free)
            with pytest.raises(ValueError, match="no recurrent state"):
                second.states.reserve(150, [151])
    assert pool.free == pool.blocks


@pytest.mark.parametrize(("layers", "heads", "kv_heads"), [(24, 16, 2), (48, 32, 2), (64, 48, 4)])
def test_the_states_of_qwens_sizes_nearly_fill_their_blocks(llama, layers, heads, kv_heads):
    state = CacheSpec.delta_net(heads, 128, 128, 4)
    specs = (state, state, state, CacheSpec(2, kv_heads, 256)) * (layers // 4)
    config, needed = KVCacheConfig(with_specs(llama, specs), torch.bfloat16), layers * 3 * heads * state.width
    assert needed <= config.state_blocks * config.block_bytes < 1.06 * needed


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8])
@pytest.mark.parametrize(
    ("counts", "heads"), [((12, 3), (1, 1)), ((20, 4), (2, 2)), ((25, 5), (8, 2)), ((50, 10), (16, 4))]
)
def test_the_blocks_of_gemma_4s_sizes_are_nearly_full(llama, counts, heads, dtype):
    specs = (CacheSpec(2, heads[0], 256, 512),) * counts[0] + (CacheSpec(2, heads[1], 512),) * counts[1]
    config = KVCacheConfig(with_specs(llama, specs), dtype)
    needed = sum(spec.page_bytes(str(dtype).removeprefix("torch.")) for spec in specs)
    assert needed <= len(config.groups) * config.block_bytes < 1.06 * needed


def test_each_layer_comes_back_from_its_file_in_its_own_shape(llama, tmp_path):
    keys = SegmentKeys("model", with_specs(llama, SPECS).geometry, Recipe(), "float16")
    spans = [Span((7,) * 5, range(5), range(1, 4), range(1, 4)), Span((8,) * 9, range(5, 14), range(5, 14), range(9))]
    hits, written = [Lookup(span, keys.key(Scope(), span.segment), "disk") for span in spans], []
    with closing(Catalog(tmp_path)) as catalog:
        for hit in hits:
            written.append(segment := SegmentKV.blank(keys.shape(len(hit.span.segment))))
            for layer in (0, 3):
                segment.layer(layer).normal_()
            SegmentWriter(catalog.disk).write(hit.key, segment)
        shapes = {hit.key: segment.shape for hit, segment in zip(hits, written, strict=True)}
        with Loading(SegmentStore(catalog.disk, 0), shapes, runs_of(keys.shape(1))) as loading:
            staged = {layer: Staging(hits, loading, torch.device("cpu")).kv(layer) for layer in (0, 3)}
    for layer, found in staged.items():
        first, second = (segment.layer(layer) for segment in written)
        assert torch.equal(found, torch.cat([first[:, :, 1:4], second], dim=2))
    assert staged[3].shape == (2, 1, 12, 48)
    assert not any(name.startswith(("layer.001", "layer.002", "layer.004", "layer.005")) for name in written[0].parts())


def test_the_correction_has_a_table_for_each_layer_with_kv_of_its_own(llama):
    tables = {0: torch.randn(2, 2, 3, 16), 3: torch.randn(2, 1, 3, 48)}
    correction = pack(Knots(position=(1,), from_start=(0,), from_end=(0,)), tables.values())
    found = unpack(correction, with_specs(llama, SPECS).geometry, torch.device("cpu"))
    torch.testing.assert_close(found, tables, atol=0.02, rtol=0)
