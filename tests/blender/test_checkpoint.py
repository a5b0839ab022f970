import json
import os
import shutil
from copy import deepcopy
from pathlib import Path
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch
import transformers
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from blender.errors import ModelError
from blender.kernels.interface import Rotation
from blender.kvcache.block_table import BlockTable
from blender.loading.checkpoint import Checkpoint
from blender.runner import extend
from blender.settings import Sampling
from blender.sizing.plan import make_plan
from blender.sizing.workload import Workload
from blender.work import finish
from tests.support import tiny
from tests.support.rig import all_logits

GRANITE4 = tiny.VARIANTS["granite4"][1] | {"model_type": "granitemoehybrid"}


@pytest.fixture
def copy(llama, tmp_path):
    return Path(shutil.copytree(llama, tmp_path / "model"))


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "gpt2"}, "gpt2"),
        ({"model_type": "never-heard-of"}, "never-heard-of"),
        ({"rope_parameters": {"rope_type": "proportional", "rope_theta": 1e4}}, "proportional"),
        ({"model_type": "qwen3_next", "layer_types": ["linear_attention"] * 4}, "last layer without attention"),
        ({"model_type": "falcon_mamba"}, "falcon_mamba"),
        (GRANITE4 | {"layer_types": ["mamba", "attention"] * 2, "position_embedding_type": "nope"}, "Mamba"),
        (GRANITE4 | {"layer_types": None}, "Mamba"),
        (GRANITE4 | {"num_local_experts": 4}, "experts"),
        (GRANITE4 | {"position_embedding_type": "nope"}, "without rotary positions"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"quantization_config": {"quant_method": "awq"}}, "AWQ.*--quantization"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 4}}, "GPTQ.*GGUF"),
        ({"quantization_config": {"quant_method": "fp8"}}, "FP8.*16-bit"),
    ],
)
def test_a_model_that_would_run_wrongly_is_refused_by_name(copy, changes, named):
    edit_config(copy, **changes)
    with pytest.raises(ModelError, match=named):
        Checkpoint.load(str(copy))


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json", "chat_template.jinja"])
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(b"")], ids=["missing", "empty"])
def test_a_broken_checkpoint_gets_one_line(copy, name, damage):
    damage(copy / name)
    with pytest.raises(ModelError, match=r"\A[^\n]+\Z"):
        Checkpoint.load(str(copy))


def test_missing_weights_are_not_made_up(copy):
    weights = safetensors.torch.load_file(copy / "model.safetensors")
    del weights["model.layers.1.mlp.up_proj.weight"]
    safetensors.torch.save_file(weights, copy / "other.safetensors", {"format": "pt"})
    (copy / "other.safetensors").replace(copy / "model.safetensors")
    with pytest.raises(ModelError, match="up_proj"):
        Checkpoint.load(str(copy))


def test_an_unusable_device_is_named(llama):
    with pytest.raises(ModelError, match="cuda:99"):
        Checkpoint.load(llama).build("cuda:99")


def test_the_fingerprint_follows_weights_and_config_but_not_the_folder(llama, copy, tmp_path):
    original = Checkpoint.load(llama).fingerprint
    assert Checkpoint.load(str(copy)).fingerprint == original
    edit_config(copy, rms_norm_eps=1e-3)
    assert Checkpoint.load(str(copy)).fingerprint != original
    assert Checkpoint.load(tiny.save_model(tmp_path / "other", seed=1)).fingerprint != original


@pytest.mark.parametrize("variant", ["llama", "gemma3", "gemma4", "deepseek-v3", "qwen3.5"])
def test_the_self_check_stops_a_model_whose_keys_do_not_move_as_we_think(model_folder, variant, monkeypatch):
    monkeypatch.setattr("blender.models.assembler.Rotation", lambda cos, sin, start: Rotation(cos, -sin, start))
    with pytest.raises(ModelError, match="self-check"):
        Checkpoint.load(model_folder(variant)).build("cpu")


def test_the_text_half_of_a_multimodal_gemma_is_served(model_folder, tmp_path):
    text = transformers.AutoConfig.from_pretrained(model_folder("gemma3"))
    vision = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "image_size": 32,
    }
    config = transformers.Gemma3Config(text_config=text.to_dict(), vision_config=vision, mm_tokens_per_image=4)
    check_text_half(config, tmp_path)


@pytest.mark.parametrize("kind", ["gemma4", "gemma4_unified"])
def test_so_is_that_of_gemma_4(model_folder, tmp_path, kind):
    text = transformers.AutoConfig.from_pretrained(model_folder("gemma4")).to_dict()
    text |= {"model_type": f"{kind}_text", "use_bidirectional_attention": "vision", "pad_token_id": 0}
    check_text_half(transformers.AutoConfig.for_model(kind, text_config=text), tmp_path)


def check_text_half(config, tmp_path):
    stock = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False)
    stock.save_pretrained(tmp_path)
    tiny.make_tokenizer().save_pretrained(tmp_path)
    model, tokens = Checkpoint.load(str(tmp_path)).build("cpu", "float32"), list(range(5, 120))
    found = finish(extend(BlockTable.alone(model, len(tokens)), tokens, 0))
    torch.testing.assert_close(found[0], stock(torch.tensor([tokens])).logits[0, -1], atol=1e-4, rtol=0)


def test_stop_tokens_and_sampling_defaults_come_from_the_generation_config(llama, copy):
    assert Checkpoint.load(llama).build("cpu").sampling == Sampling()
    given = {"do_sample": True, "temperature": 0.6, "top_k": 50, "repetition_penalty": 1.1, "eos_token_id": [7, 9]}
    (copy / "generation_config.json").write_text(json.dumps(given))
    model = Checkpoint.load(str(copy)).build("cpu")
    assert (model.sampling, model.stop_tokens) == (
        Sampling(temperature=0.6, top_k=50, repetition_penalty=1.1),
        {1, 7, 9},
    )


