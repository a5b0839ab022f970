"""Sparse decoding beside dense, and the pool's layouts beside one another.

python -m benchmarks.sparse quality questions.jsonl --skip 50
python -m benchmarks.sparse speed 8000 32000
python -m benchmarks.sparse layouts
"""

import json
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, get_args

import torch
import typer
from torch import Tensor

from blender.engine.decode import Decoder, Input
from blender.engine.runtime import Runtime
from blender.engine.sparse import Sparsity
from blender.kernels.interface import KERNEL_BLOCK, DecodeMetadata, Layout, Scoring
from blender.kvcache.block_table import BlockTable
from blender.kvcache.pool import KVCacheConfig, Pool
from blender.loading.checkpoint import Checkpoint
from blender.loading.random_weights import random_checkpoint
from blender.method.divergence import divergences
from blender.models.model import Model
from blender.profile import SparseSettings, find_profile
from blender.prompt import Prompt
from blender.runner import extend
from blender.settings import DEFAULT_MODEL, BlendSettings, ModelSettings
from blender.startup import build_model
from blender.work import finish
from service.measure.questions.files import read_questions
from service.measure.questions.question import Question
from service.measure.trials.greedy import greedy
from service.measure.trials.reference import KL_TOKENS
from service.measure.trials.stored import precompute_all
from service.measure.trials.trial import follow
from service.prompts.builder import PromptBuilder
from storage.allocator import keep_freed_memory
from storage.catalog.catalog import Catalog
from storage.kv.segment_store import SegmentStore

app = typer.Typer(add_completion=False)


def long_prompts(questions: Sequence[Question], tokens: int, builder: PromptBuilder) -> Iterator[Prompt]:
    """Each question with its own documents in the middle, and the later questions' on both sides."""
    for number, question in enumerate(questions):
        documents, room = list(question.documents), tokens - len(question.prompt(builder).tokens)
        for other in chain.from_iterable(later.documents for later in (*questions[number:], *questions[:number])):
            if (
                all(other.text != one.text for one in documents)
                and (size := sum(len(s.tokens) + 2 for s in builder.cut(other.body))) <= room
            ):
                documents, room = [other, *documents] if len(documents) % 2 else [*documents, other], room - size
            if room < 100:
                break
        yield replace(question, documents=documents).prompt(builder)


@contextmanager
def _watching(model: Model, name: str, watch: Callable[..., Tensor | None]) -> Iterator[None]:
    """Calls to one of the kernels go through `watch`, which gets the kernel and its arguments."""
    setattr(model.kernels, name, partial(watch, getattr(model.kernels, name)))
    try:
        yield
    finally:
        delattr(model.kernels, name)


def _note_mass(
    masses: list[float],
    kernel: Callable[..., Tensor],
    queries: Tensor,
    pages: Tensor,
    metadata: DecodeMetadata,
    scoring: Scoring,
    chosen: Tensor | None,
) -> Tensor:
    if chosen is not None:
        keys = pages[metadata.tables[0], 0].transpose(0, 1).flatten(1, 2)[:, : metadata.end].float()
        weights = (queries.view(len(keys), -1, keys.shape[2]).float() @ keys.mT * scoring.scale).softmax(-1)
        kept = torch.zeros(len(keys), metadata.end // KERNEL_BLOCK + 2, dtype=torch.bool).scatter_(
            1, chosen[0] + 1, True
        )
        masses.append(float((weights * kept[:, None, torch.arange(metadata.end) // KERNEL_BLOCK + 1]).sum(-1).mean()))
    return kernel(queries, pages, metadata, scoring, chosen)


@app.command()
def quality(
    file: Path,
    skip: int = 0,
    limit: int = 12,
    tokens: int = 8000,
    model: str = DEFAULT_MODEL,
    cache: Path = Path("kvblend-eval/cache"),
) -> None:
    """KL from dense decoding to the profile's sparse decoding, after one blended prefill, along the dense answer."""
    built, profile = build_model(Checkpoint.load(model), ModelSettings(model))
    builder, kls, agreed, masses = PromptBuilder(built.tokenizer, built.geometry.max_model_len), [], [], list[float]()
    with closing(Catalog(cache)) as catalog:
        runtime = Runtime.assemble(built, profile, SegmentStore(catalog.disk, 0), profile.kv_dtype)
        for _, prompt in zip(range(limit), long_prompts(read_questions(file, skip), tokens, builder), strict=False):
            finish(precompute_all(runtime, prompt))
            prefill, start = finish(runtime.prefiller.prefill(prompt, BlendSettings("blend"))), len(prompt.tokens)
            with prefill.cache:
                answer, dense = greedy(built, prefill.cache, start, prefill.logits, KL_TOKENS)
                sparse = finish(follow(prefill.cache, start, answer[:-1], runtime.sparsity))
                with _watching(built, "step", partial(_note_mass, masses)):
                    finish(follow(prefill.cache, start, answer[:-1][:4], runtime.sparsity))
            kls.append(float(divergences(dense[1:], sparse).mean()))
            agreed += (sparse.argmax(-1) == dense[1:].argmax(-1)).tolist()
    figures = {"kl": kls, "top_1": agreed, "attention_mass": masses}
    print(
        json.dumps(
            {name: statistics.fmean(found) for name, found in figures.items()}
            | {"kl_error": statistics.stdev(kls) / len(kls) ** 0.5}
        )
    )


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
