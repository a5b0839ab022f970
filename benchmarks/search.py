"""How well and how fast search finds passages, and what embedding them costs.

python -m benchmarks.search recall many-xquad.jsonl many-hotpotqa.jsonl
python -m benchmarks.search speed
python -m benchmarks.search bound
python -m benchmarks.search cost

`paraphrases.jsonl` has model-written, model-labelled questions on the built-in documents.
"""

import json
import random
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, get_args

import numpy as np
import typer

from benchmarks.decoding import served
from blender.kernels.choice import choose_device
from blender.models.reranker import Reranker
from blender.settings import DEFAULT_MODEL
from blender.tokenizer.tokenizer import Tokenizer
from blender.work import finish
from service.client import Client
from service.measure.benchmark.workload import make_rounds
from service.measure.questions.files import read_questions
from service.measure.questions.question import SYSTEM, built_in_documents, sample_questions
from service.prompts.builder import PromptBuilder
from service.search.embeddings import PASSAGES_A_TURN, Embeddings, load_embeddings
from service.search.searcher import Search, Searcher, SearchMode
from service.settings import DEFAULT_EMBEDDING_MODEL
from storage.catalog.catalog import Catalog, SegmentRow
from storage.document import Document
from storage.kv.disk import drop_page_cache
from storage.kv.references import in_parts

_PARAPHRASES = Path(__file__).with_name("paraphrases.jsonl")
_SEGMENTS_A_DOCUMENT, _WORDS_A_SEGMENT = 5, 120
_FILTERS: dict[str, dict[str, Any]] = {
    "none": {},
    "half": {"year": {"$gte": 2020}},
    "a sixth": {"audience": "all", "year": {"$gte": 2020}},
    "a hundredth": {"team": {"$in": ["team 7"]}},
}

app = typer.Typer(add_completion=False)


@contextmanager
def _store(embedding_model: str) -> Iterator[tuple[Catalog, Embeddings]]:
    with tempfile.TemporaryDirectory(dir=".") as folder, closing(Catalog(Path(folder))) as catalog:
        if not isinstance(embeddings := load_embeddings(embedding_model, "auto", catalog), Embeddings):
            raise typer.Exit(1)
        yield catalog, embeddings


def labelled(file: Path) -> tuple[list[Document], list[tuple[str, set[str]]]]:
    """The documents, and each question with the ids of those that answer it."""
    lines = [json.loads(line) for line in file.read_text(encoding="utf-8").splitlines()]
    if "document" in lines[0]:
        return built_in_documents(), [(line["question"], {line["document"]}) for line in lines]
    if "documents" not in lines[0]:  # each is to be found by its id
        return [Document(line["text"], line["id"]) for line in lines], [
            (f"What about {line['id']}?", {line["id"]}) for line in lines
        ]
    documents, asked = dict[str, Document](), []
    for question in read_questions(file):
        own = [documents.setdefault(d.body, Document(d.text, str(len(documents)), d.title)) for d in question.documents]
        if holding := {str(d.id) for d in own if any(answer in d.body for answer in question.answers)}:
            asked.append((question.text, holding))
    return list(documents.values()), asked


@app.command()
def recall(
    files: Annotated[list[Path] | None, typer.Argument()] = None,
    embedding_model: str = DEFAULT_EMBEDDING_MODEL,
    rerank_model: str | None = None,
) -> None:
    """At 1 and at 3. A paragraph answers a question if it is of its context and holds a labelled answer.

    `answered` is the share of questions for which `retrieve` gives any passage, and `unrelated` the same for the
    questions on the built-in sample documents.
    """
    builder = PromptBuilder(Tokenizer(DEFAULT_MODEL), 8192)
    reranker = Reranker(rerank_model, choose_device("auto")) if rerank_model else None
    ways = {mode: Search("", [], [], 3, mode) for mode in get_args(SearchMode)}
    ways |= {"reranked": replace(ways["hybrid"], rerank=True)} if reranker else {}
    with _store(embedding_model) as (catalog, embeddings):
        for file in files or [_PARAPHRASES]:
            documents, asked = labelled(file)
            cut = [(d, [SegmentRow(d.body[s.start : s.end], 1, "") for s in builder.cut(d)]) for d in documents]
            for some in in_parts(catalog.put("", file.name, cut), PASSAGES_A_TURN):
                embeddings.vectors.add(finish(embeddings.of_passages(embeddings.vectors.lacking(some))))
            print(json.dumps({"file": file.name, "documents": len(documents), "questions": len(asked)}), flush=True)
            searcher = Searcher(catalog, embeddings, reranker=reranker)
            for name, way in ways.items():
                figures = _measure(searcher, replace(way, collections=[file.name]), asked)
                print(json.dumps({"search": name} | {key: round(one, 3) for key, one in figures.items()}), flush=True)


