"""Tiny random models, saved as real checkpoints."""

import tokenizers
import torch
import transformers

from service.evaluation.questions import sample_documents

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SCALED = {"rope_theta": 1e4, "factor": 4.0}
VARIANTS = {
    "llama": ("llama", {}),
    "llama-bias": ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 6}),
    "mistral": ("mistral", {"sliding_window": 70}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 110, "max_window_layers": 2}),
    "qwen3": ("qwen3", {"head_dim": 32, "tie_word_embeddings": True}),
    "linear": ("llama", {"rope_parameters": {"rope_type": "linear", **SCALED}}),
    "yarn": ("qwen3", {"rope_parameters": {"rope_type": "yarn", "original_max_position_embeddings": 512, **SCALED}}),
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
        for name, weight in model.named_parameters():
            if weight.ndim == 1:
                weight.normal_(1.0 if "norm" in name else 0.0, 0.2)
    model.to(dtype).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return str(folder)


def load_stock(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    ).requires_grad_(False)


def stock_greedy(stock, tokens, count):
    tokens = torch.tensor([tokens])
    generated = stock.generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=count, do_sample=False)
    return generated[0, tokens.shape[1] :].tolist()
