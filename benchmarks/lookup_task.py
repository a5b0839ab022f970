"""Generated records to look values up in, and a small hybrid that is trained to do so."""

import random
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import tokenizers
import torch
import transformers

_WORDS = ["".join(letters) for letters in product("bdgkmptz", "aou", "bgkmptz", "ao")]
_NAMES, _VALUES, _FILLERS, _FIELDS = _WORDS[:64], _WORDS[64:128], _WORDS[128:144], _WORDS[144:148]
_VOCABULARY = {word: number for number, word in enumerate(["<s>", "<unk>", "?", ".", *_WORDS[:148]])}
_TEMPLATE = "<s> {% for message in messages %}{{ message.content }} {% endfor %}"
_BATCH, _ASKED = 16, 24
RECORDS = 10


@dataclass(frozen=True)
class Record:
    """Its name comes first, and then its fields in any order, with filler between them."""

    name: str
    values: dict[str, str]
    text: str

    @classmethod
    def of(cls, name: str, chance: random.Random, filler: int = 6) -> "Record":
        values = {field: chance.choice(_VALUES) for field in chance.sample(_FIELDS, len(_FIELDS))}
        parts = ([*chance.choices(_FILLERS, k=chance.randint(0, filler)), *pair] for pair in values.items())
        return cls(name, values, " ".join([name, *(word for part in parts for word in part), "."]))


def records(count: int, chance: random.Random, filler: int = 6) -> list[Record]:
    return [Record.of(name, chance, filler) for name in chance.sample(_NAMES, count)]


def _example(count: int, filler: int, chance: random.Random) -> tuple[list[int], list[int]]:
    """Its tokens, and as labels only the answers."""
    context = records(count, chance, filler)
    facts = [(record.name, *pair) for record in context for pair in record.values.items()]
    words, answers = ["<s>", *" ".join(record.text for record in context).split()], set()
    for fact in chance.sample(facts, min(_ASKED, len(facts))):
        words += ["?", *fact]
        answers.add(len(words) - 1)
    tokens = [_VOCABULARY[word] for word in words]
    return tokens, [token if at in answers else -100 for at, token in enumerate(tokens)]


def train(folder: Path, steps: int, seed: int) -> None:
    """The contexts grow whenever most answers are right."""
    chance, _ = random.Random(seed), torch.manual_seed(seed)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 2}
    sizes |= {"head_dim": 32, "linear_num_key_heads": 2, "linear_num_value_heads": 2, "num_hidden_layers": 4}
    sizes |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "vocab_size": len(_VOCABULARY)}
    config = transformers.AutoConfig.for_model(
        "qwen3_5_text", **sizes, full_attention_interval=2, initializer_range=0.08, tie_word_embeddings=True
    )
    model, level, right = transformers.AutoModelForCausalLM.from_config(config), 2, 0.0
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):  # as in Gated DeltaNet's own code, some heads begin with a long memory
            weight.data.uniform_(-6, -2)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.1, betas=(0.9, 0.98))
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = 3e-3 * min(1, (step + 1) / 50, 4 * (1 - step / steps))
        count = chance.randint(max(2, level // 2), level)
        examples = [_example(count, min(6, 2 * (level - 2)), chance) for _ in range(_BATCH)]
        tokens, labels = (
            torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, part)), batch_first=True, padding_value=padding)
            for part, padding in zip(zip(*examples, strict=True), (0, -100), strict=True)
        )
        output = model(tokens, labels=labels, use_cache=False)
        output.loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        hits = (output.logits[:, :-1].argmax(-1) == labels[:, 1:]).sum() / (labels >= 0).sum()
        if (right := 0.9 * right + 0.1 * float(hits)) > 0.9 and level < RECORDS + 2:
            level, right = level + 1, 0
        if step % 50 == 0:
            print(f"step {step}: up to {level} records, {float(hits):.0%} right", flush=True)
    model.save_pretrained(folder)
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(_VOCABULARY, "<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<s>", chat_template=_TEMPLATE)
    tokenizer.save_pretrained(folder)
