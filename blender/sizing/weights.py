"""Adds up a model's matrices as kvblend keeps them. Norms and biases are left out, being about a thousandth."""

from collections.abc import Iterator

from blender.forms import Role, form_for
from blender.gguf.file import HELD_AS
from blender.settings import Quantization
from blender.sizing import families
from blender.sizing.config import Config

_COUNTED = (
    *("llama", "mistral", "ministral3", "mixtral", "qwen2", "qwen3", "qwen3_moe"),
    *("gemma2", "gemma3", "gpt_oss", "granite", "phi3", "smollm3"),
)
_LATENT = ("deepseek_v2", "deepseek_v3")

Shape = tuple[Role | None, int, int]
"""Outputs and inputs. One without a role is never quantised."""


def weight_bytes(config: Config, item_bytes: int, quantization: Quantization | None) -> int | None:
    """None for a family whose matrices are not counted. Raises UserError if the config lacks a size."""
    if (family := config.values["model_type"].removesuffix("_text")) not in (*_COUNTED, *_LATENT):
        return None
    layers, table = families.layer_count(config), (config.number("vocab_size"), config.number("hidden_size"))
    is_tied = config.values.get("tie_word_embeddings", family.startswith("gemma") or family == "smollm3")
    ends: list[Shape] = [("head", *table)] if is_tied and quantization else [("head", *table), ("other", *table)]

    def size(shape: Shape, layer: int) -> int:
        role, outputs, inputs = shape
        if role and quantization:
            return outputs * form_for(quantization, role, inputs, layer, layers).row_bytes(inputs)
        return outputs * inputs * item_bytes

    attention = list(_latent(config) if family in _LATENT else _grouped(config, fused=family == "phi3"))
    within = sum(size(shape, layer) for layer in range(layers) for shape in attention)
    is_mxfp4 = (scheme := config.section("quantization_config")) and scheme.values.get("quant_method") == "mxfp4"
    for layer in range(layers):
        for role, outputs, inputs in _feed_forward(config, layer):
            held = outputs * HELD_AS["MXFP4"].row_bytes(inputs)
            within += held if role and is_mxfp4 else size((role, outputs, inputs), layer)
    return sum(size(shape, 0) for shape in ends) + within


def _grouped(config: Config, *, fused: bool) -> Iterator[Shape]:
    hidden, heads = config.number("hidden_size"), config.number("num_attention_heads")
    width, kv_heads = config.optional("head_dim") or hidden // heads, config.optional("num_key_value_heads") or heads
    yield "values" if fused else "other", (heads + kv_heads) * width, hidden
    yield "values", kv_heads * width, hidden
    yield "other", hidden, heads * width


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


def _feed_forward(config: Config, layer: int) -> Iterator[Shape]:
    hidden, counts = config.number("hidden_size"), ("num_local_experts", "num_experts", "n_routed_experts")
    experts = next(filter(None, (config.optional(name, 0) for name in counts)), 0)
    dense_layers = config.values.get("mlp_only_layers")
    is_dense = layer < (config.optional("first_k_dense_replace", 0) or 0) or (
        isinstance(dense_layers, list) and layer in dense_layers
    )
    parts = [(1, config.number("intermediate_size"))]
    if experts and not is_dense and not (layer + 1) % (config.optional("decoder_sparse_step") or 1):
        width = config.optional("moe_intermediate_size") or parts[0][1]
        parts = [(experts, width), (1, width * (config.optional("n_shared_experts", 0) or 0))]
        yield None, experts, hidden
    for count, width in parts:
        yield "other", 2 * count * width, hidden
        yield "down", count * hidden, width
