"""Types the commands of docs/guide.md, with tiny models in place of the real ones."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from blender.cache_folder import cache_folder
from tests.support import tiny
from tests.support.servers import until

ROOT = Path(__file__).parents[2]
GUIDE = (ROOT / "docs" / "guide.md").read_text()
BLOCK_AND_OUTPUT = re.compile(r"```sh\n(.*?)```(?:\n\n```text\n(.*?)```)?", re.DOTALL)


class Terminals:
    """One for the server, and one for all other commands, which keeps its variables."""

    def __init__(self, folder, environment):
        self._folder, self._environment, self._server = folder, environment, None

    def serve(self, command, ready):
        self.close()
        log = self._folder / "server.log"
        with log.open("w") as output:
            self._server = subprocess.Popen(
                ["bash", "-c", f"exec {command}"],
                cwd=self._folder,
                env=self._environment,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        until(lambda: ready in log.read_text() or self._server.poll() is not None)
        assert ready in log.read_text(), log.read_text()
        return log.read_text()

    def type(self, commands):
        script = f"touch variables; . ./variables; trap 'export -p > variables' EXIT; set -ae\n{commands}"
        line = ["bash", "-c", script]
        return subprocess.run(
            line, cwd=self._folder, env=self._environment, capture_output=True, text=True, check=False
        )

    def close(self):
        if self._server and self._server.poll() is None:
            os.killpg(self._server.pid, signal.SIGTERM)
            self._server.wait()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def checkout_in(folder):
    """Its `.venv` is that of the tests, and its cache has only the kernels."""
    shutil.copy(ROOT / "Makefile", folder)
    (folder / ".venv").symlink_to(sys.prefix)
    (folder / "cache" / "kvblend").mkdir(parents=True)
    for kernels in cache_folder().glob("kernels-*"):
        shutil.copy(kernels, folder / "cache" / "kvblend")


@pytest.mark.slow
def test_the_guide_leads_from_the_sample_to_a_read_only_key(tmp_path):
    checkout_in(tmp_path)
    default = tiny.save_model(tmp_path / "default", max_position_embeddings=16384)
    own = tiny.save_model(tmp_path / "own", seed=1, intermediate_size=128, max_position_embeddings=16384)
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    environment = os.environ | {
        "KVBLEND_MODEL": str(default),
        "KVBLEND_PORT": str(port),
        "KVBLEND_URL": url,
        "MAKEFLAGS": "",  # those of the `make` that runs the tests, such as its ARGS and --output-sync
        "PATH": f"{sys.prefix}/bin:{os.environ['PATH']}",
        "PYTHONPATH": str(ROOT),
        "XDG_CACHE_HOME": str(tmp_path / "cache"),
        "no_proxy": "127.0.0.1",
    }
    guide = GUIDE.replace("http://127.0.0.1:8000", url).replace("HuggingFaceTB/SmolLM3-3B", str(own))
    steps = []
    with closing(Terminals(tmp_path, environment)) as terminals:
        for commands, shown in BLOCK_AND_OUTPUT.findall(guide):
            if commands == "make run\n":
                demo = terminals.serve("make --assume-old .venv/serving run", ready="Still serving")
            elif commands.startswith("kvblend serve"):
                terminals.serve(commands, ready="Serving ")
            else:
                steps.append((terminals.type(commands), shown))

    assert re.search(r"full: first token in .* blend: first token in ", demo, re.DOTALL)
    _, _, stored, asked, refused, cited, sample, synced, _, as_bob, elsewhere, deleted = steps
    assert [done for done, _ in steps if done.returncode] == [elsewhere[0]]
    assert stored[0].stdout.startswith(stored[1].partition("New KV")[0])
    assert "travel.md" in asked[0].stdout
    assert json.loads(cited[0].stdout)["sources"][0]["document_id"] == "leave.md"
    assert "citations" in json.loads(cited[0].stdout)
    assert json.loads(sample[0].stdout)["sources"][0] == "fleet/petrel.md"
    assert re.search(r'New KV: [1-9].*"profile":', synced[0].stdout, re.DOTALL)
    assert "travel.md" in as_bob[0].stdout
    # No model has a say in these, so they are as the guide shows them.
    assert refused[0].stdout == refused[1]
    assert elsewhere[0].stderr == elsewhere[1]
    assert deleted[0].stdout == deleted[1].strip()
