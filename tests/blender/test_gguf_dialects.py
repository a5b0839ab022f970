"""Tiny files, laid out as Ollama's converter and Unsloth's Gemma 4 files have them, against transformers."""

import json

import gguf
import numpy as np
import pytest
import tokenizers
import transformers

from blender.errors import ModelError
from blender.gguf.config import has_unusual_attention
from blender.gguf.file import GgufFile
from blender.loading.checkpoint import Checkpoint
from blender.sizing.plan import make_plan
from blender.sizing.workload import Workload
from blender.tokenizer.tokenizer import Tokenizer
from tests.blender.test_gguf import FAMILIES, SMALL, check
from tests.support import tiny
from tests.support.gguf_files import write_gguf

VISION = ("v.blk.0.attn_q.weight", "v.patch_embd.weight", "mm.input_projection.weight")


def saved(variant, folder, **changes):
    kind, overrides = tiny.VARIANTS[variant]
    return tiny.save_model(folder, kind, **overrides | SMALL | FAMILIES[variant] | changes)


def add_tensors(out, *names):
    for name in names:
        out.add_tensor(name, np.ones((32, 64), np.float32))


def rename(entries, old, new):
    names = [name for name in entries if old in name]
    assert names
    for name in names:
        entries[name.replace(old, new)] = entries.pop(name)


def test_gemma_4s_unused_kv_weights_are_left_out_and_eos_ends_an_answer(tmp_path):
    def as_unsloth_has(out):
        add_tensors(out, *(f"blk.{layer}.attn_{part}.weight" for layer in (4, 5) for part in ("k", "v", "k_norm")))
        tokens = out.kv_data[0]["tokenizer.ggml.tokens"].value
        tokens[0] = "<eos>"

    folder = saved("gemma4", tmp_path)
    stock = write_gguf(folder, path := tmp_path / "m.gguf", "Q8_0", change=as_unsloth_has)
    assert check(path, stock).stop_tokens == {0, 1}
    write_gguf(folder, plain := tmp_path / "plain.gguf", "Q8_0")
    assert make_plan(path, Workload((9,))) == make_plan(plain, Workload((9,)))


def as_ollamas_gpt_oss(out):
    values, tensors = out.kv_data[0], out.tensors[0]
    del values["gpt-oss.expert_feed_forward_length"], values["gpt-oss.rope.scaling.type"]
    rename(values, "gpt-oss.", "gptoss.")
    rename(tensors, "attn_output", "attn_out")
    rename(tensors, "attn_sinks.weight", "attn_sinks")
    rename(tensors, "post_attention_norm", "ffn_norm")
    out.add_string("general.architecture", "gptoss")
    out.add_file_type(4)
    out.add_tokenizer_pre("default")
    out.add_array("tokenizer.ggml.eos_token_ids", [1, 7, 9])


def test_ollamas_gpt_oss_has_its_logits_ends_and_splitting(tmp_path):
    folder = saved("gpt-oss", tmp_path)
    model = check(path := tmp_path / "m.gguf", write_gguf(folder, path, change=as_ollamas_gpt_oss))
    assert model.stop_tokens == {1, 7, 9}
    assert words(model.tokenizer, "12345 McFerry's") == ["123", "45", "ĠMc", "Ferry's"]
    assert make_plan(path, Workload((999,))).kv_bytes == make_plan(folder, Workload((999,))).kv_bytes


def words(tokenizer, text):
    splitter = tokenizers.Tokenizer.from_str(tokenizer.definition()).pre_tokenizer
    return [word for word, _ in splitter.pre_tokenize_str(text)]


def test_ollamas_first_gpt_oss_is_not_called_damaged(tmp_path):
    def with_first_mxfp4(out):
        as_ollamas_gpt_oss(out)
        out.tensors[0]["blk.0.ffn_down_exps.weight"].dtype = 4

    write_gguf(saved("gpt-oss", tmp_path), tmp_path / "m.gguf", change=with_first_mxfp4)
    with pytest.raises(ModelError, match=r"first form of MXFP4\. Pull the model again"):
        Checkpoint.load(str(tmp_path / "m.gguf"))


@pytest.mark.parametrize(("layers", "scaling"), [(7, {}), (34, {"rope_type": "linear", "factor": 8.0})])
def test_ollamas_gemma_3_gets_the_settings_that_it_leaves_out(tmp_path, layers, scaling):
    def as_ollama_has(out):
        for key in [key for key in out.kv_data[0] if ".rope." in key or "epsilon" in key]:
            del out.kv_data[0][key]
        add_tensors(out, *VISION)
        out.kv_data[0]["tokenizer.ggml.tokens"].value.append("<image_soft_token>")
        out.kv_data[0]["tokenizer.ggml.token_type"].value.append(gguf.TokenType.USER_DEFINED)

    near = {"rope_type": "default", "rope_theta": 1e4}
    rope = {"sliding_attention": near, "full_attention": near | {"rope_theta": 1e6} | scaling}
    folder = saved("gemma3", tmp_path, rope_parameters=rope, num_hidden_layers=layers)
    model = check(tmp_path / "m.gguf", write_gguf(folder, tmp_path / "m.gguf", change=as_ollama_has))
    assert max(model.tokenizer.encode("<image_soft_token>").ids) < 704


