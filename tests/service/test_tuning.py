"""A server whose model has no profile."""

import logging
import re
import threading
from dataclasses import replace

import pytest

from blender.loading.checkpoint import Checkpoint
from blender.profile import Profile
from service.measure.calibration.effort import QUICK
from service.measure.calibration.steps import Aim
from service.runtime.tuning import Tuner
from storage.catalog.profiles import Profiles
from tests.support import tiny
from tests.support.rig import DOCUMENTS, half_profile
from tests.support.servers import by_id, chat, serving, store, until

pytestmark = pytest.mark.usefixtures("few_questions")


@pytest.fixture(scope="module")
def stranger(tmp_path_factory):
    """Its weights are so small that its context hardly matters, and so blending meets the budget."""
    return tiny.save_model(tmp_path_factory.mktemp("stranger"), initializer_range=0.01)


@pytest.fixture
def few_questions(monkeypatch):
    effort = replace(QUICK, questions=4, spot_checks=2, fitted_lengths=(1, 1 / 4))
    monkeypatch.setattr("service.runtime.tuning.Aim", lambda **fields: Aim(effort, **fields))
    monkeypatch.setattr("service.measure.calibration.steps._TOKENS", (400, 1000))
    monkeypatch.setattr("service.runtime.tuning._POLL_SECONDS", 0.05)
    monkeypatch.setattr("blender.engine.thread._SPARE_AFTER_SECONDS", 0.01)


def state(client):
    return client.get("/ready").json()["profile"]


def account(client, **blend):
    return chat(client, documents=by_id(DOCUMENTS), blend={"prefix_cache": False} | blend).json()["blend"]


def test_auto_is_exact_and_says_why_unless_the_request_insists(stranger, tmp_path):
    with serving(stranger, tmp_path, "--no-tune") as client:
        store(client, DOCUMENTS)
        found = account(client)
        assert (state(client), found["exact"]) == ("none", True)
        assert "not been measured" in found["reason"]
        assert chat(client, documents=by_id(DOCUMENTS)).json()["usage"]["prompt_tokens_details"]["cached_tokens"] > 200
        assert account(client, mode="blend")["ratio"] == 0.5
    assert not {"profiles", "tuning"} & {path.name for path in tmp_path.iterdir()}


def test_a_server_tunes_itself_goes_on_after_a_restart_and_keeps_the_profile(stranger, tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    report, reached = Tuner._report, threading.Event()

    def hold_at_the_ratios(tuner, progress):
        report(tuner, progress)
        if "ratios" in progress.step and not reached.is_set():
            tuner._engine.thread.expects_requests = lambda: True
            reached.set()

    monkeypatch.setattr(Tuner, "_report", hold_at_the_ratios)
    with serving(stranger, tmp_path, "--tune") as client:
        store(client, DOCUMENTS)
        assert reached.wait(120)
        progress = client.get("/ready").json()["tuning"]
        assert re.fullmatch(r"step 4 of 5: finding the ratios of passages, [5-9]\d% done, about \d+ min left", progress)
        assert (state(client), account(client)["exact"]) == ("tuning", True)
        assert client.get("/v1/collections").json()["data"][0]["documents"] == len(DOCUMENTS)
    with serving(stranger, tmp_path, "--tune") as client:
        until(lambda: state(client) == "tuned")
        tuned = account(client, mode="blend")["ratio"]
    assert int(re.search(r"(\d+) results came from before", caplog.text)[1]) >= 4
    assert "Tuning, step 1 of 5" in caplog.text
    (path,) = tmp_path.glob("profiles/*.json")
    assert Profile.model_validate_json(path.read_bytes()).correction
    assert not (tmp_path / "tuning").exists()
    with serving(stranger, tmp_path, "--no-tune") as client:
        assert (state(client), account(client, mode="blend")["ratio"]) == ("tuned", tuned)
        assert tuned < 0.5


def test_a_model_for_which_no_blend_meets_the_budget_stays_exact_and_says_so(stranger, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("service.measure.calibration.ratios.excess", lambda *_, **__: "over")
    monkeypatch.setattr("service.measure.calibration.ratios._NEAR", 4)
    with serving(stranger, tmp_path, "--tune") as client:
        store(client, DOCUMENTS)
        until(lambda: state(client) == "tuned")
        assert (account(client)["exact"], account(client)["reason"][:12]) == (True, "No blend met")
    assert "No blend meets the budget" in caplog.text


def test_a_server_waits_for_the_one_that_is_tuning_and_passes_over_a_damaged_profile(stranger, tmp_path):
    profiles, fingerprint = Profiles(tmp_path), Checkpoint.load(stranger).origin
    profiles.put(fingerprint, b"{ half")
    with profiles.claim(fingerprint), serving(stranger, tmp_path, "--tune") as client:
        until(lambda: "another server" in client.get("/ready").json()["tuning"])
        profiles.put(fingerprint, half_profile(stranger, fingerprint, 4).to_bytes())
        until(lambda: state(client) == "tuned")
        assert not (tmp_path / "tuning").exists()


def test_a_failure_leaves_the_server_exact_and_serving(stranger, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("service.measure.calibration.steps.built_in_documents", lambda *_: 1 / 0)
    with serving(stranger, tmp_path, "--tune") as client:
        until(lambda: state(client) == "none")
        assert chat(client).status_code == 200
    assert "Tuning failed" in caplog.text


def test_a_model_with_a_profile_is_not_tuned(llama, tmp_path):
    with serving(llama, tmp_path, "--tune") as client:
        assert (state(client), "tuning" in client.get("/ready").json()) == ("given", False)


@pytest.mark.slow
def test_a_hybrid_tunes_itself_and_its_blends_are_audited(tmp_path):
    kind, overrides = tiny.VARIANTS["qwen3.5"]
    hybrid = tiny.save_model(tmp_path / "model", kind, **overrides, initializer_range=0.01)
    with serving(hybrid, tmp_path / "store", "--tune", "--audit-share", "1") as client:
        store(client, DOCUMENTS)
        until(lambda: state(client) == "tuned")
        found = account(client, mode="blend")
        assert 0 < found["reused_tokens"] < found["context_tokens"]
        assert all(one["recomputed"] in (0, one["tokens"]) for one in found["segments"])
        until(lambda: client.get("/v1/audits").json()["data"])
