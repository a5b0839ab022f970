import json
import os
import subprocess
import sys

import pytest

from blender.sizing.plan import make_plan
from blender.sizing.workload import Workload
from storage.errors import UserError


def shape(model_type, layers, hidden, heads, **fields):
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "num_attention_heads": heads}
    return {"model_type": model_type, **sizes, **fields}


LLAMA = shape("llama", 32, 4096, 32, num_key_value_heads=8)
QWEN3 = shape("qwen3", 36, 4096, 32, num_key_value_heads=8, head_dim=128)
GRANITE4 = shape("granitemoehybrid", 40, 2560, 40, num_key_value_heads=8, num_local_experts=0)
GRANITE4 |= {"layer_types": ["attention"] * 40}
MISTRAL = LLAMA | {"model_type": "mistral", "sliding_window": 4096}
V3 = shape("deepseek_v3", 61, 7168, 128, kv_lora_rank=512, qk_rope_head_dim=64, num_nextn_predict_layers=1)
V32 = V3 | {"model_type": "deepseek_v32", "index_head_dim": 128}
V4 = shape("deepseek_v4", 43, 4096, 64, head_dim=512, index_head_dim=128, sliding_window=128)
V4 |= {"num_nextn_predict_layers": 1, "compress_ratios": [0, 0, *[4, 128] * 20, 4, 0]}
NEXT = shape("qwen3_next", 48, 2048, 16, num_key_value_heads=2, head_dim=256, linear_conv_kernel_dim=4)
NEXT |= {"linear_num_key_heads": 16, "linear_key_head_dim": 128}
NEXT |= {"linear_num_value_heads": 32, "linear_value_head_dim": 128}
MAMBA = {"model_type": "mamba", "num_hidden_layers": 24, "hidden_size": 768, "expand": 2}
MAMBA |= {"state_size": 16, "conv_kernel": 4}
MAMBA2 = MAMBA | {"model_type": "mamba2", "num_heads": 24, "head_dim": 64, "n_groups": 1, "state_size": 128}
GEMMA3 = {"model_type": "gemma3", "text_config": {"num_hidden_layers": 34, "sliding_window": 1024}}
QWEN_VL = {"text_config": QWEN3 | {"model_type": "qwen3_vl_text"}}
QWEN_VL |= {"model_type": "qwen3_vl", "vision_config": {"patch_size": 16, "spatial_merge_size": 2}}
LLAVA = {"model_type": "llava", "text_config": {"model_type": "llama"}}
LLAVA |= {"vision_config": {"patch_size": 14, "image_size": 336}}


@pytest.fixture
def plan(tmp_path):
    def run(config, *tokens, **options):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return make_plan(tmp_path, Workload(tokens or (1000,), **options))

    return run


@pytest.mark.parametrize(
    ("config", "options", "expected"),
    [
        (LLAMA, {}, 131_072),
        (QWEN3, {}, 147_456),
        (GRANITE4, {}, 40 * 2 * 8 * 64 * 2),
        (V3, {}, 70_272),
        (V32, {}, 85_888),
        (LLAMA, {"dtype": "float32"}, 262_144),
        (LLAMA, {"kv_dtype": "int8"}, 32 * 2 * 8 * (128 + 4)),
        (V3, {"kv_dtype": "int8"}, 61 * (576 + 4)),
        (V32, {"indexer_dtype": "int8"}, 70_272 + 61 * 128),
        (V3, {"mtp": True}, 62 * 576 * 2),
        (LLAMA, {"code_bits": 128}, 131_072 + 32 * 8 * 16),
        (V3, {"code_bits": 128}, 70_272 + 61 * 32),
    ],
)
def test_bytes_per_token(plan, config, options, expected):
    result = plan(config, concurrency=(3,), **options)
    assert result.kv_bytes_per_token == expected
    assert (result.bytes_per_request, result.kv_bytes) == (1000 * expected, 3000 * expected)
    assert result.pool_bytes == 3 * 16 * result.page_bytes
    assert 0 <= result.page_bytes - 64 * expected <= 256 * 61  # a page of an odd size is padded


def test_codes_are_a_part_of_the_pool(plan):
    coded = plan(MISTRAL, 10_000, code_bits=64)
    assert coded.code_bytes == coded.pool_bytes - plan(MISTRAL, 10_000).pool_bytes > 0


def test_a_window_stops_growth_except_while_one_prompt_is_read(plan):
    assert plan(MISTRAL, 4095).kv_bytes_per_token == 131_072
    result = plan(MISTRAL, 10_000, concurrency=(2,))
    assert (result.kv_bytes_per_token, result.kv_bytes) == (0, 2 * 4096 * 131_072)
    assert (result.pool_bytes, result.peak_pool_bytes) == (2 * 65 * result.page_bytes, (65 + 157) * result.page_bytes)


