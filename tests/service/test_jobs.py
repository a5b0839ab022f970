"""Background precompute on a real server."""

import asyncio
import shutil
from contextlib import closing
from unittest.mock import AsyncMock, Mock

import pytest

from blender.method.precompute import Precomputer
from service.ingestion.jobs import JobRunner
from service.measure.questions.question import sample_documents
from storage.catalog.catalog import Catalog
from storage.document import Document
from storage.keys import Scope
from tests.support.commands import command_json
from tests.support.files import stats_of
from tests.support.servers import chat, metric, server_process, serving, sources, store, until
from tests.support.synthetic import put_job

LONG = "\n\n".join(document.text for document in sample_documents()[6:])
MANY = [Document(f"{number} {LONG[number : number + 1200]}", f"doc{number}") for number in range(150)]
BLEND = {"mode": "blend"}


def job_of(client, submitted):
    return client.get(f"/v1/jobs/{submitted['id']}").json()


def finished(client, submitted):
    until(lambda: job_of(client, submitted)["status"] not in ("queued", "running"))
    return job_of(client, submitted)


def files(folder):
    return {path: stat.st_mtime_ns for path, stat in stats_of(folder, "segments/*/*.safetensors").items()}


@pytest.mark.slow
def test_jobs_outlive_a_kill_belong_to_a_tenant_and_can_be_cancelled(llama, tmp_path):
    arguments = ["--no-learn", "--api-key", "red:one", "--api-key", "blue:two", "--max-precompute-tokens", "100"]
    with server_process(llama, tmp_path, *arguments) as client:
        client.headers["Authorization"] = "Bearer one"
        assert '"wait": false' in store(client, MANY).json()["error"]["message"]
        accepted = store(client, [*MANY, MANY[0]], wait=False)
        client.process.kill()
    assert (accepted.status_code, accepted.json()["status"], accepted.json()["total"]) == (202, "queued", len(MANY))

    with serving(llama, tmp_path, *arguments) as client:
        client.headers["Authorization"] = "Bearer two"
        path = f"/v1/jobs/{accepted.json()['id']}"
        assert client.get("/v1/jobs").json() == {"data": [], "has_more": False}
        assert client.get(path).status_code == client.post(f"{path}/cancel").status_code == 404

        client.headers["Authorization"] = "Bearer one"
        cancelled = store(client, [Document("Waits its turn.", "late")], wait=False).json()
        shortened = store(client, [Document("Goes.", "gone"), Document(LONG, "long")], wait=False).json()
        assert client.post(f"/v1/jobs/{cancelled['id']}/cancel").json()["status"] == "cancelled"
        client.delete("/v1/documents/gone").raise_for_status()
        assert sources(chat(client, documents=[{"id": "late"}], blend=BLEND)) == ["miss"]

        assert {"status": "completed", "completed": len(MANY)}.items() <= finished(client, accepted.json()).items()
        assert set(sources(chat(client, documents=[{"id": MANY[-1].id}], blend=BLEND))) == {"disk"}
        assert {"status": "completed", "completed": 2, "errors": []}.items() <= finished(client, shortened).items()
        assert [client.get(f"/v1/documents/{name}").json()["status"] for name in ("late", "long")] == ["ready"] * 2
        page = client.get("/v1/jobs", params={"limit": 1, "after": shortened["id"]}).json()
        assert page == {"data": [cancelled | {"status": "cancelled"}], "has_more": True}

        before = files(tmp_path).items()
        finished(client, store(client, [Document(LONG.replace("haddock", "cod"), "long")], wait=False).json())
        assert len(files(tmp_path).items() - before) == len(before - files(tmp_path).items()) == 1


