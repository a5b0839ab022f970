"""Tiny random models, saved as real checkpoints."""

import functools

import tokenizers
import torch
import transformers

from service.measure.questions.question import sample_documents

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SCALED = {"rope_theta": 1e4, "factor": 4.0}
YARN = {"rope_type": "yarn", "original_max_position_embeddings": 512, **SCALED}
GEMMA = {"sliding_window": 70, "query_pre_attn_scalar": 20}
GRANITE = {"attention_multiplier": 0.2, "embedding_multiplier": 1.5, "residual_multiplier": 0.7, "logits_scaling": 1.25}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 40}
LATENT = {
    **EXPERTS,
    **{"kv_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 24, "v_head_dim": 20, "num_key_value_heads": 6},
    **{"n_routed_experts": 8, "n_shared_experts": 1, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1},
    "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7},
}
GEMMA4 = {
    **{"num_hidden_layers": 6, "layer_types": ["sliding_attention", "full_attention"] * 3, "sliding_window": 70},
    **{"global_head_dim": 32, "final_logit_softcapping": 3.0, "pad_token_id": None},
}
HYBRID = {
    **{"layer_types": ["linear_attention", "full_attention", "linear_attention", "linear_attention", "full_attention"]},
    **{"num_hidden_layers": 5, "head_dim": 32, "linear_num_key_heads": 2, "linear_num_value_heads": 6},
    **{"linear_key_head_dim": 16, "linear_value_head_dim": 16},
}
SHARED_EXPERT = EXPERTS | {"num_experts": 6, "shared_expert_intermediate_size": 48}
HYBRIDS = {
    "qwen3.5": ("qwen3_5_text", HYBRID),
    "qwen3.5-moe": ("qwen3_5_moe_text", HYBRID | SHARED_EXPERT | {"linear_num_value_heads": 2}),
    "qwen3-next": ("qwen3_next", HYBRID | SHARED_EXPERT | {"linear_value_head_dim": 48, "mlp_only_layers": [1]}),
}
CORE_VARIANTS = ("llama", "gemma4", "deepseek-v3", "qwen3.5")
VARIANTS = {
    **HYBRIDS,
    "gemma4": (
        "gemma4_text",
        GEMMA4
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
        | {"hidden_size_per_layer_input": 24, "vocab_size_per_layer_input": 704},
    ),
    "gemma4-moe": (
        "gemma4_text",
        GEMMA4
        | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 40}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0}
        | {"num_hidden_layers": 4, "layer_types": GEMMA4["layer_types"][:4]},
    ),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma3": (
        "gemma3_text",
        GEMMA
        | {
            "layer_types": ["sliding_attention", "sliding_attention", "full_attention", "sliding_attention"],
            "rope_parameters": {
                "sliding_attention": {"rope_type": "default", "rope_theta": 1e3},
                "full_attention": {"rope_type": "linear", **SCALED},
            },
        },
    ),
    "phi3": (
        "phi3",
        {
            **{"pad_token_id": 0, "sliding_window": 150, "max_position_embeddings": 8192},
            "original_max_position_embeddings": 2048,
            "rope_parameters": {
                **{"rope_type": "longrope", "rope_theta": 1e4, "partial_rotary_factor": 0.75},
                **{"short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5], "long_factor": [4.0] * 6},
            },
        },
    ),
    "ministral3": (
        "ministral3",
        {
            "pad_token_id": 0,
            "rope_parameters": YARN
            | {"original_max_position_embeddings": 128, "factor": 16.0, "llama_4_scaling_beta": 0.3}
            | {"mscale": 1.0, "mscale_all_dim": 1.0},
        },
    ),
    "gpt-oss": (
        "gpt_oss",
        {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 70, "intermediate_size": 64}
        | {"swiglu_limit": 1.5, "rope_parameters": YARN | {"truncate": False}},
    ),
    "granite": ("granite", GRANITE),
    "granite4": (
        "granitemoehybrid",
        GRANITE
        | {"layer_types": ["attention"] * 4, "num_local_experts": 0, "num_experts_per_tok": 0, "mamba_n_heads": 8}
        | {"position_embedding_type": "rope", "shared_intermediate_size": 96, "tie_word_embeddings": True},
    ),
    "smollm3": ("smollm3", {"pad_token_id": 0, "no_rope_layer_interval": 2}),
    "mixtral": ("mixtral", {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "qwen3-moe": ("qwen3_moe", EXPERTS | {"num_experts": 6, "norm_topk_prob": True, "mlp_only_layers": [1]}),
    "deepseek-v2": ("deepseek_v2", LATENT | {"q_lora_rank": None, "topk_method": "group_limited_greedy"}),
    "deepseek-v3": ("deepseek_v3", LATENT | {"q_lora_rank": 48}),
    "dynamic": ("llama", {"rope_parameters": {"rope_type": "dynamic", **SCALED}}),
    "llama": ("llama", {}),
    "llama-bias": ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 6}),
    "mistral": ("mistral", {"sliding_window": 70}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 110, "max_window_layers": 2}),
    "qwen3": ("qwen3", {"head_dim": 32, "tie_word_embeddings": True}),
    "linear": ("llama", {"rope_parameters": {"rope_type": "linear", **SCALED}}),
    "yarn": ("qwen3", {"rope_parameters": YARN}),
    "llama3": (
        "llama",
        {
            "rope_parameters": {
                "rope_type": "llama3",
                "original_max_position_embeddings": 64,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                **SCALED,
            }
        },
    ),
}


