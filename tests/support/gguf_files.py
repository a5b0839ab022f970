"""Writes a tiny checkpoint as GGUF, and gives transformers the weights that the `gguf` package reads back from it."""

import copy
import json

import gguf
import numpy as np
import torch

from tests.support import tiny

_ARCHITECTURES = {
    "mixtral": "llama",
    "granitemoehybrid": "granite",
    "qwen3_moe": "qwen3moe",
    "gemma3_text": "gemma3",
    "ministral3": "mistral3",
    "gemma4_text": "gemma4",
    "gpt_oss": "gpt-oss",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "qwen3_next": "qwen3next",
}
_IN_GEMMA4 = {
    "experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "experts.down_proj": "ffn_down_exps.weight",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "layer_scalar": "layer_output_scale.weight",
}
_UNITS = {
    "Q2_K": (slice(80, 84), (5e-3, 7e-3)),
    "Q3_K": (slice(108, 110), (1.5e-3,)),
    "IQ4_NL": (slice(0, 2), (1e-3,)),
    "IQ4_XS": (slice(0, 2), (5e-5,)),
    "Q4_K": (slice(0, 4), (2e-4, 1.5e-3)),
    "Q5_K": (slice(0, 4), (1e-4, 1.5e-3)),
    "Q6_K": (slice(208, 210), (5e-5,)),
    "IQ3_S": (slice(0, 2), (5e-4,)),
    "IQ3_XXS": (slice(0, 2), (4e-4,)),
    **dict.fromkeys(("IQ2_S", "IQ2_XS", "IQ2_XXS"), (slice(0, 2), (1.2e-3,))),
    "IQ1_S": (slice(0, 2), (8e-3,)),
    "IQ1_M": (None, (8e-3,)),
}


def _encode(rows, kind, chance):
    """The package cannot make these types, so those are random bytes with sane units."""
    if kind.name not in _UNITS:
        return gguf.quantize(rows, kind)
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = chance.integers(256, size=(rows.size // weights, size), dtype=np.uint8)
    where, units = _UNITS[kind.name]
    halves = (units * chance.uniform(0.5, 1, (len(blocks), 1))).astype(np.float16)
    if kind.name == "IQ1_M":  # its unit is spread over the tops of four words
        quarters = halves.view(np.uint16) >> np.arange(0, 16, 4) & 15
        blocks[:, -7::2] = blocks[:, -7::2] & 15 | quarters << 4
    else:
        blocks[:, where] = halves.view(np.uint8)
    return blocks.reshape(*rows.shape[:-1], -1)


def _metadata(out, config):
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    out.add_block_count(config.num_hidden_layers)
    out.add_context_length(config.max_position_embeddings)
    out.add_embedding_length(config.hidden_size)
    if hasattr(config, "intermediate_size"):
        out.add_feed_forward_length(config.intermediate_size)
    out.add_head_count(config.num_attention_heads)
    out.add_head_count_kv(config.num_key_value_heads)
    if config.model_type == "granitemoehybrid":
        out.add_head_count_kv([config.num_key_value_heads] * config.num_hidden_layers)
        out.add_expert_count(0)
        out.add_rope_scaling_finetuned(True)
    out.add_key_length(config.head_dim)
    out.add_layer_norm_rms_eps(config.rms_norm_eps)
    out.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] in ("linear", "yarn"):
        out.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        out.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] == "longrope":
        out.add_rope_dimension_count(2 * len(rope["short_factor"]))
        scale = np.log(config.max_position_embeddings) / np.log(config.original_max_position_embeddings)
        out.add_rope_scaling_attn_factors(scale**0.5)
        for end in ("short", "long"):
            out.add_tensor(f"rope_factors_{end}.weight", np.float32(rope[f"{end}_factor"]))
    for holder, field, add in (
        (rope, "original_max_position_embeddings", out.add_rope_scaling_orig_ctx_len),
        (rope, "llama_4_scaling_beta", out.add_attn_temperature_scale),
        (rope, "mscale_all_dim", out.add_rope_scaling_yarn_log_mul),
        (vars(config), "attention_multiplier", out.add_attention_scale),
        (vars(config), "embedding_multiplier", out.add_embedding_scale),
        (vars(config), "residual_multiplier", out.add_residual_scale),
        (vars(config), "logits_scaling", out.add_logit_scale),
        (vars(config), "sliding_window", out.add_sliding_window),
        (vars(config), "attn_logit_softcapping", out.add_attn_logit_softcapping),
        (vars(config), "final_logit_softcapping", out.add_final_logit_softcapping),
        (vars(config), "num_local_experts", out.add_expert_count),
        (vars(config), "num_experts", out.add_expert_count),
        (vars(config), "shared_expert_intermediate_size", out.add_expert_shared_feed_forward_length),
        (vars(config), "num_experts_per_tok", out.add_expert_used_count),
        (
            vars(config),
            "intermediate_size" if config.model_type == "gpt_oss" else "moe_intermediate_size",
            out.add_expert_feed_forward_length,
        ),
    ):
        if holder.get(field):
            add(holder[field])


