"""Times all contenders on the same prompts, taking turns so that a change in the machine's speed meets them all."""

import logging
import os
import statistics
import tempfile
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from blender.gguf.file import is_gguf
from blender.loading.source import read_config
from blender.settings import BlendSettings
from blender.tokenizer.tokenizer import Tokenizer
from service.child_server import child_server
from service.client import Client
from service.measure.benchmark import contenders
from service.measure.benchmark.contenders import Contender, Timing
from service.measure.benchmark.shape_race import INT8_BASELINE, INT8_BASELINE_NAME, ShapeRace
from service.measure.benchmark.workload import make_rounds
from service.measure.questions.files import read_questions
from service.measure.questions.question import Question, sample_questions
from service.measure.settings import BenchSettings
from service.measure.tables import markdown_table
from service.prompts.builder import PromptBuilder
from storage.catalog.catalog import Catalog
from storage.durable import make_folder

_FROM_DISK = "blend from disk"
_WARM_UPS = 2  # one fills the memory tiers, and the next is the first to use them

Json = dict[str, Any]

log = logging.getLogger(__name__)


def benchmark(settings: BenchSettings) -> Json:
    name = settings.model.model
    questions = read_questions(settings.file) if settings.file else sample_questions(1)
    with ExitStack() as stack:
        peers = [stack.enter_context(closing(Client(url, settings.peer_api_key))) for url in settings.peer_urls]
        others = [contenders.peer(client) for client in peers]
        max_model_len = read_config(name).get_text_config().max_position_embeddings
        builder = PromptBuilder(Tokenizer(name, None, settings.model.chat_template), max_model_len)
        races = [make_rounds(questions, tokens, settings.repeats + 1, builder) for tokens in sorted(settings.tokens)]
        sizes = [round(statistics.mean(len(question.prompt(builder).tokens) for question in race)) for race in races]

        make_folder(settings.scratch)
        store = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kvblend-bench-", dir=settings.scratch)))
        cold, cold_pid = _start(settings, store, stack, memory_cache_size="0")
        warm, warm_pid = _start(settings, store, stack, memory_cache_size="1TB")
        hardware = cold.call("/ready")
        blend = {"mode": "blend", "ratio": settings.ratio, "selector": settings.selector}
        field = [
            contenders.own(_FROM_DISK, cold, cold_pid, store, blend, "disk"),
            contenders.own("blend from memory", warm, warm_pid, store, blend, "memory"),
            contenders.own("full prefill", cold, cold_pid, store, {"mode": "full"}, "disk"),
        ]
        if hardware["blend_dtype"] == "int8":
            baseline = {"mode": "blend", "ratio": INT8_BASELINE.ratio, "selector": INT8_BASELINE.selector}
            field.append(contenders.own(INT8_BASELINE_NAME, cold, cold_pid, store, baseline, "disk"))
        if settings.stock and not is_gguf(name):
            trial = races[0][0].prompt(builder).tokens
            field.append(contenders.stock(name, hardware["device"], builder, trial, stack))
        results = [_race(rounds, tokens, cold, field + others) for rounds, tokens in zip(races, sizes, strict=True)]
    return {"model": name, "device": hardware["device"], "dtype": hardware["dtype"], "lengths": results}


def benchmark_shape(settings: BenchSettings) -> Json:
    """Random weights have no tokenizer to serve text with, so every contender is called directly."""
    make_folder(settings.scratch)
    blend = BlendSettings("blend", ratio=settings.ratio, selector=settings.selector)
    results = []
    with (
        tempfile.TemporaryDirectory(prefix="kvblend-bench-", dir=settings.scratch) as store,
        closing(Catalog(Path(store))) as catalog,
    ):
        catalog.settings(max_size=None)
        race = ShapeRace(settings.model, blend, catalog, max(settings.tokens), stock=settings.stock)
        for tokens in sorted(settings.tokens):
            prompts, rate = race.prepare(tokens, settings.repeats + _WARM_UPS)
            timings: dict[str, list[Timing]] = {name: [] for name in race.contenders}
            for prompt in prompts:
                for name, work in race.contenders.items():
                    timings[name].append(Timing(*work(prompt)))
            rows = [_row(name, runs[_WARM_UPS:], peak_memory=None) for name, runs in timings.items()]
            results.append({"tokens": tokens, "precompute_tokens_per_second": rate, "contenders": rows})
    kernels = race.model.kernels
    hardware = {
        "device": str(kernels.device),
        "dtype": str(kernels.dtype).removeprefix("torch."),
        "kernels": kernels.name,
    }
    return {"model": f"{settings.model.model} with random weights", **hardware, "lengths": results}