@functools.cache
def make_tokenizer(template=TEMPLATE, *, metaspace=False):
    """Byte-level as in Llama 3 and Qwen, or with SentencePiece's word marks as in Mistral."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    if metaspace:
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        backend.decoder = tokenizers.decoders.Metaspace(prepend_scheme="first", split=False)
        alphabet = [chr(code) for code in range(10, 127)]
    else:
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = tokenizers.decoders.ByteLevel()
        alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=700, special_tokens=["<|im_start|>", "<|im_end|>"], initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator([f"{document.body}\n\n" for document in sample_documents()], trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|im_end|>", chat_template=template
    )


@torch.random.fork_rng(devices=[])
def save_model(folder, kind="llama", seed=0, dtype=torch.float32, **overrides):
    """Norm weights and biases are random too, or a runner that skipped them would pass."""
    settings = {
        "vocab_size": 704,
        "hidden_size": 96,
        "intermediate_size": 136,
        "num_hidden_layers": 4,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 2048,
        "initializer_range": 0.1,
        "bos_token_id": 0,
        "eos_token_id": 1,
    }
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, **settings | overrides)
    )
    with torch.no_grad():
        for name, weight in model.state_dict().items():
            if name.endswith(("A_log", "dt_bias")):  # some heads forget within a few tokens, and some in hundreds
                weight.uniform_(-3, 0.5)
            elif name.endswith("conv1d.weight"):
                weight.normal_(0, 0.5)
            elif name.endswith(("sinks", "_proj_bias")):
                weight.normal_(0, 2 if "sinks" in name else 0.2)
            elif weight.ndim == 1 and "gemma4" in kind:  # it does not scale its scores, so its queries must be small
                weight.normal_(1, 0.2).mul_(0.25 if "q_norm" in name else 1)
            elif weight.ndim == 1:  # the other Gemmas and the hybrids add 1 to a norm's weight
                adds_one = "gemma" in kind or ("linear_key_head_dim" in overrides and "linear_attn" not in name)
                weight.normal_(float("norm" in name and not adds_one), 0.2)
            elif name.endswith(("mlp.gate.weight", "router.weight")):
                weight.normal_(0, 0.2)
            elif name.endswith("router.proj.weight"):  # so that a choice which rounding can tip has little weight
                weight.normal_(0, 6)
    model.to(dtype).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return str(folder)


@functools.cache
def load_stock(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    ).requires_grad_(False)


def stock_greedy(stock, tokens, count):
    tokens = torch.tensor([tokens])
    generated = stock.generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=count, do_sample=False)
    return generated[0, tokens.shape[1] :].tolist()
