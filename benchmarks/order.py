"""Writes question files for `kvblend eval`, with one long document's segments in their order and shuffled.

python -m benchmarks.order document.txt && kvblend eval in-order.jsonl shuffled.jsonl
"""

import json
import random
from itertools import accumulate
from pathlib import Path

import typer

from blender.method.precompute import SEGMENT_TOKENS
from blender.settings import DEFAULT_MODEL
from blender.tokenizer.tokenizer import Tokenizer
from service.prompts.cutting import cut

_PHRASE_WORDS = 6
_SHUFFLES = 2


def main(document: Path, tokens: int = 3000, questions: int = 24, model: str = DEFAULT_MODEL) -> None:
    """Each question quotes a few words from another place. There are no labels, so KL alone scores them."""
    text, chance = document.read_text(encoding="utf-8"), random.Random(0)
    segments = list(cut(text, Tokenizer(model), SEGMENT_TOKENS))
    ends = accumulate(len(segment.tokens) for segment in segments)
    parts = [text[one.start : one.end] for one, end in zip(segments, ends, strict=True) if end <= tokens]
    words = " ".join(parts).split()
    starts = (number * len(words) // questions for number in range(questions))
    asked = [f'What does the text say about "{" ".join(words[at : at + _PHRASE_WORDS])}"?' for at in starts]
    files = {"in-order": [parts], "shuffled": [chance.sample(parts, len(parts)) for _ in range(_SHUFFLES)]}
    for name, orders in files.items():
        lines = ({"documents": order, "questions": asked[at :: len(orders)]} for at, order in enumerate(orders))
        Path(f"{name}.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in lines), encoding="utf-8")


if __name__ == "__main__":
    typer.run(main)