def test_a_restored_store_is_rebuilt_and_a_document_that_keeps_killing_the_server_is_failed(llama, tmp_path):
    old, new, backup = tmp_path / "old", tmp_path / "new", tmp_path / "backup"
    with closing(Catalog(old)) as catalog:
        put_job(catalog, Scope(), "default", [Document("It kills.", "a"), Document(LONG[:2000], "b")])
        assert command_json("store", "backup", backup, "--store", old)["documents"] == 2
    assert command_json("store", "restore", backup, "--store", new) == {"documents": 2}
    with closing(Catalog(new)) as catalog:
        catalog.jobs.set_attempts(catalog.jobs.start_step(), 30)
    with serving(llama, new, "--embedding-model", str(tmp_path / "absent")) as client:
        job = finished(client, client.get("/v1/jobs").json()["data"][0])
        assert [(error["id"], "kept dying" in error["message"]) for error in job["errors"]] == [("a", True)]
        assert set(sources(chat(client, documents=[{"id": "b"}], blend=BLEND))) == {"disk"}
        assert (metric(client, "jobs_failed"), metric(client, "job_documents_failed_total")) == (1, 1)
        assert metric(client, "store_kv_bytes") == sum(path.stat().st_size for path in files(new))

        found = client.post("/v1/search", json={"query": LONG[:50]}).json()
        assert (found["data"][0]["document_id"], "keyword alone" in found["warnings"][0]) == ("b", True)
        assert client.get("/ready").json()["embedding_model"] == "none"
        assert client.post("/v1/embeddings", json={"input": "Text."}).status_code == 400

        shutil.rmtree(new)
        answers = [store(client, MANY[:1]), store(client, MANY[:1], wait=False), client.get("/ready")]
        assert ([answer.status_code for answer in answers], new.exists()) == ([503] * 3, False)


def test_an_attempt_is_on_record_while_a_job_works_and_not_after_an_orderly_stop(llama, tmp_path):
    def attempts():
        with closing(Catalog(tmp_path)) as catalog:
            return catalog.jobs.start_step().attempts

    with serving(llama, tmp_path) as client:
        store(client, [Document("\n\n".join(one.text for one in MANY * 3), "long")], wait=False)
        until(lambda: files(tmp_path))
        until(lambda: attempts() == 1)
    assert attempts() == 0


@pytest.mark.parametrize("wait", [True, False])
def test_short_documents_share_their_passes(llama, tmp_path, monkeypatch, wait):
    sizes, compute = [], Precomputer.compute
    monkeypatch.setattr(Precomputer, "compute", lambda own, *some: sizes.append(len(some)) or compute(own, *some))
    short = [Document(f"Boat {number} leaves at noon.", str(number)) for number in range(11)]
    with serving(llama, tmp_path) as client:
        answer = store(client, short, wait=wait).json()
        assert wait or finished(client, answer)["completed"] == 11
        assert sources(chat(client, documents=[{"id": one.id} for one in short], blend=BLEND)) == ["disk"] * 11
    assert sizes == [8, 3]


def test_a_document_that_is_deleted_while_it_shares_anothers_pass_leaves_no_file(llama, tmp_path, monkeypatch):
    compute = Precomputer.compute

    def deleting(own, *some):
        with closing(Catalog(tmp_path)) as catalog:
            assert catalog.delete("default", "default", "goes")
        return compute(own, *some)

    monkeypatch.setattr(Precomputer, "compute", deleting)
    with serving(llama, tmp_path) as client:
        job = store(client, [Document("It stays.", "stays"), Document("It goes.", "goes")], wait=False).json()
        assert finished(client, job)["status"] == "completed"
        until(lambda: len(files(tmp_path)) == 1)


@pytest.mark.parametrize("after", ["start_step", "set_attempts"])
def test_a_job_that_is_cancelled_just_as_it_is_taken_up_is_not_worked_on(tmp_path, after):
    async def story(catalog):
        first, _ = (put_job(catalog, Scope(), "c", [Document("Text.", name)]) for name in ("cancelled", "next"))
        begun = asyncio.Queue()

        async def write(function, *arguments):
            result = function(*arguments)
            if function.__name__ == after:
                await runner.cancel("default", first.id)
            return result

        ingestor = Mock(
            catalog=catalog, engine=AsyncMock(), write=write, take_step=lambda _, name, *__: begun.put(name)
        )
        running = asyncio.create_task((runner := JobRunner(ingestor, AsyncMock(), shared=False)).run())
        name = await asyncio.wait_for(begun.get(), 60)
        running.cancel()
        return name

    with closing(Catalog(tmp_path)) as catalog:
        assert asyncio.run(story(catalog)) == "next"
