"""The correction by position: how it is fitted, added and kept."""

import functools
import itertools
import json

import pytest
import torch

from blender.errors import ModelError
from blender.kvcache.segment_keys import Recipe
from blender.loading.checkpoint import Checkpoint
from blender.method.correction import as_matrix, interpolation, pack, unpack
from blender.profile import Knots, Profile
from blender.prompt import Span
from blender.settings import BlendSettings, ModelSettings
from blender.startup import build_model
from blender.work import finish
from service.measure.calibration import regression
from tests.support import tiny
from tests.support.rig import DOCUMENTS, TARGETS, Rig, snapshot, stock_pass

KNOTS = Knots(position=(15, 63, 255), from_start=(0, 3), from_end=(0, 1))


def random_correction(rig):
    chance, specs = torch.Generator().manual_seed(0), [spec for spec in rig.model.geometry.specs if spec.has_kv]
    shapes = ((spec.planes, spec.kv_heads, KNOTS.vectors, spec.width) for spec in specs)
    correction = pack(KNOTS, (torch.randn(shape, generator=chance) / 2 for shape in shapes))
    return correction, unpack(correction, rig.model.geometry, torch.device("cpu"))


def use(rig, **fields):
    rig.runtime.planner.profile = rig.runtime.planner.profile.model_copy(update=fields)


def test_weights_run_between_knots_by_the_logarithm_and_stay_constant_outside_them():
    spans = [Span((7,) * 10, range(30, 37), range(31, 37), range(1, 7)), Span((7,), range(9000, 9001), [9000], [0])]
    features = as_matrix(*interpolation(KNOTS, spans, 9002), KNOTS.vectors)
    assert features[31].tolist() == pytest.approx([0.5, 0.5, 0, 0.5, 0.5, 0, 1])
    assert features[9000].tolist() == [0, 0, 1, 1, 0, 1, 0]
    assert features[2, :3].tolist() == [1, 0, 0]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("shift", [False, True])
@pytest.mark.parametrize("selector", ["full-view", "digest", "deviation", "leading"])
def test_it_removes_an_error_of_its_own_form_in_the_probe_and_the_blend(llama, tmp_path, target, selector, shift):
    recipe = Recipe(lead_in=DOCUMENTS[3].body, digest_share=1.0)
    rig = Rig(llama, tmp_path, target, recipe=recipe, shift=shift)
    prompt, settings = rig.prompt([DOCUMENTS[3], DOCUMENTS[0]], system=None), BlendSettings("blend", 0.1, selector)
    key, span = rig.runtime.planner.look_up(prompt)[1].key, prompt.spans[1]
    segment = rig.compute(span.segment, recipe)
    rig.writer.write(key, segment)
    sound = rig.prefill(prompt, settings).report.spans[1].recomputed

    correction, table = random_correction(rig)
    features = as_matrix(*interpolation(KNOTS, prompt.spans, len(prompt.tokens)), KNOTS.vectors)[span.matched]
    for layer in range(1, 4):
        segment.layer(layer).sub_(features @ table[layer])
    rig.writer.write(key, segment)
    expected = stock_pass(tiny.load_stock(llama), prompt.tokens)[0].logits[0, -1]
    assert (rig.prefill(prompt, settings).logits[0] - expected).abs().max() > 1e-2
    use(rig, correction=correction)
    corrected = rig.prefill(prompt, settings)
    torch.testing.assert_close(corrected.logits[0], expected, atol=1e-4, rtol=0)
    if selector != "deviation":  # whose scores are all rounding here
        assert corrected.report.spans[1].recomputed == pytest.approx(sound, abs=1e-4)


