"""Runs `kvblend` commands, each in a process of its own."""

import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from service.child_server import KVBLEND
from service.cli.main import main
from tests.support.steady import hold_rates_steady, seed_answers, wait_for_the_hub

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    [
        *(__name__, "service.http.server", "service.measure.evaluation.comparison", "alembic.command"),
        "transformers.models.llama.modeling_llama",
    ]
)


def _run(words, cwd, env, folder):
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    tempfile.tempdir = None
    for descriptor in (1, 2):
        os.dup2(os.open(folder / str(descriptor), os.O_WRONLY), descriptor)
    patch = pytest.MonkeyPatch()
    hold_rates_steady(patch)
    wait_for_the_hub(patch)
    seed_answers(patch)
    # Not by XDG_CACHE_HOME, under which the kernels would be compiled anew.
    patch.setattr("service.ingestion.batch.marks.cache_folder", lambda: Path(env.get("XDG_CONFIG_HOME", folder)))
    sys.argv[1:] = words
    main()


class Forked:
    """Like a `Popen`. It is forked from a process that has imported torch, which takes longer than most commands."""

    def __init__(self, *arguments, cwd=None, env=None):
        self._folder = tempfile.TemporaryDirectory()
        self.stdout, self.stderr = (Path(self._folder.name, name) for name in "12")
        self.stdout.touch()
        self.stderr.touch()
        given = (list(map(str, arguments)), cwd or os.getcwd(), dict(env or os.environ), self.stdout.parent)
        self._process = _FORKS.Process(target=_run, args=given)
        self._process.start()
        self.pid, self.terminate, self.kill = self._process.pid, self._process.terminate, self._process.kill

    def wait(self, timeout=None):
        self._process.join(timeout)
        return self._process.exitcode


def command(*arguments, **options):
    child = Forked(*arguments, **options)
    return subprocess.CompletedProcess(arguments, child.wait(), child.stdout.read_text(), child.stderr.read_text())


def fresh_command(*arguments, **options):
    """In a new interpreter."""
    line = [*KVBLEND, *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, timeout=300, check=False, **options)


def command_json(*arguments, **options):
    done = command(*arguments, "--json", **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)
