"""How far quantised weights are from float32: KL at every token of a file's documents, under full prefill.

python -m benchmarks.weights questions.jsonl int8 int4 q8_0.gguf q4_k_m.gguf --model NAME
"""

import json
import math
import statistics
from pathlib import Path
from typing import cast, get_args

import torch
import typer
from torch import Tensor

from blender.kvcache.block_table import BlockTable
from blender.loading.checkpoint import Checkpoint
from blender.method.divergence import divergences
from blender.runner import extend
from blender.settings import DEFAULT_MODEL, Quantization
from blender.tokenizer.tokenizer import Tokenizer
from blender.work import finish
from service.measure.questions.files import read_questions


def _logits(checkpoint: Checkpoint, texts: list[list[int]]) -> list[Tensor]:
    model = checkpoint.build("cpu", "float32")
    passes = (extend(BlockTable.alone(model, len(ids)), ids, 0, outputs=len(ids)) for ids in texts)
    return list(map(finish, passes))


def main(file: Path, forms: list[str], model: str = DEFAULT_MODEL, documents: int = 16) -> None:
    """A form is a --quantization of the model, or a GGUF file of it."""
    tokenizer, questions = Tokenizer(model), read_questions(file)
    bodies = list(dict.fromkeys(document.body for question in questions for document in question.documents))
    texts = [tokenizer.start_tokens + tokenizer.encode(body).ids for body in bodies[:documents]]
    expected = _logits(Checkpoint.load(model), texts)
    for form in forms:
        own = (model, cast(Quantization, form)) if form in get_args(Quantization) else (form, None)
        pairs = list(zip(expected, _logits(Checkpoint.load(*own), texts), strict=True))
        kls = [float(divergences(true, found).mean()) for true, found in pairs]
        same = torch.cat([true.argmax(-1) == found.argmax(-1) for true, found in pairs])
        figures = {"kl": statistics.fmean(kls), "standard_error": statistics.stdev(kls) / math.sqrt(len(kls))}
        print(
            json.dumps({"form": form, **figures, "top_1": float(same.float().mean()), "tokens": len(same)}), flush=True
        )


if __name__ == "__main__":
    typer.run(main)
