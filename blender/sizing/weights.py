"""Adds up a model's matrices as kvblend keeps them. Norms and biases are left out, being about a thousandth."""

from collections.abc import Iterator, Sequence

from blender.forms import Role, form_for
from blender.gguf.file import HELD_AS
from blender.settings import Quantization
from blender.sizing import families
from blender.sizing.config import Config

_COUNTED = (
    *("llama", "mistral", "ministral3", "mixtral", "qwen2", "qwen3", "qwen3_moe"),
    *("gemma2", "gemma3", "gemma4", "gemma4_unified", "gpt_oss", "granite", "granitemoehybrid", "phi3", "smollm3"),
)
_LATENT = ("deepseek_v2", "deepseek_v3")
_HYBRID = ("qwen3_5", "qwen3_5_moe", "qwen3_next")

Shape = tuple[Role | None, int, int]
"""Outputs and inputs. One without a role is never quantised."""


def weight_bytes(
    config: Config, kinds: Sequence[str], item_bytes: int, quantization: Quantization | None
) -> int | None:
    """None for a family whose matrices are not counted. Raises UserError if the config lacks a size."""
    if (family := config.values["model_type"].removesuffix("_text")) not in (*_COUNTED, *_LATENT, *_HYBRID):
        return None
    table = (config.number("vocab_size"), config.number("hidden_size"))
    is_tied = config.values.get("tie_word_embeddings", family.startswith("gemma") or family == "smollm3")
    ends: list[Shape] = [("head", *table)] if is_tied and quantization else [("head", *table), ("other", *table)]
    is_mxfp4 = (scheme := config.section("quantization_config")) and scheme.values.get("quant_method") == "mxfp4"

    def size(shape: Shape, layer: int, *, in_mxfp4: bool = False) -> int:
        role, outputs, inputs = shape
        if role and in_mxfp4:
            return outputs * HELD_AS["MXFP4"].row_bytes(inputs)
        if role and quantization:
            return outputs * form_for(quantization, role, inputs, layer, len(kinds)).row_bytes(inputs)
        return outputs * inputs * item_bytes

    total = sum(size(shape, 0) for shape in ends)
    for layer, kind in enumerate(kinds):
        own = families.layer_config(config, kind, layer)
        shares_kv = layer >= len(kinds) - (config.optional("num_kv_shared_layers", 0) or 0)
        if kind == families.LINEAR:
            mixer = _delta_net(own)
        else:
            mixer = _latent(own) if family in _LATENT else _grouped(own, family, shares_kv=shares_kv)
        total += sum(size(shape, layer) for shape in (*mixer, *_per_layer_inputs(own)))
        total += sum(
            size(one, layer, in_mxfp4=bool(is_mxfp4)) for one in _feed_forward(own, layer, shares_kv=shares_kv)
        )
    return total


def _grouped(config: Config, family: str, *, shares_kv: bool) -> Iterator[Shape]:
    hidden, heads = config.number("hidden_size"), config.number("num_attention_heads")
    width, kv_heads = config.optional("head_dim") or hidden // heads, config.optional("num_key_value_heads") or heads
    kv_heads, gates = 0 if shares_kv else kv_heads, heads if family in _HYBRID else 0
    yield "values" if family == "phi3" else "other", (heads + gates + kv_heads) * width, hidden
    yield "values", kv_heads * width, hidden
    yield "other", hidden, heads * width


def _delta_net(config: Config) -> Iterator[Shape]:
    hidden, heads = config.number("hidden_size"), config.number("linear_num_value_heads")
    keys = config.number("linear_num_key_heads") * config.number("linear_key_head_dim")
    values = heads * config.number("linear_value_head_dim")
    yield "other", 2 * (keys + values), hidden
    yield None, 2 * heads, hidden
    yield None, 2 * keys + values, config.number("linear_conv_kernel_dim")
    yield "other", hidden, values


def _per_layer_inputs(config: Config) -> Iterator[Shape]:
    if width := config.optional("hidden_size_per_layer_input", 0):
        hidden = config.number("hidden_size")
        yield None, config.number("vocab_size_per_layer_input") + hidden, width
        yield "other", width, hidden
        yield "other", hidden, width


def _latent(config: Config) -> Iterator[Shape]:
    hidden, heads = config.number("hidden_size"), config.number("num_attention_heads")
    names = ("kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim")
    latent, rotary, unrotated, value = map(config.number, names)
    if rank := config.optional("q_lora_rank"):
        yield "other", rank, hidden
    yield "other", heads * (unrotated + rotary), rank or hidden
    yield "other", latent + rotary, hidden
    yield None, heads * (unrotated + value), latent
    yield "other", hidden, heads * value


def _feed_forward(config: Config, layer: int, *, shares_kv: bool) -> Iterator[Shape]:
    hidden, counts = config.number("hidden_size"), ("num_local_experts", "num_experts", "n_routed_experts")
    experts = next(filter(None, (config.optional(name, 0) for name in counts)), 0)
    dense_layers = config.values.get("mlp_only_layers")
    is_dense = layer < (config.optional("first_k_dense_replace", 0) or 0) or (
        isinstance(dense_layers, list) and layer in dense_layers
    )
    parts, has_dense = [], True
    if experts and not is_dense and not (layer + 1) % (config.optional("decoder_sparse_step") or 1):
        width = config.optional("moe_intermediate_size") or config.number("intermediate_size")
        gated = config.optional("shared_expert_intermediate_size", 0) or 0
        parts = [(experts, width), (1, gated or width * (config.optional("n_shared_experts", 0) or 0))]
        has_dense = config.flag("enable_moe_block")
        yield None, experts + bool(gated), hidden
    if has_dense:
        is_granite4 = config.values["model_type"] == "granitemoehybrid"
        width = config.number("shared_intermediate_size" if is_granite4 else "intermediate_size")
        parts.append((1, 2 * width if shares_kv and config.flag("use_double_wide_mlp") else width))
    for count, width in parts:
        yield "other", 2 * count * width, hidden
        yield "down", count * hidden, width