def _measure(searcher: Searcher, way: Search, asked: Sequence[tuple[str, set[str]]]) -> dict[str, float]:
    started = time.perf_counter()
    found = [searcher.judged(replace(way, questions=[text]), []) for text, _ in asked]
    seconds = (time.perf_counter() - started) / len(asked)
    rights = [[one.hit.document_id in ids for one in hits] for (hits, _), (_, ids) in zip(found, asked, strict=True)]
    others = (searcher.judged(replace(way, questions=[one.text]), [])[1] for one in sample_questions(1))
    return {
        **{f"at {count}": statistics.fmean(any(own[:count]) for own in rights) for count in (1, 3)},
        "answered": statistics.fmean(is_related for _, is_related in found),
        "unrelated": statistics.fmean(others),
        "seconds": seconds,
    }


def _fill(catalog: Catalog, embeddings: Embeddings, texts: Sequence[str], segments: int) -> None:
    """Words are drawn from the texts, so they are as common as there. A vector is a real one with noise added."""
    words, chance, noise = [word for text in texts for word in text.split()], random.Random(0), np.random.default_rng(0)
    real = np.concatenate(
        list(
            Searcher(catalog).run(
                embeddings.embedder.embed([embeddings.embedder.windows(text, "passage") for text in texts])
            )
        )
    )

    def entry(number: int) -> tuple[Document, list[SegmentRow]]:
        parts = [" ".join(chance.choices(words, k=_WORDS_A_SEGMENT)) for _ in range(_SEGMENTS_A_DOCUMENT)]
        metadata = {
            "year": 2010 + number % 20,
            "audience": ("all", "staff", "board")[number % 3],
            "team": f"team {number % 100}",
        }
        return Document("\n\n".join(parts), str(number), metadata=metadata), [SegmentRow(part, 1, "") for part in parts]

    for start in range(0, segments // _SEGMENTS_A_DOCUMENT, 1000):
        numbers = catalog.put("default", "large", [entry(number) for number in range(start, start + 1000)])
        own = (real[noise.integers(len(real), size=1 + number % 2)] for number in numbers)  # half have two windows
        embeddings.vectors.add({n: v + noise.normal(0, 0.04, v.shape) for n, v in zip(numbers, own, strict=True)})


def _fill_if_new(store: Path, texts: Sequence[str], segments: int) -> None:
    if store.exists():
        return
    with closing(Catalog(store)) as catalog:
        embeddings = load_embeddings(DEFAULT_EMBEDDING_MODEL, "auto", catalog)
        if isinstance(embeddings, Embeddings):
            _fill(catalog, embeddings, list(dict.fromkeys(texts)), segments)


def _seconds(work: Any) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


@app.command()
def speed(
    store: Annotated[Path, typer.Option(help="It is filled if it is new.")] = Path("search-store"),
    file: Path | None = None,
    segments: int = 100_000,
    fill_only: bool = False,
) -> None:
    """A hybrid search over HTTP, beside the first token of a 4,000-token prompt from disk on the same server."""
    pool = read_questions(file) if file else sample_questions(4)
    _fill_if_new(store, [document.text for one in pool for document in one.documents], segments)
    if fill_only:
        return
    rounds, times = make_rounds(pool, 4000, 4, PromptBuilder(Tokenizer(DEFAULT_MODEL), 8192)), defaultdict(list)
    with served(DEFAULT_MODEL, "--store", str(store), "--memory-cache-size", "0") as client:
        client.precompute(rounds[0].documents, "default")
        for number, question in enumerate(rounds):
            drop_page_cache(store.glob("segments/*/*"))
            messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": question.content}]
            body = {"messages": messages, "documents": [{"id": d.id} for d in question.documents], "max_tokens": 1}
            times["first token"].append(client.ask(body | {"blend": {"prefix_cache": False}}).first_token_seconds)
            for asked in pool[number * 10 : number * 10 + 10]:
                for name, wanted in _FILTERS.items():
                    search = {"query": asked.text, "collection": "large", "filter": wanted}
                    times[name].append(_seconds(partial(client.call, "/v1/search", search)))
    medians = {name: statistics.median(own) for name, own in times.items()}
    for name, median in medians.items():
        figures = {"ms": 1000 * median, "slowest ms": 1000 * max(times[name]), "share": median / medians["first token"]}
        print(json.dumps({"filter": name} | {key: round(value, 3) for key, value in figures.items()}))


@app.command()
def bound(
    store: Annotated[Path, typer.Option(help="It is filled if it is new.")] = Path("search-store"),
    model: str = DEFAULT_MODEL,
    segments: int = 100_000,
    pairs: int = 100,
) -> None:
    """Hybrid searches over HTTP by a key that is bound to a filter, and with that filter in the request, in turns."""
    pool = sample_questions(4)
    _fill_if_new(store, [document.text for one in pool for document in one.documents], segments)
    filters = {name: wanted for name, wanted in _FILTERS.items() if wanted}
    keys = [{"name": name, "key": f"key for {name}", "filter": wanted} for name, wanted in filters.items()]
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as config:
        json.dump({"api-key": "unbound", "keys": keys}, config)
        config.flush()
        with served(model, "--store", str(store), "--config", config.name, "--no-tune") as server:
            for name, wanted in filters.items():
                figures = _pairs(server.url, f"key for {name}", wanted, [one.text for one in pool], pairs)
                print(json.dumps({"filter": name} | {key: round(one, 3) for key, one in figures.items()}), flush=True)


def _pairs(url: str, key: str, wanted: dict[str, Any], questions: Sequence[str], pairs: int) -> dict[str, float]:
    """The two go first in turns. The ratios are of the bound key's time to the other's, pair by pair."""
    times = defaultdict[str, list[float]](list)
    with closing(Client(url, "unbound")) as unbound, closing(Client(url, key)) as bound:
        for number in range(pairs):
            search: dict[str, Any] = {"query": questions[number % len(questions)], "collection": "large"}
            turns = [("request", unbound, search | {"filter": wanted}), ("key", bound, search)]
            for side, client, body in reversed(turns) if number % 2 else turns:
                times[side].append(_seconds(partial(client.call, "/v1/search", body)))
    low, median, high = statistics.quantiles(np.divide(times["key"], times["request"]).tolist(), n=4)
    medians = {f"ms by {side}": 1000 * statistics.median(own) for side, own in times.items()}
    return medians | {"ratio": median, "lower quartile": low, "upper quartile": high}


@app.command()
def cost(each: int = 5, rounds: int = 6) -> None:
    """Precompute over HTTP on two servers that take turns, with and without the embedding model."""
    documents, seconds = built_in_documents(), {"without": 0.0, "with": 0.0}
    with served(DEFAULT_MODEL, "--embedding-model", "none") as without, served(DEFAULT_MODEL) as default:
        for number in range(rounds + 1):
            for name, client in [("without", without), ("with", default)][:: (-1) ** number]:
                taken = _seconds(partial(client.precompute, documents[number * each : (number + 1) * each], "default"))
                seconds[name] += taken if number else 0  # the first computes the lead-in
    print(json.dumps(seconds | {"added": round(seconds["with"] / seconds["without"] - 1, 3)}))


if __name__ == "__main__":
    app()
