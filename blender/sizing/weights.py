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
    family = config.values["model_type"].removesuffix("_text")
    if family not in (*_COUNTED, *_LATENT, *_HYBRID):
        return None
    table = (config.number("vocab_size"), config.number("hidden_size"))
    is_tied = config.values.get("tie_word_embeddings", family.startswith("gemma") or family == "smollm3")
    ends: list[Shape] = [("head", *table)]
    if not (is_tied and quantization):  # only a quantised head also serves as the embedding
        ends.append(("other", *table))
    scheme = config.section("quantization_config")
    is_mxfp4 = scheme is not None and scheme.values.get("quant_method") == "mxfp4"

    def size(shape: Shape, layer: int, *, in_mxfp4: bool = False) -> int:
        role, outputs, inputs = shape
        if role and in_mxfp4:
            return outputs * HELD_AS["MXFP4"].row_bytes(inputs)
        if role and quantization:
            return outputs * form_for(quantization, role, inputs, layer, len(kinds)).row_bytes(inputs)
        return outputs * inputs * item_bytes

    total = sum(size(shape, 0) for shape in ends)
    for layer, kind in enumerate(kinds):
        layer_config = families.layer_config(config, kind, layer)
        shared_layers = config.optional("num_kv_shared_layers", least=0) or 0
        shares_kv = layer >= len(kinds) - shared_layers
        if kind == families.LINEAR:
            mixer = _delta_net(layer_config)
        elif family in _LATENT:
            mixer = _latent(layer_config)
        else:
            mixer = _grouped(layer_config, family, shares_kv=shares_kv)
        for shape in (*mixer, *_per_layer_inputs(layer_config)):
            total += size(shape, layer)
        for shape in _feed_forward(layer_config, layer, shares_kv=shares_kv):
            total += size(shape, layer, in_mxfp4=is_mxfp4)
    return total


def _grouped(config: Config, family: str, *, shares_kv: bool) -> Iterator[Shape]:
    """The queries and keys, the values, and the output."""
    hidden = config.number("hidden_size")
    heads = config.number("num_attention_heads")
    width = config.optional("head_dim") or hidden // heads
    kv_heads = config.optional("num_key_value_heads") or heads
    if shares_kv:
        kv_heads = 0
    gates = heads if family in _HYBRID else 0
    role: Role = "values" if family == "phi3" else "other"  # Phi-3 has them in one matrix with its values
    yield role, (heads + gates + kv_heads) * width, hidden
    yield "values", kv_heads * width, hidden
    yield "other", hidden, heads * width


def _delta_net(config: Config) -> Iterator[Shape]:
    hidden = config.number("hidden_size")
    heads = config.number("linear_num_value_heads")
    keys = config.number("linear_num_key_heads") * config.number("linear_key_head_dim")
    values = heads * config.number("linear_value_head_dim")
    yield "other", 2 * (keys + values), hidden
    yield None, 2 * heads, hidden
    yield None, 2 * keys + values, config.number("linear_conv_kernel_dim")
    yield "other", hidden, values


def _per_layer_inputs(config: Config) -> Iterator[Shape]:
    width = config.optional("hidden_size_per_layer_input", least=0)
    if width:
        hidden = config.number("hidden_size")
        yield None, config.number("vocab_size_per_layer_input") + hidden, width
        yield "other", width, hidden
        yield "other", hidden, width


def _latent(config: Config) -> Iterator[Shape]:
    hidden = config.number("hidden_size")
    heads = config.number("num_attention_heads")
    latent = config.number("kv_lora_rank")
    rotary = config.number("qk_rope_head_dim")
    unrotated = config.number("qk_nope_head_dim")
    value = config.number("v_head_dim")
    rank = config.optional("q_lora_rank")
    if rank:
        yield "other", rank, hidden
    yield "other", heads * (unrotated + rotary), rank or hidden
    yield "other", latent + rotary, hidden
    yield None, heads * (unrotated + value), latent
    yield "other", hidden, heads * value


def _feed_forward(config: Config, layer: int, *, shares_kv: bool) -> Iterator[Shape]:
    hidden = config.number("hidden_size")
    experts = _expert_count(config, layer)
    mlps = []  # how many there are of each width
    has_dense = True
    if experts:
        width = config.optional("moe_intermediate_size") or config.number("intermediate_size")
        gated_width = config.optional("shared_expert_intermediate_size", least=0)
        shared_width = gated_width or width * (config.optional("n_shared_experts", least=0) or 0)
        mlps = [(experts, width), (1, shared_width)]
        has_dense = config.flag("enable_moe_block")
        router_outputs = experts + 1 if gated_width else experts  # the shared expert's gate is one more
        yield None, router_outputs, hidden
    if has_dense:
        is_granite4 = config.values["model_type"] == "granitemoehybrid"
        width = config.number("shared_intermediate_size" if is_granite4 else "intermediate_size")
        if shares_kv and config.flag("use_double_wide_mlp"):
            width *= 2
        mlps.append((1, width))
    for count, width in mlps:
        yield "other", 2 * count * width, hidden
        yield "down", count * hidden, width


def _expert_count(config: Config, layer: int) -> int:
    """The routed experts of this layer, or 0 if it is dense."""
    for name in ("num_local_experts", "num_experts", "n_routed_experts"):
        experts = config.optional(name, least=0)
        if experts:
            break
    first_sparse_layer = config.optional("first_k_dense_replace", least=0) or 0
    if not experts or layer < first_sparse_layer:
        return 0
    dense_layers = config.values.get("mlp_only_layers")
    if isinstance(dense_layers, list) and layer in dense_layers:
        return 0
    sparse_step = config.optional("decoder_sparse_step") or 1
    return experts if (layer + 1) % sparse_step == 0 else 0
