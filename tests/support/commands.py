"""Runs `kvblend` commands, each in a process of its own."""

import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from service.cli.main import main
from service.runtime.child_server import KVBLEND

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    [
        *(__name__, "service.http.server", "service.measure.evaluation.comparison", "storage.db.migrations"),
        "transformers.models.llama.modeling_llama",
    ]
)


def _run(words, cwd, env, folder):
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    for descriptor in (1, 2):
        os.dup2(os.open(folder / str(descriptor), os.O_WRONLY | os.O_CREAT), descriptor)
    sys.argv[1:] = words
    main()


def command(*arguments, cwd=None, env=None):
    """The process is forked from one that has imported torch, which would take longer than most commands."""
    words = list(map(str, arguments))
    with tempfile.TemporaryDirectory() as folder:
        child = _FORKS.Process(target=_run, args=(words, cwd or os.getcwd(), dict(env or os.environ), Path(folder)))
        child.start()
        child.join()
        return subprocess.CompletedProcess(words, child.exitcode, *(Path(folder, name).read_text() for name in "12"))


def fresh_command(*arguments, **options):
    """In a new interpreter."""
    line = [*KVBLEND, *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, timeout=300, check=False, **options)


def command_json(*arguments, **options):
    done = command(*arguments, "--json", **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)
