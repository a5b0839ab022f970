"""The `config.json` that a GGUF file's metadata stands for. Where it is silent, llama.cpp's defaults hold."""

from typing import Any

from blender.gguf.dialects import OLLAMAS_BASE
from blender.gguf.file import GgufFile

_MODEL_TYPES = {
    **{name: name for name in ("llama", "qwen2", "qwen3", "gemma2", "phi3", "smollm3", "granite")},
    **{
        "qwen3moe": "qwen3_moe",
        "gemma3": "gemma3_text",
        "gemma4": "gemma4_text",
        "mistral3": "mistral",
        "gpt-oss": "gpt_oss",
        "qwen35": "qwen3_5_text",
        "qwen35moe": "qwen3_5_moe_text",
        "qwen3next": "qwen3_5_moe_text",  # it computes the same, and its files have their rows much as Qwen3.5's
    },
}
_FIELDS = {
    "num_hidden_layers": "block_count",
    "hidden_size": "embedding_length",
    "num_attention_heads": "attention.head_count",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "max_position_embeddings": "context_length",
}
HYBRIDS = ("qwen35", "qwen35moe", "qwen3next")
_DELTA_NET = {
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
}
_GRANITES_FACTORS = {
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}
_LONGEST_WINDOW = 1 << 24
_LAYERS_OF_27B = {"gemma2": 46, "gemma3": 62}  # the one size of each whose queries are not scaled by their width
_OTHER_GRANITES = {"granitehybrid": "Mamba layers", "granitemoe": "experts"}
_SCALED_GEMMA3 = (34, 48, 62)  # the layers of the 4B, 12B and 27B, whose scaling Ollama's files leave out


class _Metadata:
    def __init__(self, file: GgufFile) -> None:
        self.file, self.architecture = file, file.values.get("general.architecture")

    def __call__(self, key: str, default: Any = None) -> Any:
        """The file may repeat the value for each layer, with 0 for those that it does not apply to."""
        name = f"{self.architecture}.{key}"
        value = self.file.values.get(name, default)
        if name in self.file.lists:
            distinct = set(self.file.lists[name]) - {0}
            value = distinct.pop() if len(distinct) == 1 else None
        if value is None:
            raise self.file.refusal(f"it has no single value for {name}")
        return value

    def by_layer(self, key: str) -> list[Any]:
        """The file may have one value for all."""
        own = self.file.lists.get(f"{self.architecture}.{key}") or [self(key)] * self("block_count")
        if len(own) != self("block_count"):
            raise self.file.refusal(f"it is damaged: its {key} has {len(own)} values. Download or convert it again")
        return own


def config_of(file: GgufFile) -> dict[str, Any]:
    read, tensors = _Metadata(file), file.tensors
    if read.architecture in _OTHER_GRANITES:
        raise file.refusal(f"it is a Granite with {_OTHER_GRANITES[read.architecture]}. Only dense ones are supported")
    if read.architecture not in _MODEL_TYPES:
        raise file.refusal(f"its architecture is {read.architecture!r}. Supported in GGUF: {', '.join(_MODEL_TYPES)}")
    if "token_embd.weight" not in tensors:
        raise file.refusal("it has no weights")
    config = {field: read(key) for field, key in _FIELDS.items()}
    for field, most in (("num_hidden_layers", len(tensors)), ("max_position_embeddings", _LONGEST_WINDOW)):
        if not (isinstance(config[field], int) and 0 < config[field] <= most):
            raise file.refusal(f"it is damaged: its {_FIELDS[field]} is {config[field]}. Download or convert it again")
    config |= {
        "vocab_size": len(tensors["token_embd.weight"].data),
        "tie_word_embeddings": "output.weight" not in tensors,
    }
    config |= dict.fromkeys(("sliding_window", "pad_token_id", "bos_token_id", "eos_token_id"))
    config["model_type"] = _MODEL_TYPES[read.architecture]
    return config | (_gemma4(read) if read.architecture == "gemma4" else _with_one_kind_of_head(read, config))


