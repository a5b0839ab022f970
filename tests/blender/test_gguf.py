"""GGUF files, against transformers on the weights as the `gguf` package dequantises them."""

import random

import gguf
import numpy as np
import pytest
import torch

from blender.errors import ModelError
from blender.gguf.file import FLOAT_TYPES, QUANTIZED_TYPES, GgufFile
from blender.kernels.blocks import widen
from blender.loading.checkpoint import Checkpoint
from blender.loading.gguf_blocks import unpack
from blender.profile import cautious_profile
from blender.sizing.plan import make_plan
from blender.sizing.workload import Workload
from blender.tokenizer.tokenizer import Tokenizer
from tests.support import tiny
from tests.support.gguf_files import write_gguf
from tests.support.hubs import model_hub
from tests.support.rig import TARGETS, all_logits

TOKENS = random.Random(0).choices(range(700), k=140)
TOLERANCE = 5e-3  # of logits whose spread is about 1.5
SMALL = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
ROUNDED = ("IQ2_S", "IQ2_XS")
SCALED_BY_WIDTH = {"query_pre_attn_scalar": 16}
FAMILIES = {
    **{
        name: {}
        for name in ("llama-bias", "llama3", "linear", "yarn", "qwen3", "mixtral", "phi3", "granite", "ministral3")
    },
    "llama-bias": {"num_key_value_heads": 4},
    "qwen2": {"use_sliding_window": False, "sliding_window": None},
    "smollm3": {"no_rope_layer_interval": 4},
    "qwen3-moe": {"mlp_only_layers": [], "moe_intermediate_size": 32},
    "gemma4": {"hidden_size_per_layer_input": 256},
    "gemma4-moe": {},
    "granite4": {},
    "qwen3.5": {},
    "qwen3.5-moe": {},
    "qwen3-next": {"mlp_only_layers": [], "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32},
    "gpt-oss": {"swiglu_limit": 7.0},
    "gemma2": SCALED_BY_WIDTH,
    "gemma3": SCALED_BY_WIDTH
    | {
        **{"layer_types": None, "num_hidden_layers": 7},
        "rope_parameters": tiny.VARIANTS["gemma3"][1]["rope_parameters"]
        | {"sliding_attention": {"rope_type": "default", "rope_theta": 1e4}},
    },
}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """K types need rows of 256."""
    shape = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 16, "num_hidden_layers": 2}
    return tiny.save_model(tmp_path_factory.mktemp("wide"), **shape, initializer_range=0.05)


def check(path, stock, target="compiled", tolerance=TOLERANCE):
    device, compiled = TARGETS[target]
    model = Checkpoint.load(str(path)).build(device, "float32", compiled=compiled)
    expected = stock(torch.tensor([TOKENS])).logits[0]
    torch.testing.assert_close(all_logits(model, TOKENS), expected, atol=tolerance, rtol=0)
    return model


@pytest.mark.parametrize("kind", [kind for kind in (*FLOAT_TYPES, *QUANTIZED_TYPES) if kind not in ROUNDED])
def test_each_type_gives_the_logits_of_its_dequantised_weights(wide, kind, tmp_path):
    assert check(tmp_path / "m.gguf", write_gguf(wide, tmp_path / "m.gguf", kind)).weights == kind


@pytest.mark.parametrize("kind", ROUNDED)
def test_a_type_that_no_form_holds_moves_by_under_a_percent_of_its_largest_level(wide, kind, tmp_path):
    write_gguf(wide, tmp_path / "m.gguf", kind)
    tensor = GgufFile(tmp_path / "m.gguf").tensors["blk.0.ffn_up.weight"]
    expected = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type)).view(-1, 16)
    errors = (widen(unpack(tensor)).view(-1, 16) - expected).abs()
    smallest = expected.abs().amin(1, keepdim=True)  # at least 8, where the largest level is 43
    assert (errors <= 0.01 * 43 / 8 * smallest).all()
    assert errors.norm() < 0.015 * expected.norm()
    assert Checkpoint.load(str(tmp_path / "m.gguf")).build().weights == kind