def test_compressed_layers_keep_a_window_and_a_share_of_the_tokens(plan):
    result = plan(V4)
    assert result.kv_bytes == (43 * 128 + 21 * 250 + 20 * 7) * 1024 + 21 * 250 * 256
    assert result.kv_bytes_per_token == 21 * (1024 + 256) // 4 + 20 * 1024 // 128
    assert plan(V4, mtp=True).kv_bytes == result.kv_bytes + 128 * 1024
    assert "cannot serve" in result.notes[1]


@pytest.mark.parametrize(
    ("config", "state", "per_token"),
    [
        (NEXT, 36 * (8192 * 4 * 2 + 32 * 128 * 128 * 4), 12 * 2 * 2 * 256 * 2),
        (MAMBA, 24 * 1536 * (4 * 2 + 16 * 4), 0),
        (MAMBA2, 24 * ((1536 + 256) * 4 * 2 + 1536 * 128 * 4), 0),
    ],
)
def test_recurrent_state_does_not_grow(plan, config, state, per_token):
    result = plan(config)
    assert (result.kv_bytes_per_token, result.kv_bytes) == (per_token, state + 1000 * per_token)


@pytest.mark.parametrize(("config", "tp", "share"), [(LLAMA, 4, 4), (LLAMA, 16, 8), (V32, 8, 1), (NEXT, 2, 2)])
def test_tensor_parallelism_divides_heads_but_not_a_latent(plan, config, tp, share):
    whole, split = plan(config), plan(config, tp=tp)
    assert split.kv_bytes * share == whole.kv_bytes
    assert split.kv_bytes_per_token_per_device * share == split.kv_bytes_per_token == whole.kv_bytes_per_token


@pytest.mark.parametrize(
    ("tokens", "options", "held"),
    [
        ((100,), {"concurrency": (5,), "dp": 2}, 300),
        ((100, 900), {}, 1000),
        ((100, 900), {"dp": 2}, 900),
        ((100, 900), {"concurrency": (3,)}, 1900),
        ((100, 900), {"concurrency": (6, 2), "dp": 2}, 1200),
        ((100,), {"concurrency": (2,), "speculative_tokens": 4}, 208),
    ],
)
def test_the_busiest_device_is_sized(plan, tokens, options, held):
    assert plan(LLAMA, *tokens, **options).kv_bytes == held * 131_072


@pytest.mark.parametrize(
    ("config", "size", "tokens"), [(GEMMA3, None, 258), (QWEN_VL, (1024, 750), 32 * 24 + 2), (LLAVA, None, 578)]
)
def test_images_lengthen_a_request(plan, config, size, tokens):
    assert plan(config, images=2, image_size=size).kv_bytes == plan(config, 1000 + 2 * tokens).kv_bytes


def test_disk_holds_whole_segments_and_their_digests(plan):
    def segment(tokens, digest):
        return 131_072 * tokens + 32 * (4 * digest + 250) + 400

    result = plan(MISTRAL | {"sliding_window": 16}, corpus_tokens=1054, tp=2, prefill_rate=1024, ratio=0.25)
    assert result.disk_bytes == 2 * segment(512, 52) + segment(30, 3)
    assert result.disk_bytes_per_second == 8 * segment(512, 52)
    assert plan(V3, mtp=True, code_bits=64).segment_bytes == plan(V3).segment_bytes


def test_layers_agree_with_transformers(plan):
    from transformers import AutoConfig

    def windows_and_pages(config):
        # Where a class has no `layer_types`, its model masks every layer by `sliding_window`. Llama never does.
        window = None if config.model_type == "llama" else getattr(config, "sliding_window", None)
        kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
        width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        row = 2 * config.num_key_value_heads * width
        if hasattr(config, "kv_lora_rank"):
            window, row = None, config.kv_lora_rank + config.qk_rope_head_dim
        return [(window if kind == "sliding_attention" else None, 128 * row) for kind in kinds]

    sliding = {"sliding_window": 48, "use_sliding_window": True}
    variations = [{}, {"sliding_window": 48}, sliding, sliding | {"max_window_layers": 5, "sliding_window_pattern": 3}]
    served = "llama mistral mixtral qwen2 qwen3 qwen3_moe gemma2 gemma3_text phi3 smollm3 deepseek_v2 deepseek_v3"
    for name in served.split():
        for fields in [*variations, *(sliding | {"num_hidden_layers": count} for count in (1, 5, 7))]:
            theirs = AutoConfig.for_model(name, **fields)
            for config in ({"text_config": {"model_type": name, **fields}}, theirs.to_dict()):
                ours = [(each.window, each.page_bytes) for each in plan(config).layers for _ in range(each.count)]
                assert sorted(ours, key=str) == sorted(windows_and_pages(theirs), key=str), (name, fields)
    for config in (GEMMA3, V32, V4, NEXT, MAMBA, MAMBA2):
        assert plan(AutoConfig.for_model(**config).to_dict()).layers == plan(config).layers