def _with_one_kind_of_head(read: _Metadata, common: dict[str, Any]) -> dict[str, Any]:
    config, tensors, heads = dict(common), read.file.tensors, common["num_attention_heads"]
    usual_width = config["hidden_size"] // max(heads, 1)
    config |= {
        "intermediate_size": read("feed_forward_length", read("expert_feed_forward_length", 0) or None),
        "num_key_value_heads": read("attention.head_count_kv", heads),
        "head_dim": (width := read("attention.key_length", usual_width)),
        "attention_bias": "blk.0.attn_q.bias" in tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in tensors,
        "rope_parameters": (rope := _rope(read, width)),
    }
    if experts := read("expert_count", 0):
        config["num_experts_per_tok"] = read("expert_used_count")
        if read.architecture == "llama":
            config |= {"model_type": "mixtral", "num_local_experts": experts}
        elif read.architecture == "gpt-oss":
            config |= {"num_local_experts": experts, "intermediate_size": read("expert_feed_forward_length")}
            config["sliding_window"] = read("attention.sliding_window")
        else:
            size = read("expert_feed_forward_length")
            config |= {"num_experts": experts, "moe_intermediate_size": size, "norm_topk_prob": True}
    if read.architecture in _LAYERS_OF_27B:
        is_27b = config["num_hidden_layers"] == _LAYERS_OF_27B[read.architecture]
        config["query_pre_attn_scalar"] = usual_width if is_27b else width
        config["sliding_window"] = read("attention.sliding_window", 4096)
        config |= {name: read(name, 0) or None for name in ("attn_logit_softcapping", "final_logit_softcapping")}
    if read.architecture == "gemma3":
        config |= _gemma3_attention(read, rope, config["num_hidden_layers"])
    if read.architecture == "phi3":
        config["sliding_window"] = read("attention.sliding_window", 0) or None
        longest = read("rope.scaling.original_context_length", config["max_position_embeddings"])
        config["original_max_position_embeddings"] = longest
    if read.architecture in HYBRIDS:
        config |= _hybrid(read, rope)
    if read.architecture == "granite":
        if not read("rope.scaling.finetuned", True):  # llama.cpp's switch for the rotation
            raise read.file.refusal("it uses attention without rotary positions, which is not supported")
        config |= {field: read(key) for field, key in _GRANITES_FACTORS.items()}
    if read.architecture == "mistral3" and (growth := read("attention.temperature_scale", 0)):
        ramp = {
            f"beta_{end}": read(f"rope.scaling.yarn_beta_{end}", usual)
            for end, usual in (("fast", 32.0), ("slow", 1.0))
        }
        scales = {"mscale": 1.0, "mscale_all_dim": read("rope.scaling.yarn_log_multiplier", 0.0)}
        config |= {
            "model_type": "ministral3",
            "rope_parameters": rope | ramp | scales | {"llama_4_scaling_beta": growth},
        }
    return config


def _hybrid(read: _Metadata, rope: dict[str, Any]) -> dict[str, Any]:
    """The file's last layers may be for multi-token prediction, which is not run."""
    config, tensors = {field: read(key) for field, key in _DELTA_NET.items()}, read.file.tensors
    layers = read("block_count") - read("nextn_predict_layers", 0)
    is_recurrent = (f"blk.{layer}.ssm_conv1d.weight" in tensors for layer in range(layers))
    if read("expert_count", 0):
        config["shared_expert_intermediate_size"] = read("expert_shared_feed_forward_length")
    return config | {
        "num_hidden_layers": layers,
        "layer_types": ["linear_attention" if own else "full_attention" for own in is_recurrent],
        "linear_value_head_dim": read("ssm.inner_size") // max(config["linear_num_value_heads"], 1),
        "rope_parameters": {"partial_rotary_factor": 1.0} | rope,
    }