def _gemma4_metadata(out, stock):
    config, layers = stock.config, stock.model.layers
    near, far = layers[0].self_attn, layers[1].self_attn
    out.add_block_count(len(layers))
    out.add_context_length(config.max_position_embeddings)
    out.add_embedding_length(config.hidden_size)
    out.add_feed_forward_length([layer.mlp.down_proj.in_features for layer in layers])
    out.add_head_count(heads := config.num_attention_heads)
    out.add_head_count_kv([heads // layer.self_attn.num_key_value_groups for layer in layers])
    out.add_key_length(far.head_dim)
    out.add_key_length_swa(near.head_dim)
    out.add_layer_norm_rms_eps(config.rms_norm_eps)
    out.add_rope_freq_base(config.rope_parameters["full_attention"]["rope_theta"])
    out.add_sliding_window(config.sliding_window)
    out.add_sliding_window_pattern([kind == "sliding_attention" for kind in config.layer_types])
    out.add_shared_kv_layers(config.num_kv_shared_layers)
    out.add_embedding_length_per_layer_input(config.hidden_size_per_layer_input)
    out.add_final_logit_softcapping(config.final_logit_softcapping)
    out.add_tensor("rope_freqs.weight", np.where(stock.model.rotary_emb.full_attention_inv_freq, np.float32(1), 1e30))
    if config.enable_moe_block:
        out.add_expert_count(config.num_experts)
        out.add_expert_used_count(config.top_k_experts)
        out.add_expert_feed_forward_length(config.moe_intermediate_size)


def _gpt_oss_views(name, weight):
    layer, kind = name.removeprefix("model.layers.").partition(".")[0], "bias" if "bias" in name else "weight"
    if "experts" in name:
        parts = {"gate": weight[..., ::2], "up": weight[..., 1::2]} if "gate_up" in name else {"down": weight}
        return {f"blk.{layer}.ffn_{part}_exps.{kind}": own if kind == "bias" else own.mT for part, own in parts.items()}
    own = "attn_sinks" if "sinks" in name else "post_attention_norm" if "post_attention" in name else None
    return own and {f"blk.{layer}.{own}.weight": weight}


def _hybrid_metadata(out, config):
    out.add_ssm_conv_kernel(config.linear_conv_kernel_dim)
    out.add_ssm_state_size(config.linear_key_head_dim)
    out.add_ssm_group_count(config.linear_num_key_heads)
    out.add_ssm_time_step_rank(config.linear_num_value_heads)
    out.add_ssm_inner_size(config.linear_num_value_heads * config.linear_value_head_dim)
    out.add_rope_dimension_count(config.head_dim // 4)
    out.add_block_count(config.num_hidden_layers + 1)
    out.add_nextn_predict_layers(1)
    out.add_tensor(f"blk.{config.num_hidden_layers}.nextn.enorm.weight", np.ones(config.hidden_size, np.float32))


def _write_delta_net(out, net, write):
    """Qwen3.5's files have the first value head of each key head, then the second, and so on."""
    at = f"blk.{net.layer_idx}."

    def tiled(size, shared=0):
        order = torch.arange(size).view(net.num_k_heads, net.num_v_heads // net.num_k_heads, -1)
        order = order if hasattr(net, "in_proj_ba") else order.transpose(0, 1)
        return torch.cat([torch.arange(shared), shared + order.flatten()])

    def matrix(name, weight, order):
        weight[order] = write(at + name, weight[order])

    heads, values, channels = tiled(net.num_v_heads), tiled(net.value_dim), tiled(net.value_dim, 2 * net.key_dim)
    out.add_tensor(f"{at}ssm_a", -net.A_log[heads].exp().numpy())
    out.add_tensor(f"{at}ssm_dt.bias", net.dt_bias[heads].numpy())
    out.add_tensor(f"{at}ssm_conv1d.weight", net.conv1d.weight[channels, 0].numpy())
    out.add_tensor(f"{at}ssm_norm.weight", net.norm.weight.numpy())
    matrix("ssm_out.weight", net.out_proj.weight, (slice(None), values))
    if hasattr(net, "in_proj_ba"):
        matrix("ssm_in.weight", net.in_proj_qkvz.weight, slice(None))
        matrix("ssm_ba.weight", net.in_proj_ba.weight, slice(None))
        return
    matrix("attn_qkv.weight", net.in_proj_qkv.weight, channels)
    matrix("attn_gate.weight", net.in_proj_z.weight, values)
    both = torch.cat([net.in_proj_b.weight[heads], net.in_proj_a.weight[heads]])
    net.in_proj_b.weight[heads], net.in_proj_a.weight[heads] = write(f"{at}ssm_beta_alpha.weight", both).chunk(2)


def _vocabulary(out, size):
    model = json.loads(tiny.make_tokenizer().backend_tokenizer.to_str())["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("gpt-2")
    out.add_token_list([*tokens, *(f"[PAD{n}]" for n in range(len(tokens), size))])
    out.add_token_types([gguf.TokenType.CONTROL] * 2 + [gguf.TokenType.NORMAL] * (size - 2))
    out.add_token_merges([" ".join(pair) for pair in model["merges"]])
    out.add_eos_token_id(1)
    out.add_chat_template(tiny.TEMPLATE)


def write_gguf(folder, path, kind="F32", values=None, change=lambda writer: None, **splitting):
    """`values` is another type for the values' matrices. Returns stock transformers on the dequantised weights."""
    stock, chance = copy.deepcopy(tiny.load_stock(folder)), np.random.default_rng(0)
    config, architecture = stock.config, _ARCHITECTURES.get(stock.config.model_type, stock.config.model_type)
    (key,) = (key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    out, names = (
        gguf.GGUFWriter(path, architecture, **splitting),
        gguf.get_tensor_name_map(key, config.num_hidden_layers),
    )
    _gemma4_metadata(out, stock) if architecture == "gemma4" else _metadata(out, config)
    _vocabulary(out, config.vocab_size)
    if config.rope_parameters.get("rope_type") == "llama3":
        plain = config.rope_parameters["rope_theta"] ** -(torch.arange(0, config.head_dim, 2) / config.head_dim)
        out.add_tensor("rope_freqs.weight", (plain / stock.model.rotary_emb.inv_freq).numpy())
    scalars = [(name, buffer) for name, buffer in stock.named_buffers() if "layer_scalar" in name]

    def write(target, rows):
        own = gguf.GGMLQuantizationType[values if values and "attn_v" in target else kind]
        out.add_tensor(target, encoded := _encode(rows.contiguous().numpy().copy(), own, chance), raw_dtype=own)
        return torch.tensor(gguf.dequantize(encoded, own))

    if nets := [layer.linear_attn for layer in stock.model.layers if hasattr(layer, "linear_attn")]:
        _hybrid_metadata(out, config)
    for net in nets:
        _write_delta_net(out, net, write)
    for name, weight in [*stock.named_parameters(), *scalars]:
        if "linear_attn" in name:
            continue
        if own := _IN_GEMMA4.get(name.split(".", 3)[-1]):
            views = {f"blk.{name.split('.')[2]}.{own}": weight}
        elif architecture == "gpt-oss" and (views := _gpt_oss_views(name, weight)):
            pass
        elif "shared_mlp" in name:
            parts = ("gate", "up") if "input" in name else ("down",)
            for part, rows in zip(parts, weight.chunk(len(parts)), strict=True):
                rows.copy_(write(f"blk.{name.split('.')[2]}.ffn_{part}.weight", rows))
            continue
        elif "experts" in name:
            parts = ("gate", "up") if "gate_up" in name else ("down",)
            own = [f"blk.{name.split('.')[2]}.ffn_{part}_exps.weight" for part in parts]
            views = dict(zip(own, weight.chunk(len(own), dim=1), strict=True))
        elif architecture in ("llama", "smollm3", "granite", "mistral3") and name.split(".")[-2] in (
            "q_proj",
            "k_proj",
        ):
            paired = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2)
            views = {names.get_name(name, (".weight", ".bias")): paired}
        else:
            views = {names.get_name(name, (".weight", ".bias")): weight}
        for target, view in views.items():
            rows = view.reshape(view.shape if "experts" in name else weight.shape).contiguous()
            if weight.ndim == 1 or "gate_inp" in target or target.endswith("bias"):
                adds_one = architecture in ("gemma2", "gemma3") or (bool(nets) and "norm" in name)
                out.add_tensor(target, rows.numpy() + np.float32(adds_one))
            else:
                view.copy_(write(target, rows).view(view.shape))
    change(out)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
    return stock
