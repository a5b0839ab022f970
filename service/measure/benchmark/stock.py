"""Stock transformers, as the baseline for timing."""

import os
import time
from collections.abc import Sequence
from typing import Any

import torch
import transformers


def load_stock(name: str, device: str, dtype: str) -> "Stock":
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype, attn_implementation="sdpa")
    return Stock(model.to(device))


class Stock:
    def __init__(self, model: Any) -> None:
        self._model = model

    def pid(self) -> int:
        return os.getpid()

    @torch.inference_mode()
    def time(self, tokens: Sequence[int], new_tokens: int) -> tuple[float, float | None]:
        """Seconds to the first token, and tokens a second after it."""
        ids = torch.tensor([tokens], device=self._model.device)
        cache = transformers.DynamicCache(config=self._model.config)
        times = [time.perf_counter()]
        for _ in range(new_tokens):
            ids = self._model(ids, cache=cache, use_cache=True, logits_to_keep=1).logits.argmax(-1)
            ids.item()  # waits for the device
            times.append(time.perf_counter())
        rate = (new_tokens - 1) / (times[-1] - times[1]) if new_tokens > 1 else None
        return times[1] - times[0], rate
