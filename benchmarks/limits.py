"""Each route's memory and CPU time at a usual size, at ten times that and just under its limit. It needs Linux.

python -m benchmarks.limits MODEL [--only PATTERN] [--wide] [--largest]

A tiny model with a long window shows the server's own costs. `tests.support.tiny.save_model` makes one.
"""

import json
import os
import re
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import httpx
import typer

from benchmarks.limit_cases import Case, Cases, chat
from service.child_server import child_server


def _memory(process: Path) -> list[int]:
    """Resident bytes: the peak since the last call, the present ones, and those of them that are mapped files."""
    status = process.joinpath("status").read_text()
    process.joinpath("clear_refs").write_text("5")
    return [1024 * int(status.partition(f"{name}:")[2].split()[0]) for name in ("VmHWM", "VmRSS", "RssFile")]


def _cpu_seconds(process: Path) -> float:
    """With that of the children that it has waited for."""
    return sum(map(int, process.joinpath("stat").read_text().rpartition(")")[2].split()[11:15])) / os.sysconf(
        "SC_CLK_TCK"
    )


@dataclass
class _Worst:
    added_bytes: int = 0
    health_seconds: float = 0


@contextmanager
def _watching(process: Path, url: str, idle: list[int]) -> Iterator[_Worst]:
    """The system may drop pages of libraries at any time. That does not count as memory saved."""
    worst, done, (_, idle_bytes, idle_files), files = _Worst(), threading.Event(), idle, _memory(process)[2]

    def watch() -> None:
        nonlocal files
        with httpx.Client(trust_env=False, timeout=None) as client:
            while True:
                is_last = done.wait(0.05)
                waited = client.get(f"{url}/health").raise_for_status().elapsed.total_seconds()
                before, (peak, _, files) = files, _memory(process)
                dropped = max(0, idle_files - max(before, files))
                worst.added_bytes = max(worst.added_bytes, peak + dropped - idle_bytes)
                worst.health_seconds = max(worst.health_seconds, waited)
                if is_last:
                    return

    with ThreadPoolExecutor(1) as thread:
        watcher = thread.submit(watch)
        try:
            yield worst
        finally:
            done.set()
        watcher.result()


def _files(store: str) -> int:
    return len(list(Path(store).glob("segments/*/*")))


def _measure(model: str, names: list[str], *, wide: bool, largest: bool) -> None:
    """On a server of its own, since one keeps the memory that it has freed."""
    is_whole = len(names) > 1  # the embedder would take most of that time, and has cases of its own
    options = ["--model", model, "--port", "0", "--no-learn", *(["--embedding-model", "none"] if is_whole else [])]
    with (
        tempfile.TemporaryDirectory(dir=".") as store,
        child_server([*options, "--store", store], log=len) as server,
        httpx.Client(base_url=server.url, trust_env=False, timeout=None) as client,
    ):
        process, (method, path, sent) = Path(f"/proc/{server.process.pid}"), chat()
        client.request(method, path, **sent)
        idle, cases = _memory(process), Cases(client, wide=wide)
        every: dict[str, Case] = cases.apart() | cases.in_turn()
        for size, name in product(every[names[0]][0][-1 if largest else 0 :], names):
            method, path, sent = every[name][1](size)
            time.sleep(2)  # for a cancelled job to let go of its text
            cpu = _cpu_seconds(process)
            with _watching(process, server.url, idle) as worst:
                if (answer := client.request(method, path, **sent)).status_code == 202:
                    job, before = f"/v1/jobs/{answer.json()['id']}", _files(store)
                    if is_whole:
                        cases.finish(job)
                    while _files(store) <= before and client.get(job).json()["status"] in ("queued", "running"):
                        time.sleep(0.1)  # until it has cut its text and begun to compute
                    client.post(f"{job}/cancel")
            figures = {"status": answer.status_code, "MB": round(worst.added_bytes / 1e6)}
            times = {"cpu s": round(_cpu_seconds(process) - cpu, 2), "health s": round(worst.health_seconds, 2)}
            print(json.dumps({"case": name, "size": size} | figures | times), flush=True)


def main(model: str, only: str = "", wide: bool = False, largest: bool = False) -> None:
    """Memory is the server's peak above what it held when it had started.

    --wide puts an emoji in each text, and --largest leaves out the smaller sizes.
    """
    with httpx.Client() as unused:
        cases = Cases(unused, wide=wide)
    for names in (*([name] for name in cases.apart()), list(cases.in_turn())):
        if any(re.search(only, name) for name in names):
            _measure(model, names, wide=wide, largest=largest)


if __name__ == "__main__":
    typer.run(main)
