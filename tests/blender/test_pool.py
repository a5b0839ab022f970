"""The pool against plain lists, and against `kvblend plan`."""

import random
from pathlib import Path

import pytest
import torch

from blender.errors import PoolFullError
from blender.kvcache.block_table import BlockTable
from blender.kvcache.budget import room_in_cgroups
from blender.kvcache.pool import KVCacheConfig, Pool
from blender.loading.checkpoint import Checkpoint
from blender.profile import SparseSettings
from blender.settings import BlendSettings, MemorySettings
from blender.sizing.plan import make_plan
from blender.sizing.workload import Workload
from blender.work import finish
from service.measure.trials.stored import precompute
from tests.support import tiny
from tests.support.rig import DOCUMENTS, Rig, all_logits, built
from tests.support.synthetic import on_disk


@pytest.mark.parametrize("layout", ["layer-major", "block-major", "head-major"])
@pytest.mark.parametrize(
    ("variant", "dtype"), [("gemma2", torch.float32), ("gemma4", torch.int8), ("deepseek-v3", torch.int8)]
)
def test_forks_writes_and_releases_leave_each_sequence_its_own_kv(model_folder, variant, dtype, layout):
    model, chance = built(model_folder(variant)), random.Random(0)
    pool, sequences = Pool(KVCacheConfig(model, dtype, layout=layout), 14), {}
    assert pool.nbytes == 14 * pool.config.block_bytes
    for mark in range(1, 150):
        cache = chance.choice([BlockTable(pool), *sequences, *sequences])
        marks = sequences.setdefault(cache, [])
        start, action = chance.randint(0, len(marks)), chance.random()
        if action < 0.25:
            free, sequences[cache.fork(start)] = pool.free, marks[:start]
            assert pool.free == free
        elif action < 0.55:
            cache.release()
            del sequences[cache]
        else:
            end = start + chance.randint(1, 100)
            try:
                cache.reserve(start, end)
            except PoolFullError:
                continue
            marks[start:end], slots = [mark] * (end - start), cache.slot_mapping(torch.arange(start, end)).slots
            for layer, (group, _) in list(pool.config.layer_to_group.items())[:4]:
                spec = model.geometry.specs[layer]
                rows = torch.full((spec.planes, spec.kv_heads, end - start, spec.width), mark + layer / 4)
                model.kernels.store_kv(rows, pool.pages[layer], slots[group])
        for cache, marks in sequences.items():
            for layer in range(4):
                assert ((cache.read(layer, len(marks)) - torch.tensor(marks)[:, None] - layer / 4).abs() < 1e-3).all()
    for cache in sequences:
        cache.release()
    assert (pool.free, pool.in_sequences.any()) == (14, False)


@pytest.mark.parametrize("kv_dtype", ["float32", "int8"])
@pytest.mark.parametrize("variant", tiny.VARIANTS)
def test_the_plan_is_what_the_pool_holds_and_what_the_store_writes(model_folder, variant, kv_dtype, tmp_path):
    folder, bits = model_folder(variant), 128 * (variant in ("llama", "gemma3", "deepseek-v3"))
    sparse = SparseSettings(min_tokens=0) if bits else None
    rig = Rig(folder, tmp_path, kv_dtype=kv_dtype, pool=MemorySettings(8 << 20, kv_dtype == "int8", 0), sparse=sparse)
    prompt, pool = rig.prompt(), rig.runtime.pool
    for _ in range(3):
        (cache := rig.prefill(prompt, BlendSettings("full")).cache).trim(length := len(prompt.tokens))
        cache.states.snapshots.clear()  # so that the next line releases them
        cache.states.reserve(length, [length + 1])
    finish(precompute(rig.runtime, prompt.scope, [prompt.tokens[:300]]))

    sizes = {"tokens": (len(prompt.tokens),), "concurrency": (3,), "corpus_tokens": 300}
    plan = make_plan(Path(folder), Workload(**sizes, kv_dtype=kv_dtype, code_bits=bits))
    padding = 0.1 if "gemma4" in variant and kv_dtype == "int8" else 0  # its two pages' scales are of one size
    padding = 0.35 if variant in tiny.HYBRIDS else padding  # a tiny state fills few blocks, and the last one in part
    assert plan.pool_bytes == pytest.approx((pool.blocks - pool.free) * pool.nbytes // pool.blocks, rel=padding)
    assert plan.disk_bytes == pytest.approx(sum(on_disk(tmp_path).values()), rel=0.02)


def test_an_int8_pool_is_smaller_and_nearly_exact(llama, tmp_path):
    rigs = [Rig(llama, tmp_path, pool=MemorySettings(8 << 20, int8)) for int8 in (False, True)]
    rigs[0].store()
    exact, near = (rig.prefill(rig.prompt(DOCUMENTS), BlendSettings("blend", 0.0)) for rig in rigs)
    assert near.cache.pool.config.block_bytes / exact.cache.pool.config.block_bytes == (16 + 4) / (16 * 4)
    assert 0 < (near.logits - exact.logits).abs().max() < 0.15


@pytest.mark.parametrize(
    ("membership", "folder", "limit", "used"),
    [
        ("0::/system.slice/kvblend.service", "system.slice", "memory.max", "anon"),
        ("5:cpu:/a\n4:memory:/docker/unseen", "memory", "memory.limit_in_bytes", "total_rss"),
    ],
)
def test_the_budget_sees_a_limit_on_any_control_group_above_the_process(tmp_path, membership, folder, limit, used):
    (tmp_path / folder / "kvblend.service").mkdir(parents=True)
    (tmp_path / folder / "kvblend.service" / "memory.max").write_text("max")
    (tmp_path / folder / limit).write_text("1000")
    (tmp_path / folder / "memory.stat").write_text(f"file 9\n{used} 300\n")
    assert list(room_in_cgroups(membership, tmp_path)) == [700]


def test_a_short_max_model_len_shortens_the_rotary_tables_and_changes_no_logit(tmp_path):
    folder = tiny.save_model(tmp_path, max_position_embeddings=100_000)
    whole, short = Checkpoint.load(folder), Checkpoint.load(folder)
    short.shorten(2000)
    whole, short = whole.build("cpu", "float32"), short.build("cpu", "float32")
    assert [len(model.layers[0].rotation.cos) for model in (whole, short)] == [100_000, 8192]
    assert torch.equal(all_logits(whole, range(99)), all_logits(short, range(99)))
