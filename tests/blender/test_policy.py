import json
import math
from dataclasses import replace

import pytest

from blender.errors import ModelError
from blender.method.costs import PromptSize, Rates, measure_rates
from blender.method.policy import Needed, choose_blend, why_not_to_blend
from blender.profile import Correction, Knots, Profile, find_profile, read_tuned, user_profile_path
from blender.prompt import Prompt
from blender.settings import BlendPlan, BlendSettings
from storage.kv.disk import read_rate
from tests.support.rig import built

PROFILE = Profile(
    model="m",
    fingerprint="f" * 64,
    scoring_layers=(20, 26, 27),
    ratios={"full-view": {1000: 0.4, 4000: 0.2}, "digest": {1000: 0.5, 4000: 0.3}},
)
WORK = PromptSize(prompt=4100, prefix=30, stored=4000, question=25, disk_bytes=160_000_000, layers=32)


def plan(work=WORK, disk=2e9, **settings):
    return choose_blend(BlendSettings(**settings), work, Needed(), PROFILE, Rates(0.03, 0.001, 0.0002, disk))


def test_auto_prefills_exactly_when_the_disk_is_slow():
    assert plan(disk=2e9) == BlendPlan("full-view", 0.2, by_passage=True)
    assert plan(disk=10e6) is None
    assert plan(replace(WORK, disk_bytes=0), disk=10e6) == BlendPlan("full-view", 0.2, by_passage=True)


def test_a_quicker_disk_never_turns_a_blend_into_exact_prefill():
    """At a GPU's rates, where the disk decides."""
    disks = [1e8 * 1.05**step for step in range(150)]
    plans = [choose_blend(BlendSettings(), WORK, Needed(), PROFILE, Rates(0.001, 8e-6, 0.0002, disk)) for disk in disks]
    blended = [found is not None for found in plans]
    assert blended == sorted(blended)
    assert {found and found.selector for found in plans} == {None, "full-view"}


@pytest.mark.parametrize("stored", [0, 300])
def test_auto_prefills_exactly_when_little_is_stored(stored):
    assert plan(replace(WORK, stored=stored, disk_bytes=0)) is None


def test_auto_blends_only_if_that_halves_the_time():
    assert plan(ratio=0.25)
    assert plan(ratio=0.55) is None
    assert plan(replace(WORK, stored=2600)) is None  # a third of the passages are not stored


def test_what_a_request_sets_is_kept():
    assert plan(mode="full", ratio=0.1) is None
    assert plan(mode="blend", disk=1.0) == BlendPlan("full-view", 0.2, by_passage=True)
    assert plan(disk=90e6, selector="full-view", ratio=0.1) == BlendPlan("full-view", 0.1)


def test_measured_rates_can_be_planned_with_and_the_trial_leaves_no_file(llama, tmp_path):
    rates = measure_rates(built(llama), read_rate(tmp_path))
    assert all(0 < rate < math.inf for rate in vars(rates).values())
    assert not list(tmp_path.iterdir())
    assert read_rate(tmp_path / "absent") == 100e6


def test_slow_reads_lower_the_disk_rate_and_slow_passes_raise_the_row_time():
    rates = Rates(0.03, 0.001, 0.0002, 2e9)
    for _ in range(30):
        rates.observe_load(100_000_000, 2.0)
        rates.observe_compute(1000, 500, 5.0)
    assert rates.disk_bytes_per_second == pytest.approx(50e6, rel=0.01)
    assert rates.compute_seconds(1000, 500) == pytest.approx(5.0, rel=0.01)


@pytest.mark.parametrize(("tokens", "ratio"), [(0, 0.5), (810, 0.444), (1000, 0.4), (2000, 0.3), (4000, 0.2)])
def test_the_ratio_follows_the_context_length(tokens, ratio):
    assert PROFILE.ratio("full-view", tokens) == ratio


