"""Quantised weights and --max-model-len, through the command line and a real server."""

import pytest

from tests.support import tiny
from tests.support.commands import command, command_json
from tests.support.gguf_files import write_gguf
from tests.support.rig import DOCUMENTS
from tests.support.servers import chat, serving, sources


@pytest.mark.parametrize("form", ["int4", "Q8_0"])
def test_a_batch_and_a_server_share_the_kv_of_one_form(form, tmp_path):
    model, options = tiny.save_model(tmp_path / "model", intermediate_size=128), ["--quantization", form]
    if form == "Q8_0":
        write_gguf(model, model := str(tmp_path / "model.gguf"), form)
        options = []
    (tmp_path / "a.txt").write_text(DOCUMENTS[3].text)
    command_json("precompute", tmp_path / "a.txt", "--store", tmp_path / "store", "--model", model, *options)
    with serving(model, tmp_path / "store", *options, "--max-model-len", "1024") as client:
        assert client.get("/ready").json()["weights"] == form
        assert sources(chat(client, retrieve={}, question=DOCUMENTS[3].text[:40], blend={"mode": "blend"})) == ["disk"]
        assert chat(client, "x " * 700).json()["error"]["code"] == "context_length_exceeded"
        assert chat(client, "x " * 490, max_tokens=999, ignore_eos=True).json()["usage"]["total_tokens"] == 1024


def test_a_length_past_the_window_is_refused_in_a_line(llama, tmp_path):
    done = command("serve", "--model", llama, "--store", tmp_path, "--port", "0", "--max-model-len", "4096")
    assert done.returncode == 1
    assert done.stderr.splitlines()[-1] == "kvblend: --max-model-len is more than the model's window of 2,048 tokens."
