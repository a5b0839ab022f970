"""Every architecture and rotation against stock transformers, on both sets of kernels."""

import pytest
import torch

from blender.kvcache.block_table import BlockTable
from blender.kvcache.segment_keys import Recipe
from blender.runner import PrefillRows, Runner
from blender.settings import BlendSettings
from blender.work import finish
from service.measure.trials.greedy import greedy
from tests.support import tiny
from tests.support.rig import DOCUMENTS, TARGETS, Rig, kv_layers, snapshot, stock_pass

pytestmark = pytest.mark.parametrize("target", TARGETS)

ATTENDING = [name for name in tiny.VARIANTS if name not in tiny.HYBRIDS]  # test_hybrids.py has the others' blends


@pytest.fixture(params=tiny.VARIANTS)
def folder(request, model_folder):
    return model_folder(request.param)


def close(found, expected, tolerance=1e-4):
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=0)


def test_full_mode_and_ratio_one_give_stock_logits_and_greedy_tokens(folder, target, tmp_path):
    rig, stock = Rig(folder, tmp_path, target, kv_dtype="float16", int8=True), tiny.load_stock(folder)
    rig.store(DOCUMENTS[:3])
    prompt = rig.prompt([DOCUMENTS[2], DOCUMENTS[3], DOCUMENTS[0], DOCUMENTS[2]])
    for settings in (BlendSettings("full"), BlendSettings("blend", 1.0)):
        prefill = rig.prefill(prompt, settings)
        close(prefill.logits[0], stock_pass(stock, prompt.tokens)[0].logits[0, -1])
        answer, _ = greedy(rig.model, prefill.cache, len(prompt.tokens), prefill.logits, 12)
        assert answer == tiny.stock_greedy(stock, prompt.tokens, 12)


def test_a_stored_key_moved_to_any_position_is_the_key_computed_there(folder, target, tmp_path):
    rig, stock = Rig(folder, tmp_path, target), tiny.load_stock(folder)
    tokens = next(rig.builder.cut(DOCUMENTS[1].body)).tokens
    segment = rig.compute(tokens, Recipe(lead_in=""))
    cache = BlockTable.alone(rig.model, 2048)
    for start in (0, 1, 333, 2048 - len(tokens)):
        slot_mapping = cache.slot_mapping(torch.arange(start, start + len(tokens)))
        for layer in kv_layers(rig.model):
            cache.store_kv(layer, segment.layer(layer).to(cache.pool.device), slot_mapping)
        placed, expected = snapshot(cache, start + len(tokens))[:, :, :, start:], stock_pass(stock, tokens, start)[1]
        close(placed[0], expected[0], 1e-4 if rig.model.geometry.is_hybrid else 1e-5)
        if start + len(tokens) <= (rig.model.geometry.scaled_from or 2048):
            close(placed, expected, 1e-3)  # stock's float32 angles lose digits at late positions, which layers pass on


@pytest.mark.parametrize("folder", ATTENDING, indirect=True)
def test_recomputing_any_scattered_subset_over_exact_kv_changes_nothing(folder, target, tmp_path):
    rig = Rig(folder, tmp_path, target)
    tokens = rig.prompt().tokens
    output, exact = stock_pass(tiny.load_stock(folder), tokens)
    for seed, share in enumerate([0.0, 0.03, 0.3, 0.9]):
        wanted = torch.rand(len(tokens), generator=torch.Generator().manual_seed(seed)) < share
        positions = wanted.index_fill(0, torch.tensor(len(tokens) - 1), True).nonzero()[:, 0]
        cache = BlockTable.alone(rig.model, len(tokens))
        for layer, kv in enumerate(exact.index_fill(3, positions, 9.0).to(rig.model.kernels.device)):
            spec = rig.model.geometry.specs[layer]
            slots = cache.slot_mapping(torch.arange(len(tokens))).slots[cache.pool.config.layer_to_group[layer][0]]
            rig.model.kernels.store_kv(kv[:, : spec.kv_heads, :, : spec.width], cache.pool.pages[layer], slots)
        finish(Runner().run(rows := PrefillRows(cache, torch.tensor(tokens)[positions], positions, len(positions))))
        close(rows.logits(), output.logits[0, positions])
        close(snapshot(cache, len(tokens)), exact)


@pytest.mark.parametrize(
    ("kv_dtype", "tolerance"), [("float32", 1e-4), ("float16", 5e-3), ("bfloat16", 5e-2), ("int8", 0.15)]
)
@pytest.mark.parametrize("folder", ATTENDING, indirect=True)
def test_blending_segments_stored_with_their_true_context_gives_stock_logits(
    folder, target, tmp_path, kv_dtype, tolerance
):
    """The whole path from the files, at ratios between 0 and 1, where a wrong mask or rotation would show."""
    lead_in = DOCUMENTS[3].body
    rig = Rig(folder, tmp_path, target, kv_dtype=kv_dtype, recipe=Recipe(lead_in=lead_in))
    rig.store(DOCUMENTS[:1])
    prompt = rig.prompt([DOCUMENTS[3], DOCUMENTS[0], DOCUMENTS[1]], system=None)
    expected = stock_pass(tiny.load_stock(folder), prompt.tokens)[0].logits[0, -1]
    for selector in ("full-view", "digest", "deviation", "leading"):
        for ratio in (0.0, 0.4):
            prefill = rig.prefill(prompt, BlendSettings("blend", ratio, selector))
            assert [span.source for span in prefill.report.spans] == ["miss", "disk", "miss"]
            assert prefill.report.reused_tokens > 30
            close(prefill.logits[0], expected, tolerance)


@pytest.mark.parametrize("kind", ["llama", "mistral", "qwen2", "qwen3", "gemma2", "phi3"])
def test_a_bfloat16_checkpoint_is_exact_in_float32_and_near_in_bfloat16(kind, target, tmp_path):
    folder = tiny.save_model(tmp_path / "model", kind, dtype=torch.bfloat16, pad_token_id=0)
    for dtype, tolerance in (("float32", 1e-4), ("bfloat16", 0.25)):
        rig = Rig(folder, tmp_path, target, dtype=dtype)
        expected = stock_pass(tiny.load_stock(folder), rig.prompt().tokens)[0].logits[0, -1]
        close(rig.prefill(rig.prompt(), BlendSettings("full")).logits[0], expected, tolerance)
