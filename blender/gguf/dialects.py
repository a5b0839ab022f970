"""Files that llama.cpp's present converter did not write, such as Ollama's, put into its terms."""

import re
from typing import Any

from gguf import ReaderTensor

Values = dict[str, Any]
Tensors = dict[str, ReaderTensor]

OLLAMAS_BASE = "rope.global.freq_base"
# Encoders of images and sound, their projectors, and multi-token prediction.
_NOT_RUN = ("v.", "a.", "mm.", "model.vision_tower.", "mtp.")
_KV_TENSOR = re.compile(r"blk\.(\d+)\.attn_(k|v|k_norm)\.weight")
_TENSOR_ENDINGS = {
    ".attn_out.weight": ".attn_output.weight",
    ".attn_out.bias": ".attn_output.bias",
    ".attn_sinks": ".attn_sinks.weight",
    ".ssm_dt": ".ssm_dt.bias",
    ".ffn_gate_inp.per_expert_scale": ".ffn_down_exps.scale",
}
_MISTRALS_KEYS = {
    "mistral3.rope.scaling.beta_fast": "mistral3.rope.scaling.yarn_beta_fast",
    "mistral3.rope.scaling.beta_slow": "mistral3.rope.scaling.yarn_beta_slow",
    "mistral3.rope.scaling.mscale_all_dim": "mistral3.rope.scaling.yarn_log_multiplier",
    "mistral3.rope.scaling_beta": "mistral3.attention.temperature_scale",
}
_GEMMA3S_EPSILON = "gemma3.attention.layer_norm_rms_epsilon"
_PRE_TOKENIZERS = {"gpt-oss": "gpt-4o", "mistral3": "tekken", "qwen2": "qwen2"}
_LLAMA3S_START = (128_000, "<|begin_of_text|>")


def usual_values(values: Values, tensors: Tensors) -> Values:
    """Both arguments are as the file has them."""
    architecture = values.get("general.architecture")
    if architecture == "gptoss":
        return _gpt_oss(values, tensors)
    if architecture == "mistral3":
        return {usual: values[key] for key, usual in _MISTRALS_KEYS.items() if key in values} | values
    if architecture == "gemma3":
        return _gemma3(values, tensors)
    return values


def _gpt_oss(values: Values, tensors: Tensors) -> Values:
    unstated: Values = {"gpt-oss.rope.scaling.type": "yarn"}
    if "blk.0.ffn_down_exps.weight" in tensors:
        unstated["gpt-oss.expert_feed_forward_length"] = int(tensors["blk.0.ffn_down_exps.weight"].shape[0])
    renamed = {key.replace("gptoss.", "gpt-oss."): value for key, value in values.items()}
    return unstated | renamed | {"general.architecture": "gpt-oss"}


def _gemma3(values: Values, tensors: Tensors) -> Values:
    """Ollama's files leave out what its own code knows. Its name for the base also stands for the usual scaling."""
    has_vision = any(name.startswith("v.") for name in tensors)
    if _GEMMA3S_EPSILON in values and not has_vision:
        return values
    return {_GEMMA3S_EPSILON: 1e-6, f"gemma3.{OLLAMAS_BASE}": values.get("gemma3.rope.freq_base", 1e6)} | values


def usual_tensors(values: Values, tensors: Tensors) -> Tensors:
    """Without those that take no part in a text's pass. `values` is from `usual_values`."""
    endings = dict(_TENSOR_ENDINGS)
    if values.get("general.architecture") == "gpt-oss":
        endings[".ffn_norm.weight"] = ".post_attention_norm.weight"
    found = {}
    for name, tensor in tensors.items():
        if name.startswith(_NOT_RUN) or _is_for_shared_kv(name, values):
            continue
        ending = next(filter(name.endswith, endings), None)
        usual = name.removesuffix(ending) + endings[ending] if ending else name
        found[usual] = tensor._replace(name=usual)
    return found


def _is_for_shared_kv(name: str, values: Values) -> bool:
    """Gemma 4's first checkpoints have key and value weights even in the layers that read another's KV."""
    layers, shared = values.get("gemma4.block_count"), values.get("gemma4.attention.shared_kv_layers")
    found = _KV_TENSOR.fullmatch(name)
    if not (found and isinstance(layers, int) and isinstance(shared, int)):
        return False
    return int(found[1]) >= layers - shared


def lacks_pre_tokenizer(vocabulary: dict[str, Any]) -> bool:
    """Whether it is byte-level BPE, and does not say how text is split into words. The first converters did not."""
    return vocabulary.get("tokenizer_type") == "gpt2" and vocabulary.get("pre_tokenizer_type") in (None, "", "default")


def _is_llama3s(tokens: list[str]) -> bool:
    number, text = _LLAMA3S_START
    return len(tokens) > number and tokens[number] == text


def usual_vocabulary(vocabulary: dict[str, Any], values: Values, tensors: Tensors) -> dict[str, Any]:
    """`vocabulary` is as transformers reads it from the file. Ollama knows a tokenizer by the architecture."""
    usual = dict(vocabulary)
    architecture = values.get("general.architecture")
    if lacks_pre_tokenizer(usual):
        if architecture in _PRE_TOKENIZERS:
            usual["pre_tokenizer_type"] = _PRE_TOKENIZERS[architecture]
        elif _is_llama3s(usual["tokens"]):
            usual["pre_tokenizer_type"] = "llama-bpe"
    if architecture == "gemma4" and usual.get("tokenizer_type") == "llama":
        usual |= {"tokenizer_type": "gemma4", "pre_tokenizer_type": "default"}
    if architecture == "gemma3" and "token_embd.weight" in tensors:  # an image's token may have no embedding
        rows = len(tensors["token_embd.weight"].data)
        usual |= {name: usual[name][:rows] for name in ("tokens", "scores", "token_type") if name in usual}
    return usual
