"""`kvblend precompute` and `kvblend store`, beside a real server on the same store."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys

import pytest

from service.measure.questions.question import sample_documents
from storage.document import Document
from tests.support import tiny
from tests.support.commands import command, command_json
from tests.support.rig import DOCUMENTS
from tests.support.servers import (
    by_id,
    chat,
    learning_done,
    metric,
    server_process,
    serving,
    sources,
    store,
    text,
    until,
)
from tests.support.synthetic import on_disk

BLEND = {"mode": "blend"}
LONG = "\n\n".join(document.text for document in sample_documents()[6:])


@pytest.fixture(scope="module")
def server(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shared")
    limits = ["--max-precompute-tokens", "600", "--max-precompute-documents", "2"]
    with server_process(llama, folder, "--no-learn", "--memory-cache-size", "0", *limits) as client:
        client.store = folder
        yield client


def write_corpus(folder):
    (folder / "sub").mkdir(parents=True)
    (folder / "sub" / "long?.MD").write_text(LONG)
    (folder / "short.txt").write_text(f"The soup in {folder.parent.name} is smoked haddock.")
    (folder / "photo.png").write_bytes(b"\x89PNG")
    (folder / "rows.jsonl").write_text('{"id": "..", "text": "First row."}\n{"text": "Second row."}\n')
    return folder


def ids(server, collection):
    return [entry["id"] for entry in server.get("/v1/documents", params={"collection": collection}).json()["data"]]


def test_a_corpus_goes_through_a_server_and_is_updated_and_pruned(server, tmp_path):
    corpus, target = write_corpus(tmp_path / "corpus"), ["--url", server.base_url, "--collection", "sent"]
    store(server, [Document("From elsewhere.", "other")], collection="sent").raise_for_status()
    before = sum(on_disk(server.store).values())
    estimate = command_json("precompute", corpus, *target, "--dry-run")
    assert ids(server, "sent") == ["other"]

    assert {"stored": 4, "skipped_files": 1}.items() <= command_json("precompute", corpus, *target).items()
    assert ids(server, "sent") == ["..", "other", "rows.jsonl#2", "short.txt", "sub/long?.MD"]
    assert sum(on_disk(server.store).values()) - before == pytest.approx(estimate["bytes_to_write"], rel=0.02)

    (corpus / "short.txt").unlink()
    (corpus / "rows.jsonl").write_text('{"text": "Now first."}\nnot JSON\n')
    done = command("precompute", corpus, *target, "--prune", "--json")
    assert (done.returncode, "rows.jsonl:2" in done.stderr) == (1, True)
    assert {"stored": 1, "unchanged": 1, "pruned": 1}.items() <= json.loads(done.stdout).items()
    assert ".." in ids(server, "sent")  # its file was not read whole

    (corpus / "rows.jsonl").write_text('{"text": "Now first."}\n')
    assert command_json("precompute", corpus, *target, "--prune")["pruned"] == 2
    assert ids(server, "sent") == ["other", "rows.jsonl#1", "sub/long?.MD"]


@pytest.mark.slow
def test_a_batch_that_is_killed_resumes_and_a_running_server_uses_what_it_wrote(server, llama, tmp_path):
    rows = [json.dumps({"id": n, "content": f"{n} {LONG[n : n + 900]}"}) for n in range(60)]
    (tmp_path / "rows.jsonl").write_text("\n".join(rows))
    arguments = ["precompute", tmp_path, "--store", server.store, "--model", llama, "--collection", "direct"]
    with subprocess.Popen([sys.executable, "-m", "service.cli", *map(str, arguments)]) as batch:
        until(lambda: ids(server, "direct"))
        batch.send_signal(signal.SIGKILL)
    resumed = command_json(*arguments)
    assert resumed["unchanged"] > 0
    assert resumed["unchanged"] + resumed["stored"] == len(rows)
    assert set(sources(chat(server, documents=[{"id": "0"}, {"id": "59"}], collection="direct", blend=BLEND))) == {
        "disk"
    }
    assert command("store", "verify", "--store", server.store).returncode == 0


def test_pruning_spares_what_still_has_a_file_and_reaches_a_running_servers_memory(server, llama, tmp_path):
    corpus, sent = write_corpus(tmp_path / "corpus"), ["--url", server.base_url, "--collection", "pruned"]
    (odd := corpus / os.fsdecode(b"caf\xe9.txt")).write_text("Its name is not UTF-8.")
    (tmp_path / "outside").mkdir()
    (tmp_path / "outside" / "linked.txt").write_text("Behind a link.")
    (corpus / "link").symlink_to(tmp_path / "outside")
    assert command_json("precompute", corpus, *sent)["stored"] == 6
    assert command_json("precompute", corpus / "sub", *sent, "--prune", "--dry-run")["pruned"] == 0

    chat(server, documents=[{"id": "link/linked.txt"}], collection="pruned").raise_for_status()
    odd.write_bytes(b"\0\1\2")
    (tmp_path / "outside" / "linked.txt").unlink()
    done = command(
        "precompute", corpus, "--store", server.store, "--model", llama, "--collection", "pruned", "--prune", "--json"
    )
    assert (json.loads(done.stdout)["pruned"], len(ids(server, "pruned"))) == (1, 5)
    until(lambda: metric(server, "kv_blocks_free") == metric(server, "kv_blocks"))


def test_a_clients_own_source_field_is_no_error(server):
    documents = [{"text": "Twice.", "source": {"url": "a"}}, {"text": "Twice.", "source": "b"}]
    assert (
        len({entry["id"] for entry in server.post("/v1/documents", json={"documents": documents}).json()["data"]}) == 1
    )


@pytest.mark.parametrize("harm", ["remove", "truncate", "corrupt"])
def test_a_damaged_file_is_reported_is_a_miss_and_is_rebuilt(server, harm):
    before, document = on_disk(server.store), Document(f"{harm} {DOCUMENTS[0].text}", harm)
    store(server, [document]).raise_for_status()
    (key,) = on_disk(server.store).keys() - before.keys()
    (path,) = server.store.glob(f"segments/*/{key}*")
    good = path.read_bytes()
    path.unlink()
    if harm != "remove":
        path.write_bytes(good[:-99] if harm == "truncate" else good[:-4] + b"oops")

    verified = command("store", "verify", "--store", server.store, "--json")
    assert (verified.returncode, json.loads(verified.stdout)["damaged"][0]["documents"][0]["id"]) == (1, harm)
    answer = chat(server, documents=by_id([document]), blend=BLEND)
    assert sources(answer) == ["miss"]
    assert text(answer) == text(chat(server, documents=by_id([document]), blend={"mode": "full"}))
    learning_done(server)
    assert sources(chat(server, "Again?", documents=by_id([document]), blend=BLEND)) == ["disk"]
    assert (f"{key}.damaged" in on_disk(server.store)) == (harm != "remove")
    server.delete(f"/v1/documents/{harm}").raise_for_status()
    assert on_disk(server.store) == before


def test_a_damaged_file_is_rebuilt_though_the_answer_ends_before_it_is_set_aside(llama, tmp_path, monkeypatch):
    monkeypatch.setattr("storage.kv.segment_store.SegmentStore._set_aside", lambda store, key: None)
    with serving(llama, tmp_path, "--no-learn") as client:
        store(client, DOCUMENTS[:1]).raise_for_status()
        (path,) = tmp_path.glob("segments/*/*")
        size = path.stat().st_size
        os.truncate(path, size - 99)
        assert sources(chat(client, documents=by_id(DOCUMENTS[:1]), blend=BLEND)) == ["miss"]
        learning_done(client)
    assert path.stat().st_size == size


def test_a_disk_that_takes_no_more_gives_507_and_changes_nothing(server):
    store(server, [Document("Before.", "kept")]).raise_for_status()
    before, limits = on_disk(server.store), resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        assert store(server, [Document("After.", "kept")]).status_code == 507
        assert sources(chat(server, documents=[{"id": "kept"}], blend=BLEND)) == ["disk"]
    finally:
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, limits)
    assert (server.get("/v1/documents/kept").json()["text"], on_disk(server.store)) == ("Before.", before)


@pytest.mark.slow
def test_text_that_a_mended_tokenizer_cuts_otherwise_misses_until_it_is_rebuilt(llama, tmp_path):
    model, folder = shutil.copytree(llama, tmp_path / "model"), tmp_path / "store"
    with serving(model, folder) as client:
        store(client, [Document("Both of the ferries sail daily.", "changed"), Document("Dogs ride free.", "same")])
    definition = json.loads((model / "tokenizer.json").read_text())
    split = {"type": "Split", "pattern": {"String": "h"}, "behavior": "Isolated", "invert": False}
    definition["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [split, definition["pre_tokenizer"]]}
    (model / "tokenizer.json").write_text(json.dumps(definition))

    def hits():
        with serving(model, folder, "--no-learn") as client:
            found = sources(chat(client, documents=[{"id": "changed"}, {"id": "same"}], blend=BLEND))
            return [source == "disk" for source in found]

    assert hits() == [False, True]
    command_json("store", "rebuild", "--store", folder, "--model", model)
    assert hits() == [True, True]


def test_another_model_misses_until_one_command_rebuilds_and_the_cap_evicts_only_kv(llama, tmp_path):
    folder, other = tmp_path / "store", tiny.save_model(tmp_path / "other", seed=1)
    for document in DOCUMENTS:
        (tmp_path / f"{document.id.replace('/', '-')}.txt").write_text(document.text)
    command_json("precompute", *tmp_path.glob("*.txt"), "--store", folder, "--model", llama, "--kv-dtype", "float16")
    old = on_disk(folder)
    rebuilt = command_json(
        "store", "rebuild", "--store", folder, "--model", other, "--kv-dtype", "int8", "--drop-others"
    )
    assert rebuilt["computed_tokens"] == command_json("store", "stats", "--store", folder)["tokens"]
    assert (len(on_disk(folder)), old.keys() & on_disk(folder).keys()) == (len(DOCUMENTS), set())

    cap = sum(on_disk(folder).values()) - 1
    with serving(other, folder, "--max-store-size", str(cap)) as client:
        named = [{"id": name} for name in ids(client, "default")]
        assert sorted(sources(chat(client, documents=named, blend=BLEND))) == ["disk", "disk", "disk", "miss"]
        store(client, [Document(LONG[:600], "new")]).raise_for_status()
        assert len(ids(client, "default")) == len(DOCUMENTS) + 1
    assert command_json("store", "stats", "--store", folder)["kv_bytes"] == sum(on_disk(folder).values()) <= cap
    command_json("store", "gc", "--store", folder, "--max-store-size", "0")
    assert not on_disk(folder)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("precompute .", "--store DIR"),
        ("precompute . --url http://127.0.0.1:1 --model m", "--model is for writing to a store"),
        ("precompute . . --store s --source wiki", "--source names one folder"),
        ("precompute . --store s --metadata team", "KEY=VALUE"),
        ("precompute . --store s --metadata a=1 --metadata a=2", "two values"),
        ("precompute absent --store s", "does not exist"),
        ("store gc --store s", "no store"),
    ],
)
def test_a_mistake_is_one_line_and_makes_no_store(tmp_path, arguments, cause):
    done = command(*arguments.split(), cwd=tmp_path, env={"PYTHONPATH": ":".join(sys.path)})
    assert (done.returncode, done.stderr.count("\n"), cause in done.stderr) == (1, 1, True)
    assert not list(tmp_path.iterdir())


def test_looking_after_a_store_imports_no_torch(server):
    for action in ("stats", "verify", "gc"):
        line = [sys.executable, "-X", "importtime", "-m", "service.cli", "store", action, "--store", server.store]
        assert "torch" not in subprocess.run(line, capture_output=True, text=True, check=True).stderr


def test_syncing_folders_loses_nothing_and_leaves_no_twin(server, tmp_path):
    for name in ("one/README.md", "two/README.md", "one/sub/leave.md"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"# Of {name}")
    one, two, target = tmp_path / "one", tmp_path / "two", ["--url", server.base_url, "--collection", "synced"]
    command_json("precompute", one / "sub/leave.md", *target)
    command_json("precompute", one, *target)
    clash = command("precompute", two, *target, "--prune")
    assert (clash.returncode, str(one / "README.md") in clash.stderr, "--id-prefix" in clash.stderr) == (1, True, True)
    command_json("precompute", two, *target, "--id-prefix", "two/")
    assert "Would delete 'leave.md'" in command("precompute", one, *target, "--prune", "--dry-run").stdout
    assert command_json("precompute", one, *target, "--prune")["pruned_ids"] == ["leave.md"]
    listed = server.get("/v1/documents?collection=synced").json()["data"]
    assert {entry["id"]: entry["title"] for entry in listed} == {
        "README.md": "Of one/README.md",
        "sub/leave.md": "Of one/sub/leave.md",
        "two/README.md": "Of two/README.md",
    }


def test_a_query_that_names_a_long_document_often_is_refused_and_so_is_huge_metadata(server):
    job = store(server, [Document("word " * 10_000, "long")], collection="named", wait=False).json()
    server.post(f"/v1/jobs/{job['id']}/cancel")
    refusal = chat(server, documents=[{"id": "long"}] * 256, collection="named").json()["error"]
    assert (refusal["code"], refusal["param"]) == ("context_length_exceeded", "documents")
    huge = {"documents": [{"text": "Text.", "metadata": {"m": "x" * 300_000}}]}
    assert server.post("/v1/documents", json=huge).json()["error"]["param"] == "documents[0].metadata"