def test_ollamas_ministral_has_its_scaling_and_splitting(tmp_path):
    def as_ollama_has(out):
        rename(out.kv_data[0], "attention.temperature_scale", "rope.scaling_beta")
        rename(out.kv_data[0], "yarn_log_multiplier", "mscale_all_dim")
        out.add_float32("mistral3.rope.scaling.beta_fast", 4)
        out.add_float32("mistral3.rope.scaling.beta_slow", 2)
        out.add_tokenizer_pre("default")
        add_tensors(out, *VISION)

    rope = tiny.VARIANTS["ministral3"][1]["rope_parameters"] | {"beta_fast": 4.0, "beta_slow": 2.0}
    folder = saved("ministral3", tmp_path, rope_parameters=rope)
    model = check(tmp_path / "m.gguf", write_gguf(folder, tmp_path / "m.gguf", change=as_ollama_has))
    assert words(model.tokenizer, "12 McFerry") == ["1", "2", "ĠMc", "Ferry"]
    assert has_unusual_attention(GgufFile(str(tmp_path / "m.gguf")))  # so KV from the wrong scaling is no hit


def test_ollamas_qwen_3_5_has_heads_by_layer_and_parts_that_are_not_run(tmp_path):
    def as_ollama_has(out):
        out.add_block_count(5)
        del out.kv_data[0]["qwen35moe.nextn_predict_layers"]
        rename(out.tensors[0], "blk.5.nextn", "mtp")
        rename(out.tensors[0], "ssm_dt.bias", "ssm_dt")
        out.add_head_count_kv([0, 2, 0, 0, 2])
        out.add_feed_forward_length(0)
        add_tensors(out, *VISION)

    folder = saved("qwen3.5-moe", tmp_path)
    check(path := tmp_path / "m.gguf", write_gguf(folder, path, change=as_ollama_has))
    assert make_plan(path, Workload((999,))).kv_bytes == make_plan(folder, Workload((999,))).kv_bytes


def test_ollamas_gemma_4_has_gate_and_up_experts_apart_and_hears_sound(tmp_path):
    def as_ollama_has(out):
        for name in [name for name in out.tensors[0] if "gate_up_exps" in name]:
            gate, up = np.split(out.tensors[0].pop(name).tensor, 2, axis=1)
            out.add_tensor(name.replace("gate_up", "gate"), gate.copy())
            out.add_tensor(name.replace("gate_up", "up"), up.copy())
        rename(out.tensors[0], "ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale")
        add_tensors(out, *VISION, "a.blk.0.attn_q.weight", "model.vision_tower.std_bias")

    check(path := tmp_path / "m.gguf", write_gguf(saved("gemma4-moe", tmp_path), path, change=as_ollama_has))


def test_ollamas_gemma_4_tokenizer_is_gemmas_though_it_is_called_llamas(tmp_path):
    tokens, merges = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "▁", "a", "b", "▁a", "ab"], [("▁", "a"), ("a", "b")]
    out = gguf.GGUFWriter(path := tmp_path / "m.gguf", "gemma4")
    out.add_tokenizer_model("llama")
    out.add_tokenizer_pre("gemma4")
    out.add_token_list(tokens)
    out.add_token_merges([" ".join(pair) for pair in merges])
    out.add_add_bos_token(False)
    out.add_chat_template(tiny.TEMPLATE)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.close()
    stock = transformers.GemmaTokenizer(vocab={token: number for number, token in enumerate(tokens)}, merges=merges)
    assert Tokenizer(str(path)).encode("ab ab").ids == stock.encode("ab ab", add_special_tokens=False)


def without_a_pre_tokenizer(path, architecture, start_token):
    """A file of a byte-level vocabulary alone, as the first converters wrote it. Its start token is the first."""
    model = json.loads(tiny.make_tokenizer().backend_tokenizer.to_str())["model"]
    tokens = [start_token, *sorted(model["vocab"], key=model["vocab"].get)[1:]]
    out = gguf.GGUFWriter(path, architecture)
    out.add_tokenizer_model("gpt2")
    out.add_token_list(tokens)
    out.add_token_merges([" ".join(pair) for pair in model["merges"]])
    out.add_bos_token_id(0)
    out.add_chat_template(tiny.TEMPLATE)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.close()
    return Tokenizer(str(path))


@pytest.mark.parametrize(
    ("architecture", "start_token", "expected", "starts", "warns"),
    [
        ("llama", "<|begin_of_text|>", ["123", "45", "ĠI", "'M", ".ĊĊ"], [0], False),
        ("qwen2", "<|endoftext|>", ["1", "2", "3", "4", "5", "ĠI", "'M", ".ĊĊ"], [], False),
        ("llama", "<s>", ["12345", "ĠI", "'", "M", ".", "ĊĊ"], [], True),
    ],
)
def test_a_file_that_names_no_pre_tokenizer_gets_its_models_or_a_warning(
    tmp_path, monkeypatch, caplog, architecture, start_token, expected, starts, warns
):
    monkeypatch.setattr("blender.gguf.dialects._LLAMA3S_START", (0, "<|begin_of_text|>"))
    tokenizer = without_a_pre_tokenizer(tmp_path / "m.gguf", architecture, start_token)
    assert words(tokenizer, "12345 I'M.\n\n") == expected
    assert tokenizer.start_tokens == starts
    assert ("m.gguf does not name its pre-tokenizer" in caplog.text) == warns


def test_a_granite_file_without_rotation_is_refused(tmp_path):
    folder = saved("granite4", tmp_path)
    write_gguf(folder, tmp_path / "m.gguf", change=lambda out: out.add_rope_scaling_finetuned(False))
    with pytest.raises(ModelError, match="without rotary positions"):
        Checkpoint.load(str(tmp_path / "m.gguf"))
