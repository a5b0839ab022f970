"""Background precompute on a real server."""

from service.measure.evaluation.questions import sample_documents
from storage.document import Document
from tests.support.servers import chat, serving, sources, store, until

LONG = "\n\n".join(document.text for document in sample_documents()[6:])
MANY = [Document(f"{number} {LONG[number : number + 1200]}", f"doc{number}") for number in range(150)]
BLEND = {"mode": "blend"}


def job_of(client, submitted):
    return client.get(f"/v1/jobs/{submitted['id']}").json()


def finished(client, submitted):
    until(lambda: job_of(client, submitted)["status"] not in ("queued", "running"))
    return job_of(client, submitted)


def files(folder):
    return {path: path.stat().st_mtime_ns for path in folder.glob("segments/*/*.safetensors")}


def test_jobs_outlive_a_kill_belong_to_a_tenant_and_can_be_cancelled(llama, tmp_path):
    arguments = ["--no-learn", "--api-key", "red:one", "--api-key", "blue:two", "--max-precompute-tokens", "100"]
    with serving(llama, tmp_path, *arguments) as client:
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
        failing = store(client, [Document("Goes.", "gone"), Document(LONG, "long")], wait=False).json()
        assert client.post(f"/v1/jobs/{cancelled['id']}/cancel").json()["status"] == "cancelled"
        client.delete("/v1/documents/gone").raise_for_status()
        assert sources(chat(client, documents=[{"id": "late"}], blend=BLEND)) == ["miss"]

        assert {"status": "completed", "completed": len(MANY)}.items() <= finished(client, accepted.json()).items()
        assert set(sources(chat(client, documents=[{"id": MANY[-1].id}], blend=BLEND))) == {"disk"}
        failed = finished(client, failing)
        assert (failed["status"], failed["completed"], [error["id"] for error in failed["errors"]]) == (
            "failed",
            1,
            ["gone"],
        )
        assert [client.get(f"/v1/documents/{name}").json()["status"] for name in ("late", "long")] == [
            "pending",
            "ready",
        ]
        page = client.get("/v1/jobs", params={"limit": 1, "after": failing["id"]}).json()
        assert page == {"data": [cancelled | {"status": "cancelled"}], "has_more": True}

        before = files(tmp_path).items()
        finished(client, store(client, [Document(LONG.replace("haddock", "cod"), "long")], wait=False).json())
        assert len(files(tmp_path).items() - before) == len(before - files(tmp_path).items()) == 1
