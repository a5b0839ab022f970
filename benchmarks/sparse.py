"""Sparse decoding beside dense, and the pool's layouts beside one another.

python -m benchmarks.sparse answers questions.jsonl
python -m benchmarks.sparse speed 8000 32000
python -m benchmarks.sparse layouts
"""

import json
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, get_args

import torch
import typer
from torch import Tensor

from blender.engine.decode import Decoder, Input
from blender.engine.runtime import Runtime
from blender.engine.sparse import Sparsity
from blender.kernels.interface import Layout
from blender.kvcache.block_table import BlockTable
from blender.kvcache.pool import KVCacheConfig, Pool
from blender.loading.checkpoint import Checkpoint
from blender.loading.random_weights import random_checkpoint
from blender.method.meaning import Meaning, load_record_model
from blender.models.model import Model
from blender.profile import SparseSettings, find_profile
from blender.prompt import Prompt
from blender.runner import extend
from blender.settings import DEFAULT_MODEL, DEFAULT_RECORD_MODEL, BlendSettings, ModelSettings, Quantization
from blender.startup import build_model
from blender.work import finish
from service.measure.questions.files import read_questions
from service.measure.settings import ANSWER_TOKENS
from service.measure.trials.driver import Driver
from service.measure.trials.laboratory import Laboratory
from service.measure.trials.stored import precompute_all
from storage.allocator import keep_freed_memory

app = typer.Typer(add_completion=False)


@contextmanager
def _watching(model: Model, name: str, watch: Callable[..., Tensor | None]) -> Iterator[None]:
    """Calls to one of the kernels go through `watch`, which gets the kernel and its arguments."""
    setattr(model.kernels, name, partial(watch, getattr(model.kernels, name)))
    try:
        yield
    finally:
        delattr(model.kernels, name)


def _decode(driver: Driver, prompt: Prompt, tokens: int) -> tuple[list[int], float]:
    """The answer, and the seconds from its first token to its last."""
    answer = finish(driver.start(prompt, BlendSettings("blend"), tokens, keep=True))
    answer.cache.release()
    started = time.perf_counter()
    finish(driver.resume([answer]))
    return answer.tokens, time.perf_counter() - started


@app.command()
def answers(
    file: Path,
    limit: int = 100,
    model: str = DEFAULT_MODEL,
    quantization: Quantization | None = None,
    system: str | None = None,
    cache: Path = Path("kvblend-eval/cache"),
) -> None:
    """Each question is blended once. Then the engine answers it densely, with prompt lookup, and sparsely."""
    settings = ModelSettings(model, quantization=quantization)
    built, profile = build_model(Checkpoint.load(model, quantization), settings)
    ways = {"dense": SparseSettings(min_tokens=built.geometry.max_model_len), "sparse": SparseSettings(min_tokens=0)}
    profile = profile.model_copy(update={"sparse": ways["sparse"]})
    totals = {name: Counter[str]() for name in ways}
    with closing(Laboratory(built, cache, system, timed=False)) as laboratory:
        runtime = Runtime.assemble(built, profile, laboratory.store, profile.kv_dtype)
        assert runtime.sparsity
        driver, record_model = Driver(runtime), load_record_model(DEFAULT_RECORD_MODEL, "auto")
        meaning = Meaning(record_model) if record_model else None
        for question in read_questions(file, limit=limit):
            prompt = question.prompt(laboratory.builder, system, meaning)
            finish(precompute_all(runtime, prompt))
            driver.forget(prompt.scope.tenant)
            is_right = {}
            for name, sparse in ways.items():
                runtime.sparsity.settings = sparse
                tokens, seconds = _decode(driver, prompt, ANSWER_TOKENS)
                is_right[name] = question.is_met_by(built.tokenizer.decode(tokens))
                totals[name].update(tokens=len(tokens) - 1, milliseconds=round(1000 * seconds))
            for name, own in is_right.items():
                totals[name].update(right=int(own), right_alone=int(own and not all(is_right.values())))
            print(json.dumps({"question": question.id, "right": is_right, "so_far": totals}), flush=True)


def _filled(config: KVCacheConfig, tokens: int) -> BlockTable:
    cache = BlockTable(Pool(config, config.blocks_to_hold(tokens)))
    cache.reserve(0, tokens)
    for pages in cache.pool.pages.values():
        pages.copy_(torch.randn(pages.shape))
    return cache


def _pass(cache: BlockTable, tokens: int) -> Tensor:
    return finish(extend(cache, [5] * 32, tokens - 32))


def _in_turns(contenders: Mapping[str, Callable[[], Any]], repeats: int) -> dict[str, float]:
    """The median of what each returns, or if that is no float, of its time. In milliseconds."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(repeats):
        for name, work in contenders.items():
            started, result = time.perf_counter(), work()
            times[name].append(result if isinstance(result, float) else time.perf_counter() - started)
    return {name: round(1000 * statistics.median(found), 2) for name, found in times.items()}


def _attention_seconds(model: Model, work: Callable[[], object]) -> float:
    """Of a whole step, so that the KV comes from as far away as it does in use. Hashing and choosing count."""
    spent = []

    def timed(kernel: Callable[..., Tensor | None], *arguments: object) -> Tensor | None:
        started, result = time.perf_counter(), kernel(*arguments)
        spent.append(time.perf_counter() - started)
        return result

    with _watching(model, "step", timed), _watching(model, "choose", timed), _watching(model, "hash_keys", timed):
        work()
    return sum(spent)


@app.command()
def speed(tokens: list[int], model: str = DEFAULT_MODEL, repeats: int = 25) -> None:
    """On random weights and KV of the model's shape, with the sparse settings of its profile."""
    real = Checkpoint.load(model)
    settings = find_profile(model, real.fingerprint, real.geometry.layers, None).sparse or SparseSettings(min_tokens=0)
    built = random_checkpoint(model, "cpu", max_model_len=max(tokens) + 1).build("cpu")
    sparsity = Sparsity(built, settings)
    for length in tokens:
        cache = _filled(KVCacheConfig(built, codes=sparsity.codes), length)
        hashing = _in_turns({"hashing the prompt": partial(sparsity.catch_up, cache, length - 1)}, 1)
        steps = {
            name: partial(Decoder(cache.pool, 1, sparsity).step, [Input(cache, 5, length - 1, name == "sparse")])
            for name in ("dense", "sparse")
        }
        attention = {f"{name} attention": partial(_attention_seconds, built, work) for name, work in steps.items()}
        print(json.dumps({"tokens": length, "ms": _in_turns({**steps, **attention}, repeats) | hashing}))


@app.command()
def layouts(model: str = DEFAULT_MODEL, tokens: int = 4000, repeats: int = 9) -> None:
    """A decode step's attention, a pass of 32 rows, and a block's copy."""
    checkpoint = Checkpoint.load(model)
    for built in (checkpoint.build("cpu", compiled=compiled) for compiled in (True, False)):
        contenders: dict[str, Callable[[], Any]] = {}
        for layout in get_args(Layout):
            cache = _filled(KVCacheConfig(built, layout=layout), tokens)
            contenders[f"step, {layout}"] = partial(
                _attention_seconds, built, partial(Decoder(cache.pool, 1).step, [Input(cache, 5, tokens - 1)])
            )
            contenders[f"pass, {layout}"] = partial(_pass, cache, tokens)
            contenders[f"copy, {layout}"] = partial(cache.pool.copy, 0, 1, 2)
        print(json.dumps({"kernels": built.kernels.name, "ms": dict(sorted(_in_turns(contenders, repeats).items()))}))


if __name__ == "__main__":
    keep_freed_memory()
    app()