@pytest.mark.parametrize(
    ("variant", "kind"), [("ministral3", "mistral3"), ("qwen3.5", "qwen3_5"), ("qwen3.5-moe", "qwen3_5_moe")]
)
def test_the_text_of_a_model_that_also_sees_images_is_served(tmp_path, model_folder, variant, kind):
    text = tiny.load_stock(model_folder(variant))
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    sizes |= {"depth": 1, "num_heads": 1, "out_hidden_size": 96} if "qwen" in kind else {}
    config = transformers.AutoConfig.for_model(
        kind, text_config=text.config.to_dict(), vision_config=sizes, tie_word_embeddings=False
    )
    whole = transformers.AutoModelForImageTextToText.from_config(config)
    whole.get_decoder().load_state_dict(text.get_decoder().state_dict())
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    whole.save_pretrained(tmp_path)
    tiny.make_tokenizer().save_pretrained(tmp_path)
    found = all_logits(Checkpoint.load(str(tmp_path)).build("cpu", "float32"), tokens := list(range(2, 200)))
    torch.testing.assert_close(found, text(torch.tensor([tokens])).logits[0], atol=1e-4, rtol=0)


def test_experts_in_mxfp4_stay_small_and_give_the_logits_of_transformers_own_widening(tmp_path, model_folder):
    folder, chance = (
        Path(shutil.copytree(model_folder("gpt-oss"), tmp_path / "model")),
        torch.Generator().manual_seed(0),
    )
    saved, stock = (
        safetensors.torch.load_file(folder / "model.safetensors"),
        deepcopy(tiny.load_stock(model_folder("gpt-oss"))),
    )
    for name, weight in stock.named_parameters():
        if weight.ndim == 3:
            shape = (len(saved.pop(name)), weight.shape[2], weight.shape[1] // 32)
            saved[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8, generator=chance)
            saved[f"{name}_scales"] = torch.randint(120, 123, shape, dtype=torch.uint8, generator=chance)
            weight.copy_(convert_moe_packed_tensors(saved[f"{name}_blocks"], saved[f"{name}_scales"]))
    safetensors.torch.save_file(saved, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": {"quant_method": "mxfp4"}}
    (folder / "config.json").write_text(json.dumps(config))
    model, tokens = Checkpoint.load(str(folder)).build("cpu", "float32"), list(range(2, 200))
    off = (all_logits(model, tokens) - stock(torch.tensor([tokens])).logits[0]).abs().amax(1)
    assert (model.weights, float(off.quantile(0.9)) < 5e-3) == ("MXFP4", True)
    sizes = [make_plan(one, Workload((9,))).weight_bytes for one in (folder, model_folder("gpt-oss"))]
    assert sizes[0] < 0.75 * sizes[1]


def test_kept_digests_give_the_same_fingerprint_until_a_weight_changes(tmp_path, monkeypatch):
    folder = tiny.save_model(tmp_path / "model")
    expected = Checkpoint.load(folder).origin
    monkeypatch.setattr("blender.loading.weight_digests.cache_folder", lambda: tmp_path / "cache")
    monkeypatch.setattr("blender.loading.weight_digests._LEAST_BYTES", 0)
    monkeypatch.setattr("blender.loading.weight_digests._LEAST_AGE_SECONDS", 0)
    assert Checkpoint.load(folder).origin == expected
    with monkeypatch.context() as patch:
        patch.setattr("blender.loading.weight_digests.xxhash", None)
        assert Checkpoint.load(folder).origin == expected

    file = tmp_path / "model" / "model.safetensors"
    before = file.stat()
    file.write_bytes(file.read_bytes()[:-4] + bytes(4))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert Checkpoint.load(folder).origin != expected


def test_swapped_weights_get_another_fingerprint_where_all_times_can_be_set_back(tmp_path, monkeypatch):
    folder = tiny.save_model(tmp_path / "model")
    monkeypatch.setattr("blender.loading.weight_digests.cache_folder", lambda: tmp_path / "cache")
    monkeypatch.setattr("blender.loading.weight_digests._LEAST_BYTES", 0)
    files = set(Path(folder).iterdir())

    def stat_as_on_fat(path, *, really=Path.stat, **how):
        stat = really(path, **how)
        if path not in files:
            return stat
        fields = {name: getattr(stat, name) for name in dir(stat) if name.startswith("st_")}
        times = {"st_mtime": 10**9, "st_ctime": 10**9, "st_mtime_ns": 10**18, "st_ctime_ns": 10**18}
        return SimpleNamespace(**fields | times)

    monkeypatch.setattr(Path, "stat", stat_as_on_fat)
    before = Checkpoint.load(folder).origin
    assert Checkpoint.load(folder).origin == before
    file = Path(folder) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-4] + bytes(4))
    assert Checkpoint.load(folder).origin != before


@pytest.mark.parametrize(("least_age", "kept"), [(0, 1), (10**9, 0)])
def test_digests_are_not_kept_for_files_that_have_only_just_changed(llama, tmp_path, monkeypatch, least_age, kept):
    monkeypatch.setattr("blender.loading.weight_digests.cache_folder", lambda: tmp_path)
    monkeypatch.setattr("blender.loading.weight_digests._LEAST_BYTES", 0)
    monkeypatch.setattr("blender.loading.weight_digests._LEAST_AGE_SECONDS", least_age)
    Checkpoint.load(llama)
    assert len(list(tmp_path.glob("digests/*"))) == kept
