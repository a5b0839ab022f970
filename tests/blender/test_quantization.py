"""--quantization, and keys with large biases in an int8 store."""

import copy
import random

import gguf
import pytest
import safetensors.torch
import torch

from blender.errors import ModelError
from blender.forms import Form
from blender.gguf.file import HELD_AS
from blender.kernels.blocks import widen
from blender.kernels.interface import Norm, Projection
from blender.kernels.plain import PlainLinear
from blender.loading.checkpoint import Checkpoint
from blender.loading.quantizer import quantize
from blender.settings import BlendSettings
from blender.sizing.plan import make_plan
from blender.sizing.workload import Workload
from blender.work import finish
from tests.support import tiny
from tests.support.kernel_sets import COMPILED, ON_X86_LINUX, kernels_for
from tests.support.rig import Rig, all_logits, snapshot

pytestmark = pytest.mark.usefixtures("several_threads")

TOKENS = random.Random(0).choices(range(700), k=80)
FORMS = [Form(8), Form(5), Form(5, True), Form(4), Form(4, True, True), Form(5, True, True), Form(6, nested=True)]
FORMS += [HELD_AS["Q2_K"], HELD_AS["IQ4_XS"], HELD_AS["IQ3_S"], HELD_AS["TQ1_0"]]


def largest_whole(name, bits, int8):
    """What a block's largest activation is rounded to. Without VNNI, 16-bit sums leave a digit 7 bits."""
    has_vnni = name.startswith("native") and torch.cpu.get_capabilities().get("avx512_vnni")
    shift = (
        8 if has_vnni or name.startswith("arm") or (name.startswith("native") and not ON_X86_LINUX) or bits == 4 else 7
    )
    return (2 ** (shift - 1) - 1) * (1 if int8 else 2**shift)


def rounding_deviation(projection, x, largest):
    """Each output's standard deviation, when each activation is off by up to half of its block's step."""
    x = torch.nn.functional.rms_norm(x, x.shape[1:], projection.norm.weight, 1e-6)
    weight, size = widen(projection.weight)[:, : x.shape[1]], 16 if projection.weight.form.bits == 6 else 32
    steps = torch.cat([block.abs().amax(1, keepdim=True).expand_as(block) for block in x.split(size, 1)], 1) / largest
    deviation = (steps.square() @ weight.square().T / 12).sqrt()
    if not projection.gate:
        return deviation
    (gate, up), (of_gate, of_up) = (x @ weight.T + projection.bias).chunk(2, 1), deviation.chunk(2, 1)
    return torch.hypot(1.1 * up * of_gate, torch.nn.functional.silu(gate) * of_up) + of_gate * of_up  # silu' < 1.1


@pytest.mark.parametrize("name", [name for name in COMPILED if name.endswith("-float32")])
@pytest.mark.parametrize("form", FORMS, ids=str)
@pytest.mark.parametrize("gate", [None, "silu"])
def test_the_kernel_computes_on_the_levels_and_a_row_does_not_depend_on_its_batch(name, form, gate):
    torch.manual_seed(0)
    inputs = 512 if form.nested else 200
    blocks, x = quantize(torch.randn(74, inputs) / 20, form), torch.randn(23, inputs)
    projection = Projection(blocks, torch.randn(74), Norm(torch.rand(inputs), 1e-6), gate)
    linear = kernels_for(name).linear(projection, int8=True)
    expected = PlainLinear(projection, torch.device("cpu"), torch.float32)(x)
    for int8 in (False, True):
        deviation = rounding_deviation(projection, x, largest_whole(name, form.bits, int8))
        found = linear(x, int8=int8)
        assert ((found - expected).abs() <= 5 * deviation + 2e-5).all()  # the last term is float32's own
        assert torch.equal(torch.cat([linear(row, int8=int8) for row in x.split(1)]), found)