def test_defaults_and_overlong_requests_are_pointed_out(plan):
    assert "head_dim = 256" in plan(GEMMA3).notes[-1]
    assert "max_position_embeddings" in plan(LLAMA | {"max_position_embeddings": 999}).notes[-1]
    assert (plan(LLAMA).weight_bytes, "no vocab_size" in plan(LLAMA).notes[0]) == (None, True)


def test_llama_3s_weights_are_its_published_number_less_the_norms(plan):
    found = plan(LLAMA | {"vocab_size": 128256, "intermediate_size": 14336})
    assert (found.weight_bytes, found.notes) == (2 * (8_030_261_248 - 65 * 4096), ["Activations are not included."])


@pytest.mark.parametrize(
    ("config", "options", "named"),
    [
        (LLAMA, {"tp": 3}, "8 KV heads"),
        (LLAMA, {"tp": 64}, "32 attention heads"),
        (NEXT | {"linear_num_key_heads": 3}, {"tp": 2}, "3 linear attention key heads"),
        (LLAMA | {"model_type": "rwkv"}, {}, "'rwkv'"),
        (QWEN3 | {"layer_types": ["chunked_attention"] * 36}, {}, "'chunked_attention'"),
        (LLAMA | {"layer_types": ["sliding_attention"] * 32}, {}, "'sliding_attention'"),
        (QWEN3 | {"layer_types": ["full_attention"]}, {}, "layer_types must be a list"),
        (GRANITE4 | {"layer_types": ["mamba", "attention"] * 20}, {}, "Granite with Mamba layers"),
        (GRANITE4 | {"layer_types": None}, {}, "Granite with Mamba layers"),
        (GRANITE4 | {"num_local_experts": 64}, {}, "Granite with experts"),
        ({"model_type": "llama"}, {}, "no num_hidden_layers"),
        ({}, {}, "no model_type"),
        ([], {}, "no JSON object"),
        ({"text_config": LLAMA | {"head_dim": "128"}}, {}, "text_config.head_dim"),
        (LLAMA | {"num_key_value_heads": 0}, {}, "num_key_value_heads"),
        (V4 | {"compress_ratios": None}, {}, "compress_ratios"),
        (LLAMA, {"mtp": True}, "--mtp"),
        (LLAMA, {"images": 1}, "vision_config"),
        (QWEN_VL, {"images": 1}, "--image-size"),
        (GEMMA3, {"images": 1, "image_size": (64, 64)}, "--image-size"),
        (LLAMA, {"indexer_dtype": "int8"}, "--indexer-dtype"),
        (V4, {"code_bits": 64}, "--code-bits"),
        (LLAMA, {"code_bits": 12}, "--code-bits"),
        (LLAMA, {"concurrency": (1, 2)}, "--concurrency"),
        (LLAMA, {"ratio": 0.1}, "--prefill-rate"),
        (LLAMA, {"ratio": 0, "prefill_rate": 1}, "--ratio"),
    ],
)
def test_what_cannot_be_sized_is_named(plan, config, options, named):
    with pytest.raises(UserError, match=named):
        plan(config, **options)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_reads_the_same_as_windows_saves_it(plan, tmp_path, encoding):
    (path := tmp_path / "saved.json").write_text(json.dumps(LLAMA), encoding=encoding)
    assert make_plan(path, Workload((1000,))) == plan(LLAMA)


def test_only_the_config_is_fetched_from_the_hub(tmp_path, monkeypatch):
    (path := tmp_path / "config.json").write_text(json.dumps(LLAMA))

    def download(name, file):
        if (name, file) != ("maker/model", "config.json"):
            raise OSError("404 Not Found\nmore")
        return str(path)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert make_plan("maker/model", Workload((1,))).kv_bytes == 131_072
    with pytest.raises(UserError, match=r"'maker/other'.*404 Not Found$"):
        make_plan("maker/other", Workload((1,)))
    with pytest.raises(UserError, match="There is no file"):
        make_plan(tmp_path / "absent", Workload((1,)))


def test_the_command_needs_neither_torch_nor_transformers(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    script = "import sys; sys.modules.update(torch=None, transformers=None); import service.cli.main as cli; cli.main()"

    def run(words):
        command = [sys.executable, "-c", script, "plan", str(tmp_path), *words.split()]
        return subprocess.run(command, capture_output=True, text=True, env=os.environ | {"KVBLEND_DP": "2"})

    answer = json.loads(run("--tokens 100 900 --concurrency 6 2 --json").stdout)
    assert (answer["kv_bytes_per_token"], answer["kv_bytes"]) == (131_072, 1200 * 131_072)
    report = run("--tokens 100").stdout
    assert "131,072 B" in report
    assert "Weights and activations are not included" in report
    refused = run("--tokens 100 --tp 3")
    assert (refused.returncode, refused.stdout, len(refused.stderr.splitlines())) == (1, "", 1)