def _gemma4(read: _Metadata) -> dict[str, Any]:
    """The file gives the full layers' unrotated channels huge divisors, and may give their keys as their values."""
    slides, widths, tensors = (
        read.by_layer("attention.sliding_window_pattern"),
        read.by_layer("feed_forward_length"),
        read.file.tensors,
    )
    kv_heads = dict(zip(slides, read.by_layer("attention.head_count_kv"), strict=True))
    if "rope_freqs.weight" not in tensors or len(kv_heads) != 2:
        raise read.file.refusal("it lacks one of Gemma 4's two kinds of layer. Convert it again")
    rotated = float((tensors["rope_freqs.weight"].data == 1).mean())
    far = {"rope_type": "proportional", "rope_theta": read("rope.freq_base"), "partial_rotary_factor": rotated}
    near = {"rope_type": "default", "rope_theta": read("rope.freq_base_swa", 1e4)}
    config = {
        "layer_types": ["sliding_attention" if own else "full_attention" for own in slides],
        "sliding_window": read("attention.sliding_window"),
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "head_dim": read("attention.key_length_swa"),
        "global_head_dim": read("attention.key_length"),
        "num_key_value_heads": kv_heads[True],
        "num_global_key_value_heads": kv_heads[False],
        "attention_k_eq_v": f"blk.{slides.index(False)}.attn_v.weight" not in tensors,
        "num_kv_shared_layers": read("attention.shared_kv_layers", 0),
        "hidden_size_per_layer_input": read("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": len(
            tensors.get("per_layer_token_embd.weight", tensors["token_embd.weight"]).data
        ),
        "final_logit_softcapping": read("final_logit_softcapping", 0) or None,
        "rope_parameters": {"full_attention": far, "sliding_attention": near},
    }
    if experts := read("expert_count", 0):
        config |= {"enable_moe_block": True, "num_experts": experts, "top_k_experts": read("expert_used_count")}
        config["moe_intermediate_size"] = read("expert_feed_forward_length")
    return config


def has_unusual_attention(file: GgufFile) -> bool:
    """Whether it is a Gemma 3 without a sliding window, or has Ollama's names for the rotation."""
    read = _Metadata(file)
    if read.architecture == "mistral3":
        return "mistral3.rope.scaling_beta" in file.values
    return read.architecture == "gemma3" and bool(not read("attention.sliding_window", 0) or read(OLLAMAS_BASE, 0))


def _gemma3_attention(read: _Metadata, rope: dict[str, Any], layers: int) -> dict[str, Any]:
    if base := read(OLLAMAS_BASE, 0):
        unstated = rope["rope_type"] == "default" and layers in _SCALED_GEMMA3
        rope = rope | {"rope_theta": base} | ({"rope_type": "linear", "factor": 8.0} if unstated else {})
    near = {"rope_type": "default", "rope_theta": read("rope.freq_base_swa", read("rope.local.freq_base", 1e4))}
    kinds = {} if read("attention.sliding_window", 0) else {"layer_types": ["full_attention"] * layers}
    return {"rope_parameters": {"full_attention": rope, "sliding_attention": near}, **kinds}


def _rope(read: _Metadata, width: int) -> dict[str, Any]:
    """Llama 3's scaling is not among these: the file has it as a tensor of divisors for the frequencies."""
    rope, tensors = {"rope_type": "default", "rope_theta": read("rope.freq_base", 1e4)}, read.file.tensors
    if (rotated := read("rope.dimension_count", width)) != width:
        rope["partial_rotary_factor"] = rotated / width
    if "rope_factors_short.weight" in tensors:
        rope |= {f"{end}_factor": tensors[f"rope_factors_{end}.weight"].data.tolist() for end in ("short", "long")}
        rope |= {"rope_type": "longrope", "attention_factor": read("rope.scaling.attn_factor", 1.0)}
    elif (kind := read("rope.scaling.type", "linear")) != "none" and (factor := read("rope.scaling.factor", 0)):
        rope |= {"rope_type": kind, "factor": factor}
    if rope["rope_type"] in ("longrope", "yarn"):
        rope["original_max_position_embeddings"] = read("rope.scaling.original_context_length")
    if rope["rope_type"] == "yarn" and not read("rope.scaling.yarn_truncate", read.architecture != "gpt-oss"):
        rope["truncate"] = False
    return rope