@pytest.mark.parametrize(("form", "peer"), [(Form(8), "Q8_0"), (Form(5), "Q5_0"), (Form(4, True, True), "Q4_1")])
def test_rounding_loses_no_more_than_gguf_does_with_as_many_levels(form, peer):
    torch.manual_seed(0)
    weight, kind = torch.distributions.StudentT(5).sample((64, 512)) / 50, gguf.GGMLQuantizationType[peer]
    weight[0], weight[1, :32] = 0, 0.25
    theirs = torch.tensor(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind))
    assert (widen(quantize(weight, form)) - weight).norm() <= (theirs - weight).norm()


@pytest.mark.parametrize(
    "variant",
    ["llama-bias", "qwen3", "gemma2", "phi3", "qwen3-moe", "deepseek-v3", "gemma4", "granite4", *tiny.HYBRIDS],
)
def test_full_prefill_is_exact_for_the_quantised_weights_and_plan_counts_them(variant, tmp_path):
    kind, overrides = tiny.VARIANTS[variant]
    folder = tiny.save_model(
        tmp_path,
        kind,
        **overrides
        | {"hidden_size": 256, "num_attention_heads": 16, "initializer_range": 0.05}
        | ({"num_key_value_heads": 16} if "deepseek" in kind or "llama" in kind else {}),
    )
    checkpoint, stock = Checkpoint.load(folder, "int4"), copy.deepcopy(tiny.load_stock(folder))
    kept = sum(
        weight.nbytes // 2
        for name, weight in stock.named_parameters()
        if weight.ndim > 1 and not checkpoint.weights.is_matrix(name, weight)
    )
    for (name, weight), own in zip(stock.named_parameters(), checkpoint.source.parameters(), strict=True):
        for expert, rows in _parts(weight) if checkpoint.weights.is_matrix(name, weight) else ():
            rows.copy_(widen(blocks := checkpoint.weights.matrix(own, expert)))
            if isinstance(blocks, torch.Tensor):
                kept += blocks.nbytes // 2
                continue
            kept += blocks.levels.numel() * blocks.form.bits // 8 + blocks.units.nbytes
            kept += 0 if blocks.factors is None else blocks.factors.nbytes
    found, expected = all_logits(checkpoint.build("cpu", "float32"), TOKENS), stock(torch.tensor([TOKENS])).logits[0]
    assert (found - expected).abs().amax(1).quantile(0.9) < 5e-3  # rounding may tip a token's choice of experts
    assert make_plan(folder, Workload((9,), quantization="int4")).weight_bytes == kept


def _parts(weight):
    return enumerate(weight) if weight.ndim == 3 else [(None, weight)]


def test_each_form_has_its_own_kv_and_all_share_a_profile(llama):
    forms = [Checkpoint.load(llama, quantization) for quantization in (None, "int8", "int4")]
    assert len({one.fingerprint for one in forms}) == 3
    assert {one.profile(None).fingerprint for one in forms} == {forms[0].fingerprint}
    assert [one.build().weights for one in forms] == ["float32", "int8", "int4"]


@pytest.fixture(scope="module")
def biased(tmp_path_factory):
    """As in Qwen2, the bias is on channels that hardly rotate."""
    folder = tiny.save_model(tmp_path_factory.mktemp("biased"), "qwen2", rope_parameters={"rope_theta": 1e12})
    weights = safetensors.torch.load_file(f"{folder}/model.safetensors")
    for name, weight in weights.items():
        if name.endswith("k_proj.bias"):
            weight[7::8] = 450
    safetensors.torch.save_file(weights, f"{folder}/model.safetensors")
    return folder


def blended(folder, store, kv_dtype, selector):
    rig = Rig(folder, store, kv_dtype=kv_dtype, shift=False)
    rig.store()
    return rig.prefill(rig.prompt(), BlendSettings("blend", 0.01, selector))


@pytest.mark.parametrize("selector", ["full-view", "digest"])
def test_large_key_biases_cost_an_int8_store_nothing(biased, selector, tmp_path):
    found, expected = (blended(biased, tmp_path, dtype, selector) for dtype in ("int8", "float32"))
    assert (found.logits - expected.logits).abs().max() < 0.1


def test_the_self_check_sees_what_keeping_the_bias_would_lose(biased, tmp_path, monkeypatch):
    monkeypatch.setattr("blender.kvcache.stored_form.StoredForm._bias", lambda *_: None)
    with pytest.raises(ModelError, match=r"stored as int8.*--kv-dtype float16"):
        Rig(biased, tmp_path, kv_dtype="int8")


