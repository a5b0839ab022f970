"""Twice the load that a server admits, with disconnects and deletes. It fails on a wrong status or a leaked block.

python -m benchmarks.soak --minutes 20
"""

import asyncio
import json
import random
import tempfile
import time
from collections import Counter
from typing import Any

import httpx
import typer
from prometheus_client.parser import text_string_to_metric_families

from blender.settings import DEFAULT_MODEL
from service.child_server import child_server
from service.measure.questions.question import sample_documents

_RUNNING, _WAITING = 8, 4


class _Soak:
    def __init__(self, http: httpx.AsyncClient, seconds: float) -> None:
        self._http, self._seconds, self._deadline, self._chance = http, seconds, 0.0, random.Random(0)
        self._documents = [{"id": str(n), "text": d.text[:400]} for n, d in enumerate(sample_documents() * 2)]
        self._deleted: set[str] = set()
        self.outcomes: Counter[str] = Counter()
        self.resident: list[float] = []

    async def run(self) -> dict[str, float]:
        """Returns the metrics at the end."""
        (await self._http.post("/v1/documents", json={"documents": self._documents})).raise_for_status()
        self._deadline = time.monotonic() + self._seconds
        await asyncio.gather(self._delete_some(), *(self._ask() for _ in range(2 * (_RUNNING + _WAITING))))
        while (await self._metrics())["kvblend:num_requests_running"]:
            await asyncio.sleep(0.2)
        held = (await self._metrics())["kvblend:kv_cache_usage_perc"]
        await self._http.delete("/v1/documents/0")  # which empties the prefix cache
        return await self._metrics() | {"held": held}

    async def _metrics(self) -> dict[str, float]:
        families = text_string_to_metric_families((await self._http.get("/metrics")).text)
        return {sample.name: sample.value for family in families for sample in family.samples}

    async def _delete_some(self) -> None:
        """A quarter of the documents in all. Memory is noted after each."""
        for document in self._documents[:0:-4]:
            await asyncio.sleep(self._seconds / (len(self._documents) / 4 + 1))
            self._deleted.add(document["id"])
            while (status := (await self._http.delete(f"/v1/documents/{document['id']}")).status_code) == 429:
                await asyncio.sleep(0.01)
            self.outcomes[f"delete {status}"] += 1
            self.resident.append(round((await self._metrics())["process_resident_memory_bytes"] / 1e6))

    async def _ask(self) -> None:
        chance = self._chance
        while time.monotonic() < self._deadline:
            ids = [document["id"] for document in chance.sample(self._documents, chance.randint(1, 4))]
            body = {
                "messages": [{"role": "user", "content": f"What is said here? ({chance.randrange(100)})"}],
                "documents": [{"id": name} for name in ids],
                "blend": {"mode": chance.choice(["auto", "blend", "blend", "full"])},
                **{
                    "max_tokens": chance.randint(1, 96),
                    "n": chance.choice([1, 1, 1, 3]),
                    "stream": chance.random() < 0.6,
                },
            }
            try:
                outcome = await asyncio.wait_for(
                    self._answer(body), chance.expovariate(0.1) if chance.random() < 0.2 else None
                )
            except TimeoutError:
                outcome = "disconnected"
            self.outcomes[
                "404 of a deleted document" if outcome == "404" and self._deleted & set(ids) else outcome
            ] += 1
            await asyncio.sleep(1 if outcome == "429" else 0)

    async def _answer(self, body: dict[str, Any]) -> str:
        response = await self._http.post("/v1/chat/completions", json=body)
        return "error in a stream" if 'data: {"error"' in response.text else str(response.status_code)


def main(minutes: float = 20, model: str = DEFAULT_MODEL, pool: str = "100MB") -> None:
    """The pool is small, so that requests are pre-empted."""

    async def run(url: str) -> tuple[_Soak, dict[str, float]]:
        limits = httpx.Limits(max_keepalive_connections=0)
        async with httpx.AsyncClient(base_url=url, timeout=None, trust_env=False, limits=limits) as http:
            soak = _Soak(http, 60 * minutes)
            return soak, await soak.run()

    arguments = [
        "--model",
        model,
        "--port",
        "0",
        "--kv-pool-size",
        pool,
        "--max-running",
        str(_RUNNING),
        "--max-waiting",
        str(_WAITING),
    ]
    with tempfile.TemporaryDirectory(dir=".") as store, child_server([*arguments, "--store", store], log=len) as server:
        soak, metrics = asyncio.run(run(server.url))
    blocks = {name: metrics[f"kvblend:{name}"] for name in ("kv_blocks", "kv_blocks_free", "num_preemptions_total")}
    print(json.dumps({"outcomes": soak.outcomes, "resident_megabytes": soak.resident, **blocks}))
    allowed = {"200", "429", "disconnected", "404 of a deleted document", "delete 200"}
    raise typer.Exit(
        int(bool(soak.outcomes.keys() - allowed or metrics["held"] or blocks["kv_blocks"] != blocks["kv_blocks_free"]))
    )


if __name__ == "__main__":
    typer.run(main)
