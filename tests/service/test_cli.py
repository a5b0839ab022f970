import os
import socket
import subprocess
import sys

import pytest

from tests.support import tiny
from tests.support.commands import command, fresh_command
from tests.support.servers import server_process, terminate_unnoticed


@pytest.mark.parametrize(
    "arguments", [["--help"], ["serve", "--help"], ["eval", "--help"], ["ask", "--help"], ["--version"]]
)
def test_help_needs_no_torch(arguments):
    done = fresh_command(*arguments, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0
    assert "typer" in imported
    assert "torch" not in imported


@pytest.mark.parametrize(
    ("arguments", "environment", "cause"),
    [
        (["serve", "--port", "0", "--model", "./absent"], {}, "'./absent' cannot be loaded"),
        (["serve", "--host", "0.0.0.0"], {}, "--allow-no-key"),
        (["serve", "--dtype", "int3"], {}, "int3"),
        (["serve"], {"KVBLEND_MEMORY_CACHE_SIZE": "lots"}, "'lots' is not a size"),
        (["serve", "--api-key", "tenant:"], {"KVBLEND_PORT": "tcp://127.0.0.1:8000"}, "TENANT:KEY"),
        (["eval", "absent.jsonl"], {}, "absent.jsonl cannot be read"),
        (["eval", "--ratio", "0.1", "2", "x.jsonl"], {}, "'2' is not a number from 0 to 1"),
        (["eval"], {}, "--task"),
        (["launch"], {}, "launch"),
    ],
)
def test_a_mistake_is_one_line_that_names_the_cause(tmp_path, arguments, environment, cause):
    done = command(*arguments, env=os.environ | environment, cwd=tmp_path)
    assert done.returncode != 0
    (line,) = done.stderr.splitlines()
    assert cause in line


def test_a_taken_port_is_named(llama, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        done = command("serve", "--model", llama, "--store", tmp_path, "--port", port)
    assert done.stderr.startswith(f"kvblend: Cannot listen on 127.0.0.1:{port}")


def test_sigterm_leaves_the_whole_catalog_in_its_one_file(llama, tmp_path):
    with server_process(llama, tmp_path) as client:
        client.post("/v1/documents", json={"documents": ["Kept."]}).raise_for_status()
    assert [path.name for path in tmp_path.glob("catalog*")] == ["catalog.sqlite"]


@pytest.mark.slow
def test_the_demo_shows_both_answers_and_serves_until_it_is_told_to_stop(tmp_path):
    model = tiny.save_model(tmp_path / "model", max_position_embeddings=8192)
    line = [sys.executable, "-m", "service.demo", "--model", model, "--store", tmp_path / "store", "--port", "0"]
    with subprocess.Popen(line, stdout=subprocess.PIPE, text=True) as demo:
        shown = ""
        while "Content-Type" not in shown and (more := demo.stdout.readline()):
            shown += more
        still_serving = demo.poll() is None
        try:
            terminate_unnoticed(demo)
            demo.wait(60)
        finally:
            demo.terminate()
    assert "full: first token in" in shown
    assert "blend: first token in" in shown
    assert still_serving
    assert demo.returncode == 0
