import numpy as np
import pytest
import torch

from blender.evaluation import metrics
from blender.evaluation.reference import References, greedy
from blender.evaluation.trial import run_trial
from blender.model.runner import extend
from blender.settings import BlendSettings
from tests.support import tiny
from tests.support.rig import Rig


def test_kl_agreement_and_the_answer_match_a_step_by_step_run_against_stock(llama, tmp_path):
    rig, stock, settings = Rig(llama, tmp_path), tiny.load_stock(llama), BlendSettings("blend", 0.8)
    rig.store()
    prompt = rig.prompt()
    reference = References(tmp_path, "f", "float32", lambda: rig.model).get(prompt)
    trial = run_trial(rig.blender, prompt, settings, reference)

    answer, start = tiny.stock_greedy(stock, prompt.tokens, 20), len(prompt.tokens)
    full = stock(torch.tensor([[*prompt.tokens, *answer[:-1]]])).logits[0, start - 1 :]
    prefill = rig.blender.prefill(prompt, settings)
    steps = [extend(rig.model, prefill.cache, [token], start + n) for n, token in enumerate(answer[:-1])]
    blended = torch.cat([prefill.logits, *steps])
    kl = torch.distributions.kl_divergence(*(torch.distributions.Categorical(logits=x) for x in (full, blended)))
    assert trial.kl == pytest.approx(float(kl.mean()), rel=1e-3)
    assert 0 < trial.agreement == pytest.approx(float((blended.argmax(-1) == torch.tensor(answer)).float().mean()))
    assert trial.answer == rig.model.tokenizer.decode(greedy(rig.model, prefill.cache, start, prefill.logits, 32)[0])


def test_a_kept_reference_needs_no_model(llama, tmp_path):
    rig = Rig(llama, tmp_path)
    first = References(tmp_path, "f", "float32", lambda: rig.model).get(rig.prompt())
    assert References(tmp_path, "f", "float32", pytest.fail).get(rig.prompt()).answer == first.answer


@pytest.mark.parametrize(
    ("answer", "label", "contained", "f1"),
    [
        ("It has 5 cylinders.", "5", True, 0.4),
        ("It has 15 cylinders.", "5", False, 0),
        ("the European Court", "European court.", True, 1),
        ("Court, European", "European Court", False, 1),
        ("", "anything", False, 0),
        ("他在北京", "北京", True, 2 / 3),
    ],
)
def test_answers_are_scored_by_whole_words(answer, label, contained, f1):
    assert (metrics.contains(answer, label), metrics.f1(answer, label)) == (contained, pytest.approx(f1))


def test_an_interval_is_as_wide_as_theory_says():
    values = np.random.default_rng(1).normal(3, 2, 400).tolist()
    estimate = metrics.mean(values)
    assert estimate.high - estimate.low == pytest.approx(2 * 1.96 * np.std(values) / 400**0.5, rel=0.05)


def test_paired_intervals_resample_both_sides_together():
    scores = [0, 1] * 50
    assert metrics.paired_ratio(scores, scores) == metrics.Estimate(1, 1, 1)
    assert metrics.paired_ratio(scores, [0] * 100) is None