@pytest.mark.parametrize("variant", tiny.VARIANTS)
def test_int4_kv_is_placed_within_its_rounding_of_float32_kv_in_every_family(model_folder, tmp_path, variant):
    placed = {}
    for kv_dtype in ("int4", "float32"):
        (rig := Rig(model_folder(variant), tmp_path, kv_dtype=kv_dtype)).store()
        prompt = rig.prompt()
        placed[kv_dtype] = snapshot(rig.prefill(prompt, BlendSettings("blend", 0)).cache, len(prompt.context))
        assert rig.prefill(prompt, BlendSettings("blend", 0.3, "digest")).logits.isfinite().all()
    assert 0.02 < (placed["int4"] - placed["float32"]).norm() / placed["float32"].norm() < 0.13


def test_precompute_is_in_int8_where_the_profile_says_so_and_keeps_its_keys(llama, tmp_path):
    exact, quick = Rig(llama, tmp_path), Rig(llama, tmp_path, int8=True)
    found, expected = (finish(rig.runtime.precomputer.compute(range(5, 105)))[0].layer(3) for rig in (quick, exact))
    assert 1e-3 < (found - expected).norm() / expected.norm() < 0.1
    assert exact.runtime.segment_keys.model == quick.runtime.segment_keys.model


@pytest.fixture
def wide(tmp_path, monkeypatch):
    """A model whose rows are whole groups, so that it has matrices of 4 bits, and a cache folder of its own."""
    monkeypatch.setattr("blender.loading.checkpoint.cache_folder", lambda: tmp_path / "cache")
    return tiny.save_model(tmp_path / "model", "llama", hidden_size=256, num_attention_heads=16, num_key_value_heads=4)


def int4_logits(folder):
    return all_logits(Checkpoint.load(folder, "int4").build("cpu", "float32"), TOKENS)


def test_a_second_start_rounds_only_what_is_damaged_and_gives_the_same_logits(wide, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("blender.loading.rounding._REPORT_SECONDS", 0)
    caplog.set_level("INFO")
    expected = int4_logits(wide)
    assert "Quantising the weights" in caplog.text

    rounded = []
    monkeypatch.setattr("blender.loading.rounding.quantize", lambda *given: rounded.append(1) or quantize(*given))
    assert torch.equal(int4_logits(wide), expected)
    assert not rounded

    cut, changed, *_ = sorted(tmp_path.glob("cache/quantized/*/*"))
    cut.write_bytes(cut.read_bytes()[:-100])
    changed.write_bytes(changed.read_bytes()[:-100] + bytes(100))
    assert torch.equal(int4_logits(wide), expected)
    assert len(rounded) == 2


def test_a_second_start_does_not_trim_the_heap_between_layers(wide, monkeypatch):
    trims = []
    monkeypatch.setattr("blender.loading.weights.release_freed_memory", lambda: trims.append(1))

    def trims_of_a_start(quantization):
        checkpoint = Checkpoint.load(wide, quantization)
        trims.clear()
        checkpoint.build("cpu", "float32")
        return len(trims)

    assert trims_of_a_start(None) >= 4
    assert trims_of_a_start("int4") >= 4
    assert trims_of_a_start("int4") == 0


def test_changed_weights_under_the_same_name_are_rounded_anew(wide):
    before = int4_logits(wide)
    weights = safetensors.torch.load_file(f"{wide}/model.safetensors")
    weights = {name: -one if name.endswith("down_proj.weight") else one.clone() for name, one in weights.items()}
    safetensors.torch.save_file(weights, f"{wide}/model.safetensors")
    assert not torch.allclose(int4_logits(wide), before, atol=1e-3)


def test_a_cache_folder_that_cannot_be_written_costs_one_warning(wide, tmp_path, caplog):
    (tmp_path / "cache").write_text("a file in the folder's place")
    assert int4_logits(wide).isfinite().all()
    assert caplog.text.count("cannot be kept") == 1