@pytest.mark.parametrize("kind", ["IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XXS", "IQ1_M", "TQ1_0"])
def test_a_block_whose_unit_is_zero_stays_zero(kind):
    kind = gguf.GGMLQuantizationType[kind]
    data = np.zeros((2, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
    tensor = gguf.ReaderTensor("x", kind, np.array([256, 2]), 512, data.size, 0, data, None)
    assert torch.equal(widen(unpack(tensor)), torch.zeros(2, 256))


def test_plan_counts_a_dynamic_mix_as_it_is_held(wide, tmp_path):
    check(tmp_path / "m.gguf", write_gguf(wide, tmp_path / "m.gguf", "Q4_K", "IQ3_S"))
    write_gguf(wide, tmp_path / "plain.gguf", "Q4_K")
    mixed, plain = (make_plan(tmp_path / name, Workload((9,))).weight_bytes for name in ("m.gguf", "plain.gguf"))
    values = GgufFile(tmp_path / "m.gguf").tensors["blk.0.attn_v.weight"]
    held = unpack(values)
    held_bytes = held.levels.numel() * held.form.bits // 8 + held.units.nbytes + held.factors.nbytes
    assert mixed - plain == 2 * (held_bytes - values.n_elements * 4.5 / 8)


@pytest.mark.parametrize("target", TARGETS)
def test_so_does_a_mix_and_the_log_says_if_it_is_widened(wide, target, tmp_path, caplog):
    stock = write_gguf(wide, tmp_path / "m.gguf", "Q4_K", "Q6_K", lambda out: out.add_file_type(15))
    assert check(tmp_path / "m.gguf", stock, target).weights == "Q4_K_M"
    assert ("widened" in caplog.text) == (target != "compiled")


@pytest.mark.parametrize("variant", FAMILIES)
def test_each_family_is_read_as_its_checkpoint(variant, tmp_path):
    kind, overrides = tiny.VARIANTS[variant]
    folder = tiny.save_model(tmp_path, kind, **overrides | SMALL | FAMILIES[variant])
    form = "F32" if overrides.get("num_experts_per_tok") or "mo" in variant else "Q8_0"
    stock = write_gguf(folder, path := tmp_path / "m.gguf", form)
    if variant in tiny.HYBRIDS and form != "F32":
        # With AVX2 the activations keep 14 bits, and the norm on a recurrent head's small output magnifies that.
        check(path, stock, tolerance=10 * TOLERANCE)
        check(path, stock, "torch")
    else:
        check(path, stock)
    ours, theirs = (make_plan(name, Workload((999,))) for name in (tmp_path / "m.gguf", folder))
    assert ours.kv_bytes == theirs.kv_bytes


def test_the_tokenizer_template_sampling_and_profile_come_with_the_file(wide, tmp_path):
    write_gguf(wide, path := tmp_path / "m.gguf", "Q8_0", change=lambda out: out.add_sampling_temp(0.6))
    ours, theirs, origin = Checkpoint.load(str(path)), Tokenizer(wide), Checkpoint.load(wide)
    text = theirs.render([{"role": "user", "content": "Naïve  ferries\n\nat 6:30 🙂"}])
    assert ours.tokenizer.render([{"role": "user", "content": "Naïve  ferries\n\nat 6:30 🙂"}]) == text
    for controls in (True, False):
        assert ours.tokenizer.encode(text, controls=controls) == theirs.encode(text, controls=controls)
    assert (ours.build().sampling.temperature, ours.build().stop_tokens) == (0.6, {1})

    profile = cautious_profile(wide, origin.origin, 2).model_copy(update={"norms": origin.norms, "source": "given"})
    (tmp_path / "p.json").write_text(profile.model_dump_json())
    assert ours.profile(tmp_path / "p.json") == profile
    assert ours.fingerprint != origin.fingerprint
    write_gguf(tiny.save_model(tmp_path / "other"), path)
    with pytest.raises(ModelError, match="other weights"):
        Checkpoint.load(str(path)).profile(tmp_path / "p.json")


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (
            lambda out: out.add_tensor("x", np.zeros((1, 36), np.uint8), raw_dtype=gguf.GGMLQuantizationType.NVFP4),
            "NVFP4",
        ),
        (lambda out: setattr(out.tensors[0]["output.weight"], "dtype", 99), "output.weight is of the unknown type 99"),
        (lambda out: out.add_head_count_kv([2, 4]), "no single value for llama.attention.head_count_kv"),
        (lambda out: out.add_string("general.architecture", "granitehybrid"), "Granite with Mamba layers"),
        (lambda out: out.add_string("general.architecture", "granitemoe"), "Granite with experts"),
        (lambda out: out.add_tensor("blk.0.attn_sinks.weight", np.zeros(4, np.float32)), "attn_sinks"),
        (lambda out: out.tensors[0].pop("blk.1.ffn_up.weight"), "no tensor blk.1.ffn_up"),
        (lambda out: out.add_uint16("split.count", 2), "one of 2 parts"),
        (lambda out: out.add_string("general.architecture", "rwkv7"), "rwkv7"),
        (lambda out: out.add_tokenizer_pre("unheard-of"), "unheard-of"),
        (lambda out: out.add_feed_forward_length(256), "another shape"),
        (lambda out: out.kv_data[0].pop("llama.block_count"), "block_count"),
    ],
)
def test_a_file_that_would_run_wrongly_is_refused_in_a_line(wide, change, named, tmp_path):
    write_gguf(wide, tmp_path / "m.gguf", "Q8_0", change=change)
    with pytest.raises(ModelError, match=f"^[^\n]*{named}[^\n]*$"):
        Checkpoint.load(str(tmp_path / "m.gguf"))


