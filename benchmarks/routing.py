"""The local hit rate of two replicas under each routing, on a skewed workload that one replica's disk cannot hold.

python -m benchmarks.routing --model TINY_MODEL
"""

import json
import os
import random
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import get_args

import typer

from benchmarks import backends
from blender.settings import DEFAULT_MODEL
from service.child_server import child_server
from service.client import Client
from service.measure.questions.question import sample_documents
from service.settings import Routing
from storage.document import Document

_TOPICS, _IN_A_TOPIC, _IN_A_REQUEST = 40, 6, 4
_CACHED_SHARE = 0.35  # of the corpus, on each replica


def _name(topic: int, number: int) -> str:
    return f"{topic}/{number}"


def _requests(count: int, strays: int, chance: random.Random) -> list[list[str]]:
    """A request draws on one topic, by Zipf's law. Its `strays` are each drawn from a topic of their own."""
    requests = []
    for _ in range(count):
        main, *others = chance.choices(range(_TOPICS), [1 / rank for rank in range(1, _TOPICS + 1)], k=1 + strays)
        topics = [main] * (_IN_A_REQUEST - strays) + others
        requests.append(list(map(_name, topics, chance.sample(range(_IN_A_TOPIC), _IN_A_REQUEST))))
    return requests


def _sources(client: Client, names: list[str]) -> list[str]:
    question = {"messages": [{"role": "user", "content": "What is said here?"}], "max_tokens": 1}
    fields = {"documents": [{"id": name} for name in names], "blend": {"mode": "blend", "ratio": 0}}
    return [segment["source"] for segment in client.ask(question | fields).last_chunk["blend"]["segments"]]


def main(model: str = DEFAULT_MODEL, requests: int = 200, clients: int = 4) -> None:
    words, chance, results = " ".join(d.text for d in sample_documents()).split(), random.Random(0), {}
    names = [_name(topic, number) for topic in range(_TOPICS) for number in range(_IN_A_TOPIC)]
    corpus = [Document(" ".join(chance.choices(words, k=30)), name) for name in names]
    loads = {"one topic": 0, "one stray in four": 1, "no topics": _IN_A_REQUEST - 1}
    workloads = {name: _requests(requests + requests // 2, strays, chance) for name, strays in loads.items()}
    with backends.running() as running, ThreadPoolExecutor(clients) as pool:
        catalog, objects = running.new_store()
        common = ["--model", model, "--port", "0", "--no-learn", "--catalog", catalog, "--object-store", objects]
        start = partial(child_server, environment=os.environ | running.environment, log=len)
        with (
            tempfile.TemporaryDirectory(dir=".") as store,
            start([*common, "--store", store]) as server,
            closing(Client(server.url)) as client,
        ):
            client.precompute(corpus, "default")
            size = sum(
                one["bytes"] for one in client.call("/v1/estimates", {"documents": [d.text for d in corpus]})["data"]
            )
        for routing in get_args(Routing):
            own = ["--replicas", "2", "--routing", routing, "--max-store-size", str(int(_CACHED_SHARE * size))]
            with (
                tempfile.TemporaryDirectory(dir=".") as store,
                start([*common, "--store", store, *own]) as server,
                closing(Client(server.url)) as client,
            ):
                for name, workload in workloads.items():
                    answers = list(pool.map(partial(_sources, client), workload))[-requests:]
                    found = Counter(source for sources in answers for source in sources)
                    local = found.total() - found["remote"] - found["miss"]
                    results[f"{name}, {routing}"] = {"local_hit_rate": round(local / found.total(), 3), **found}
    print(json.dumps(results, indent=1))


if __name__ == "__main__":
    typer.run(main)
