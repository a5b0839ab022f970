"""The `config.json` that a GGUF file's metadata stands for. Where it is silent, llama.cpp's defaults hold."""

from typing import Any

from blender.gguf.file import GgufFile

_MODEL_TYPES = {
    **{name: name for name in ("llama", "qwen2", "qwen3", "gemma2", "phi3", "smollm3")},
    **{"qwen3moe": "qwen3_moe", "gemma3": "gemma3_text"},
}
_FIELDS = {
    "num_hidden_layers": "block_count",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "max_position_embeddings": "context_length",
}
_LONGEST_WINDOW = 1 << 24
_LAYERS_OF_27B = {"gemma2": 46, "gemma3": 62}  # the one size of each whose queries are not scaled by their width
_OLLAMAS_BASE = "rope.global.freq_base"
_SCALED_GEMMA3 = (34, 48, 62)  # the layers of the 4B, 12B and 27B, whose scaling Ollama's files leave out


class _Metadata:
    def __init__(self, file: GgufFile) -> None:
        self.file, self.architecture = file, file.values.get("general.architecture")

    def __call__(self, key: str, default: Any = None) -> Any:
        if (value := self.file.values.get(f"{self.architecture}.{key}", default)) is None:
            raise self.file.refusal(f"it has no single value for {self.architecture}.{key}")
        return value


def config_of(file: GgufFile) -> dict[str, Any]:
    read, tensors = _Metadata(file), file.tensors
    if read.architecture not in _MODEL_TYPES:
        raise file.refusal(f"its architecture is {read.architecture!r}. Supported in GGUF: {', '.join(_MODEL_TYPES)}")
    if "token_embd.weight" not in tensors:
        raise file.refusal("it has no weights")
    config = {field: read(key) for field, key in _FIELDS.items()}
    for field, most in (("num_hidden_layers", len(tensors)), ("max_position_embeddings", _LONGEST_WINDOW)):
        if not (isinstance(config[field], int) and 0 < config[field] <= most):
            raise file.refusal(f"it is damaged: its {_FIELDS[field]} is {config[field]}. Download or convert it again")
    heads = config["num_attention_heads"]
    usual_width = config["hidden_size"] // max(heads, 1)
    config |= {
        "model_type": _MODEL_TYPES[read.architecture],
        "vocab_size": len(tensors["token_embd.weight"].data),
        "num_key_value_heads": read("attention.head_count_kv", heads),
        "head_dim": (width := read("attention.key_length", usual_width)),
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_q.bias" in tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in tensors,
        "rope_parameters": (rope := _rope(read, width)),
        **dict.fromkeys(("sliding_window", "pad_token_id", "bos_token_id", "eos_token_id")),
    }
    if experts := read("expert_count", 0):
        config["num_experts_per_tok"] = read("expert_used_count")
        if read.architecture == "llama":
            config |= {"model_type": "mixtral", "num_local_experts": experts}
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
    return config


def has_unusual_attention(file: GgufFile) -> bool:
    """Whether it is a Gemma 3 without a sliding window, or with Ollama's names for the rotation."""
    read = _Metadata(file)
    return read.architecture == "gemma3" and bool(not read("attention.sliding_window", 0) or read(_OLLAMAS_BASE, 0))


def _gemma3_attention(read: _Metadata, rope: dict[str, Any], layers: int) -> dict[str, Any]:
    if base := read(_OLLAMAS_BASE, 0):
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
    return rope