def test_a_file_in_parts_is_read_from_any_of_them_unless_one_is_missing(wide, tmp_path):
    stock = write_gguf(wide, tmp_path / "m.gguf", "Q8_0", split_max_tensors=8)
    first, second, third = sorted(tmp_path.glob("*.gguf"))
    before = check(second, stock).fingerprint
    third.write_bytes(third.read_bytes()[:-1] + b"x")
    assert Checkpoint.load(str(first)).fingerprint != before
    third.unlink()
    with pytest.raises(ModelError, match=f"{third.name} is missing"):
        Checkpoint.load(str(first))


def test_a_name_with_a_form_downloads_all_parts_of_that_file_once(wide, tmp_path, monkeypatch):
    (hub := tmp_path / "hub").mkdir()
    stock = write_gguf(wide, hub / "m-Q8_0.gguf", "Q8_0", split_max_tensors=12)
    files = {path.name: path.read_bytes() for path in hub.iterdir()}
    files |= dict.fromkeys(["m-BF16.gguf", "mmproj-F16.gguf", "m-UD-Q8_0_L.gguf", "README.md"], b"")
    with model_hub("owner/name", files, tmp_path / "cache", monkeypatch) as downloads:
        check("owner/name:q8_0", stock)
        assert downloads == sorted(path.name for path in hub.iterdir())
        with pytest.raises(ModelError, match=r"no GGUF file in F16\. It has: .*m-BF16\.gguf"):
            Checkpoint.load("owner/name:F16")
    check("owner/name:Q8_0", stock)


def test_a_damaged_file_is_refused_or_loads(wide, tmp_path):
    write_gguf(wide, path := tmp_path / "m.gguf", "Q4_0")
    whole, chance = path.read_bytes(), random.Random(0)
    with pytest.raises(ModelError, match="Q4_0 already"):
        Checkpoint.load(str(path), "int4")
    for content in (b"", b"<html>", whole[:30], whole[:3000], whole[:-100]):
        path.write_bytes(content)
        with pytest.raises(ModelError, match="damaged"):
            Checkpoint.load(str(path))
    refusals = 0
    for at in chance.sample(range(520), 40):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 0x55]) + whole[at + 1 :])
        try:
            Checkpoint.load(str(path))
        except ModelError:
            refusals += 1
    assert refusals > 20


def test_a_file_is_known_by_its_first_bytes_and_gives_min_p(wide, tmp_path):
    stock = write_gguf(wide, path := tmp_path / "sha256-0a1b", change=lambda out: out.add_sampling_min_p(0.25))
    assert check(path, stock).sampling.min_p == 0.25


@pytest.mark.parametrize("ollamas", [False, True])
def test_gemma_3_is_read_without_a_sliding_window_and_with_ollamas_names(tmp_path, ollamas):
    def as_ollama_writes(out):
        out.add_float32("gemma3.rope.global.freq_base", out.kv_data[0].pop("gemma3.rope.freq_base").value)
        out.add_float32("gemma3.rope.local.freq_base", 500)

    kind, overrides = tiny.VARIANTS["gemma3"]
    shape = overrides | SMALL | FAMILIES["gemma3"]
    shape["rope_parameters"] = shape["rope_parameters"] | {
        "sliding_attention": {"rope_type": "default", "rope_theta": 500}
    }
    shape |= {} if ollamas else {"layer_types": ["full_attention"] * 7}
    change = as_ollama_writes if ollamas else lambda out: out.kv_data[0].pop("gemma3.attention.sliding_window")
    check(tmp_path / "m.gguf", write_gguf(tiny.save_model(tmp_path, kind, **shape), tmp_path / "m.gguf", change=change))


def test_a_chat_gets_its_start_token_once_and_markers_stay_whole_and_strip_as_in_llama_cpp(wide, tmp_path):
    marker = "<\uff5cUser\u2581turn\uff5c>"

    def tokens(template, name):
        def change(out):
            out.kv_data[0]["tokenizer.ggml.tokens"].value[1] = marker
            out.kv_data[0]["tokenizer.chat_template"].value = template
            out.add_bos_token_id(0)
            out.add_add_bos_token(True)
            out.add_name(name)

        write_gguf(wide, tmp_path / "m.gguf", change=change)
        tokenizer = Tokenizer(str(tmp_path / "m.gguf"))
        return tokenizer.encode(tokenizer.render([{"role": "user", "content": "a"}]), controls=True).ids

    plain, turn = Tokenizer(wide).encode, marker + "{{ '\n' + messages[0].content }}"
    assert tokens(turn, "tiny") == tokens("{{ bos_token }}" + turn, "tiny") == [0, 1, *plain("\na").ids]
    assert tokens(turn, "Phi-3 mini") == [0, 1, *plain("a").ids]
