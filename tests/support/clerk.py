"""A tiny model with fixed likes: to call `search` until it has seen a tool's result, and then to answer."""

import copy

import torch

from tests.support import tiny

TEMPLATE = (
    "{% if tools %}<|im_start|>system\nCall in <tool_call></tool_call>: {{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'tool' %}<result>{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think></think>{% elif enable_thinking %}<think>{% endif %}{% endif %}"
)
THINKING = {"logit_bias": {"703": -70}, "frequency_penalty": 2}
"""With these it writes a few tokens before its </think>."""
_ALWAYS = {"<|im_end|>": 8, "</think>": 9, "}": 6, '"': 7, ",": 5, "7": 3}
_BEFORE, _AFTER = _ALWAYS | {"<tool_call>": 10, "s": 4}, _ALWAYS | {"{": 4, "f": 4}


def save_clerk(folder):
    """One attention head averages a mark that only <result> has, and that mark then outweighs all else."""
    folder = tiny.save_model(folder, vocab_size=720, max_position_embeddings=8192)
    tokenizer, model = copy.deepcopy(tiny.make_tokenizer(TEMPLATE)), copy.deepcopy(tiny.load_stock(folder))
    tokenizer.add_tokens(["<tool_call>", "</tool_call>", "<think>", "</think>", "<result>"])
    for weight in model.parameters():
        weight.fill_(weight.ndim == 1)
    model.model.embed_tokens.weight[:, 0] = 1
    model.model.embed_tokens.weight[tokenizer.convert_tokens_to_ids("<result>"), 1] = 1
    attention = model.model.layers[0].self_attn
    attention.v_proj.weight[0, 1], attention.o_proj.weight[2, 0] = 1, 1e6
    for feature, likes in ((0, _BEFORE), (2, _AFTER)):
        for piece, rank in likes.items():
            model.lm_head.weight[tokenizer.convert_tokens_to_ids(piece), feature] = 3 * rank
    model.to(torch.float32).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
