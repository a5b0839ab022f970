"""One batched draw, beside sorting the vocabulary for each row as transformers does.

python -m benchmarks.sampling
"""

import json
import statistics
import time
from collections.abc import Callable

import torch
import transformers
import typer

from blender.engine.sampling import Sampler, sample
from blender.settings import Sampling
from storage.allocator import keep_freed_memory


def main(rows: int = 32, vocabulary: int = 128_000, top_p: float = 0.9, device: str = "cpu", repeats: int = 9) -> None:
    """On random logits. The two take turns."""
    keep_freed_memory()
    samplers = [Sampler(Sampling(top_p=top_p, seed=row), ()) for row in range(rows)]
    nucleus = transformers.TopPLogitsWarper(top_p)
    ways: dict[str, Callable[[torch.Tensor], object]] = {
        "batched": lambda logits: sample(samplers, logits),
        "sorted": lambda logits: [int(nucleus(None, row).softmax(-1).multinomial(1)) for row in logits.split(1)],
    }
    times: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(repeats):
        logits = 3 * torch.randn(rows, vocabulary, device=device)
        for name, draw in ways.items():
            started = time.perf_counter()
            draw(logits)
            times[name].append(time.perf_counter() - started)
    print(json.dumps({"ms": {name: 1000 * statistics.median(own) for name, own in times.items()}}))


if __name__ == "__main__":
    typer.run(main)