@pytest.mark.parametrize("variant", tiny.VARIANTS)
def test_a_fitted_one_brings_every_familys_kv_nearer_to_stock_also_past_its_last_knot(model_folder, tmp_path, variant):
    rig, stock = Rig(model_folder(variant), tmp_path), tiny.load_stock(model_folder(variant))
    rig.store()
    fitted = [rig.prompt(list(order)) for order in itertools.permutations(DOCUMENTS, 3)][::2]
    knots = regression.knots_up_to(max(len(prompt.context) for prompt in fitted))
    sums = (finish(regression.measure(rig.runtime, prompt, knots)) for prompt in fitted)
    correction = regression.solve(knots, functools.reduce(regression.add_up, sums))
    longer = rig.prompt(DOCUMENTS)
    assert len(longer.context) > knots.position[-1] + 40
    true, errors = stock_pass(stock, longer.tokens)[1], []
    for tried in (None, correction):
        use(rig, correction=tried)
        placed = snapshot(rig.prefill(longer, BlendSettings("blend", 0)).cache, len(longer.tokens))
        errors.append(float((placed - true).square().sum()))
    assert errors[1] < 0.97 * errors[0]


def test_it_changes_no_key_and_no_exact_prefill(llama, tmp_path):
    rig = Rig(llama, tmp_path)
    rig.store()
    before = rig.prefill(rig.prompt(), BlendSettings("blend", 1.0)).logits
    corrected = Rig(llama, tmp_path, correction=random_correction(rig)[0])
    after = corrected.prefill(rig.prompt(), BlendSettings("blend", 1.0))
    assert {span.source for span in after.report.spans} == {"disk"}
    assert torch.equal(after.logits, before)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({}, None),
        ({"table": "AAAA"}, "does not fit"),
        ({"table": "not base64!"}, "correction.table"),
        ({"knots": KNOTS.model_dump() | {"position": [9, 9, 20]}}, "must ascend"),
        ({"knots": KNOTS.model_dump() | {"position": [9]}}, "does not fit"),
        ({"table": "_" * (4 * 2 * 2 * 7 * 20 * 4 // 3) + "w"}, "damaged"),
    ],
)
def test_a_profiles_file_holds_it_whole_and_a_faulty_one_stops_the_start(llama, tmp_path, change, cause):
    rig = Rig(llama, tmp_path)
    use(rig, correction=random_correction(rig)[0], version=2)
    content = json.loads(rig.runtime.planner.profile.model_dump_json())
    content["correction"] |= change
    (tmp_path / "p.json").write_text(json.dumps(content))
    settings = ModelSettings(llama, profile=tmp_path / "p.json")
    if cause is None:
        assert build_model(Checkpoint.load(llama), settings)[1] == rig.runtime.planner.profile
    else:
        with pytest.raises(ModelError, match=cause):
            build_model(Checkpoint.load(llama), settings)


def test_a_version_1_profile_asks_for_none_of_the_later_remedies():
    released = {"version": 1, "model": "m", "fingerprint": "f", "scoring_layers": [17], "int8": True, "shift": True}
    profile = Profile.model_validate_json(json.dumps(released | {"ratios": {"full-view": {"3993": 0.2}}}))
    assert (profile.correction, profile.int8_attention) == (None, False)
    assert profile.ratio("full-view", 4000) == 0.2


@pytest.mark.parametrize("variant", ["smollm3", "qwen2"])
def test_the_start_has_placed_kv_in_every_way_that_a_query_does(model_folder, variant, tmp_path, monkeypatch):
    """On a GPU, each of these is a kernel of its own."""
    rig, kinds = Rig(model_folder(variant), tmp_path), set()
    store_kv = rig.model.kernels.store_kv

    def noting(source, target, slots, rope=None, shift=None, channels=None):
        kinds.add((source.dtype, target.dtype, rope is None, shift and shift.indices.shape[1]))
        store_kv(source, target, slots, rope, shift, channels)

    monkeypatch.setattr(rig.model.kernels, "store_kv", noting)
    rig = Rig(model_folder(variant), tmp_path, kv_dtype="int8", correction=random_correction(rig)[0])
    at_start = set(kinds)
    rig.store()
    for selector in ("full-view", "digest"):
        assert rig.prefill(rig.prompt(), BlendSettings("blend", 0.2, selector)).report.reused_tokens
    assert kinds == at_start