def _start(settings: BenchSettings, store: Path, stack: ExitStack, *, memory_cache_size: str) -> tuple[Client, int]:
    """Starts a server that ends with the `stack`, and returns its client and its process's id."""
    arguments = ["--store", str(store), "--port", "0", "--no-learn", "--max-store-size", "1PB"]
    arguments += ["--no-tune", "--audit-share", "0"]  # they would take the cores from the other contenders
    arguments += ["--memory-cache-size", memory_cache_size, "--gpu-cache-size", "0"]
    arguments += ["--prefix-cache-size", "256MiB"]  # else the peak memory would count every earlier prompt
    for option, value in asdict(settings.model).items():
        if isinstance(value, bool):
            arguments.append(f"--{option}" if value else f"--no-{option}")
        elif value is not None:
            arguments += [f"--{option.replace('_', '-')}", str(value)]
    environment = {key: value for key, value in os.environ.items() if not key.startswith("KVBLEND_")}
    server = stack.enter_context(child_server(arguments, environment))
    return stack.enter_context(closing(Client(server.url))), server.process.pid


def _race(rounds: Sequence[Question], tokens: int, client: Client, field: Sequence[Contender]) -> Json:
    """The first round only warms the caches of the contenders that need it."""
    documents = rounds[0].documents
    started = time.perf_counter()
    stored = client.precompute(documents, contenders.COLLECTION, contenders.salt_of(documents))
    precompute_rate = sum(entry["tokens"] for entry in stored) / (time.perf_counter() - started)
    for contender in field:
        if contender.warm:
            contender.time(replace(rounds[0], id=contenders.WARM_UP))
    timings: list[list[Timing]] = [[] for _ in field]
    for question in rounds[1:]:
        for contender, runs in zip(field, timings, strict=True):
            runs.append(contender.time(question))
            log.info("%s tokens, %s: %.2f s", tokens, contender.name, runs[-1].first_token_seconds)
    rows = [_row(contender.name, runs, contender.peak_memory()) for contender, runs in zip(field, timings, strict=True)]
    return {"tokens": tokens, "precompute_tokens_per_second": precompute_rate, "contenders": rows}


def _row(name: str, runs: Sequence[Timing], peak_memory: int | None) -> Json:
    medians = {figure: _median(getattr(timing, figure) for timing in runs) for figure in asdict(runs[0])}
    return {
        "name": name,
        **medians,
        "first_token_runs": [timing.first_token_seconds for timing in runs],
        "peak_memory_bytes": peak_memory,
    }


def _median(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.median(known) if known else None


def markdown(result: Json) -> str:
    def cell(value: float | None, style: str, unit: str = "", scale: float = 1) -> str:
        return "" if value is None else f"{value / scale:{style}}{unit}"

    header = ["", "ratio", "first token", f"x {_FROM_DISK}", "decode, tokens/s", "cached tokens", "peak memory"]
    parts = [
        f"{result['model']} on {result['device']} in {result['dtype']}; medians. `kvblend eval` gives the quality."
    ]
    for length in result["lengths"]:
        baseline = length["contenders"][0]["first_token_seconds"]
        rows = [
            [
                row["name"],
                cell(row["ratio"], ".2f"),
                cell(row["first_token_seconds"], ".3f", " s"),
                cell(row["first_token_seconds"], ".1f", scale=baseline),
                cell(row["tokens_per_second"], ".1f"),
                cell(row["cached_tokens"], ",.0f"),
                cell(row["peak_memory_bytes"], ".2f", " GB", 1e9),
            ]
            for row in length["contenders"]
        ]
        parts.append(
            f"## {length['tokens']:,} tokens, precomputed at {length['precompute_tokens_per_second']:,.0f} a second"
        )
        parts.append(markdown_table(header, rows))
    return "\n\n".join(parts) + "\n"