@pytest.mark.parametrize(
    ("curve", "tokens"), [({4000: 0.05}, 200), ({8000: 0.02}, 160), ({1000: 0.1}, 400), ({4000: 1.0}, 32000)]
)
def test_a_longer_context_than_any_measured_gets_no_more_tokens_unless_blends_failed(curve, tokens):
    ratio = PROFILE.model_copy(update={"ratios": {"passages": curve}}).ratio("passages", 32000)
    assert ratio * 32000 == pytest.approx(tokens, abs=2)


def test_a_model_without_a_profile_gets_cautious_settings_for_a_request_that_insists():
    profile = find_profile("stranger", "0" * 64, 2, None)
    assert (profile.ratio("full-view", 4000), profile.int8, profile.scoring_layers) == (0.5, False, (1,))
    assert profile.source == "none"


@pytest.mark.parametrize(
    ("ratios", "settings", "cause"),
    [
        ({}, BlendSettings(), "has not been measured on this model"),
        ({}, BlendSettings(ratio=0.2), None),
        ({}, BlendSettings("blend"), None),
        ({"passages": {1: 0.1}}, BlendSettings(), None),
        ({"passages": {1: 0.1}}, BlendSettings(selector="digest"), "selector has not been measured"),
        ({"passages": {1: 1.0}}, BlendSettings(), "No blend met"),
    ],
)
def test_auto_blends_only_with_settings_that_were_measured(ratios, settings, cause):
    found = why_not_to_blend(Prompt((1, 2)), settings, PROFILE.model_copy(update={"ratios": ratios}))
    assert cause in found if cause else found is None


def test_a_slow_disk_does_not_bring_in_a_probe_that_was_not_measured():
    profile = PROFILE.model_copy(update={"ratios": {"passages": {1: 0.2}}})
    found = choose_blend(BlendSettings(), WORK, Needed(), profile, Rates(0.03, 0.001, 0.0002, 70e6))
    assert found is None or found.selector == "full-view"


def test_the_users_own_profile_is_found_by_fingerprint():
    path = user_profile_path(PROFILE.fingerprint)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(PROFILE.model_dump_json())
    assert find_profile("renamed", PROFILE.fingerprint, 32, None) == PROFILE


@pytest.mark.parametrize(
    ("retired", "warnings"),
    [
        ({"edges": {"start": 0, "end": 0}, "full_layers": 0}, 0),
        ({"edges": {"start": 4, "end": 2}, "full_layers": 0}, 1),
        ({"edges": {"end": 2}, "full_layers": 2}, 2),
    ],
)
def test_a_profile_with_retired_fields_loads_whole_and_warns_if_it_used_them(tmp_path, caplog, retired, warnings):
    correction = Correction(knots=Knots(position=(0, 9), from_start=(0,), from_end=(0,)), table=bytes(range(256)))
    profile = PROFILE.model_copy(update={"correction": correction})
    content = json.dumps(json.loads(profile.to_bytes()) | retired).encode()
    (tmp_path / "p.json").write_bytes(content)
    assert find_profile("m", PROFILE.fingerprint, 32, tmp_path / "p.json") == profile
    assert caplog.text.count("no longer has an effect") == warnings
    assert read_tuned(content).to_bytes() == profile.to_bytes()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (PROFILE.model_copy(update={"fingerprint": "other"}).model_dump_json(), "other weights"),
        (PROFILE.model_copy(update={"scoring_layers": (32,)}).model_dump_json(), "layer past"),
        (PROFILE.model_dump_json().replace("0.4", "4"), "ratios.full-view.1000"),
        (PROFILE.model_dump_json().replace('"shift"', '"shifts"'), "shifts"),
        ("{", "invalid"),
        ("[]", "invalid"),
    ],
)
def test_a_wrong_profile_is_refused_with_its_cause(tmp_path, content, cause):
    (tmp_path / "p.json").write_text(content)
    with pytest.raises(ModelError, match=cause):
        find_profile("m", PROFILE.fingerprint, 32, tmp_path / "p.json")
