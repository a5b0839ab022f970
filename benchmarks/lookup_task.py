"""Generated records to look values up in, and a small hybrid that is trained to do so."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import tokenizers
import torch
import transformers

_WORDS = ["".join(letters) for letters in product("bdgkmptz", "aou", "bgkmptz", "ao")]
_NAMES, _VALUES, _FILLERS, _FIELDS = _WORDS[:32], _WORDS[32:96], _WORDS[96:112], _WORDS[112:115]
_VOCABULARY = {word: number for number, word in enumerate(["<s>", "<unk>", "?", ".", *_WORDS[:115]])}
_TEMPLATE = "<s> {% for message in messages %}{{ message.content }} {% endfor %}"
_BATCH, _ASKED = 24, 24
_NAMING = 0.3  # the weight of that loss
_STAGES = ((4, 1, 0), (8, 1, 1), (8, 1, 4), (6, 2, 2), (8, 3, 2), (10, 3, 4), (12, 3, 6))
"""Records, fields and the longest filler. With all fields from the start, it learns to go by the field alone."""
RECORDS = 10


@dataclass(frozen=True)
class Record:
    """Its name comes first, and then its fields in any order, with filler between them."""

    name: str
    values: dict[str, str]
    text: str

    @classmethod
    def of(cls, name: str, chance: random.Random, fields: Sequence[str], filler: int) -> "Record":
        values = {field: chance.choice(_VALUES) for field in chance.sample(fields, len(fields))}
        parts = ([*chance.choices(_FILLERS, k=chance.randint(0, filler)), *pair] for pair in values.items())
        return cls(name, values, " ".join([name, *(word for part in parts for word in part), "."]))


def records(count: int, chance: random.Random, fields: int = len(_FIELDS), filler: int = 6) -> list[Record]:
    own = chance.sample(_FIELDS, fields)
    return [Record.of(name, chance, own, filler) for name in chance.sample(_NAMES, count)]


def _example(count: int, fields: int, filler: int, chance: random.Random) -> tuple[list[int], list[int]]:
    """Its tokens, and what is to be predicted at each: an answer, or in a record its name, which speeds learning."""
    context = records(count, chance, fields, filler)
    facts = [(record.name, *pair) for record in context for pair in record.values.items()]
    pairs = [("<s>", ""), *((word, record.name) for record in context for word in record.text.split())]
    for name, field, value in chance.sample(facts, min(_ASKED, len(facts))):
        pairs += [("?", ""), (name, ""), (field, value), (value, "")]
    return [_VOCABULARY[word] for word, _ in pairs], [_VOCABULARY.get(label, -100) for _, label in pairs]


def train(folder: Path, steps: int, seed: int) -> None:
    """It goes on to the next stage whenever most answers are right."""
    chance, _ = random.Random(seed), torch.manual_seed(seed)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 2}
    sizes |= {"head_dim": 32, "linear_num_key_heads": 4, "linear_num_value_heads": 4, "num_hidden_layers": 4}
    sizes |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "vocab_size": len(_VOCABULARY)}
    config = transformers.AutoConfig.for_model(
        "qwen3_5_text", **sizes, full_attention_interval=2, initializer_range=0.08
    )
    model, level, right = transformers.AutoModelForCausalLM.from_config(config), 0, 0.0
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):  # as in Gated DeltaNet's own code, the heads begin with memories of all lengths
            weight.data.copy_(torch.linspace(-5, 1, len(weight)))
        elif name.endswith("embed_tokens.weight"):  # so that the layers' first outputs do not drown it
            weight.data.normal_(0, 1)
        elif name.endswith("conv1d.weight"):
            weight.data.normal_(0, 0.5)
        elif name.endswith("q_norm.weight"):  # or attention could not single one token out of hundreds
            weight.data.fill_(1)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.01, betas=(0.9, 0.98))
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = 2e-3 * min(1, (step + 1) / 50, 4 * (1 - step / steps))
        examples = [_example(*_STAGES[level], chance) for _ in range(_BATCH)]
        tokens, labels = (
            torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, part)), batch_first=True, padding_value=padding)
            for part, padding in zip(zip(*examples, strict=True), (0, -100), strict=True)
        )
        logits, is_answer = model(tokens, use_cache=False).logits, labels >= _VOCABULARY[_VALUES[0]]
        losses = torch.nn.functional.cross_entropy(logits.mT, labels, reduction="none")
        (losses[is_answer].mean() + _NAMING * losses[~is_answer].mean()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        hits = (logits.argmax(-1) == labels)[is_answer].float().mean()
        if (right := 0.9 * right + 0.1 * float(hits)) > 0.8 and level < len(_STAGES) - 1:
            level, right = level + 1, 0
        if step % 50 == 0:
            print(f"step {step}: stage {level}, {float(hits):.0%} right", flush=True)
    model.save_pretrained(folder)
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(_VOCABULARY, "<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<s>", chat_template=_TEMPLATE)
    tokenizer.save_pretrained(folder)
