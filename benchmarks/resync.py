"""What a sync costs the first time, with nothing changed, and after one edit."""

import json
import os
import random
import resource
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import typer

from service.child_server import KVBLEND, child_server
from service.measure.questions.question import sample_documents

app = typer.Typer(add_completion=False)


def _write_notes(folder: Path, files: int, words: int) -> None:
    chance = random.Random(0)
    vocabulary = " ".join(document.text for document in sample_documents()).split()
    folder.mkdir()
    for number in range(files):
        (folder / f"{number}.md").write_text(f"# Note {number}\n\n{' '.join(chance.choices(vocabulary, k=words))}")


def _cpu_seconds(server: int | None) -> tuple[float, float]:
    """Of the commands that have ended, and of the server."""
    commands = resource.getrusage(resource.RUSAGE_CHILDREN)
    ticks = Path(f"/proc/{server}/stat").read_text().rpartition(")")[2].split()[11:13] if server else []
    return commands.ru_utime + commands.ru_stime, sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")


def _time(name: str, command: list[str], server: int | None) -> None:
    before, started = _cpu_seconds(server), time.monotonic()
    done = subprocess.run(command, capture_output=True, check=True)
    seconds, after, summary = time.monotonic() - started, _cpu_seconds(server), json.loads(done.stdout)
    times = {"seconds": seconds, "command_cpu": after[0] - before[0], "server_cpu": after[1] - before[1]}
    counts = {key: summary[key] for key in ("stored", "unchanged", "tokens_to_compute")}
    print(json.dumps({"run": name} | {key: round(value, 2) for key, value in times.items()} | counts), flush=True)


@app.command()
def main(model: str, files: int = 1000, words: int = 60, local: bool = False, kv: bool = True) -> None:
    """Syncs Markdown notes through a server, or with --local into a store. No vectors are computed."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        _write_notes(folder / "notes", files, words)
        target = ["--model", model, "--store", str(folder / "store"), "--embedding-model", "none"]
        pid = None
        if not local:
            quiet = ["--port", "0", "--record-model", "none", "--no-tune"]
            server = stack.enter_context(child_server([*target, *quiet], log=len))
            target, pid = ["--url", server.url], server.process.pid
        command = [*KVBLEND, "precompute", str(folder / "notes"), *target, "--json", "--kv" if kv else "--no-kv"]
        _time("first", command, pid)
        _time("unchanged", command, pid)
        (folder / "notes" / "0.md").write_text("Edited.")
        _time("one edit", command, pid)


if __name__ == "__main__":
    app()
