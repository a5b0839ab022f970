import itertools
from concurrent import futures

import numpy as np
import pytest
import torch

from blender.runner import Runner, extend
from blender.settings import BlendSettings, MemorySettings
from blender.work import finish
from service.measure import metrics
from service.measure.trials.greedy import greedy
from service.measure.trials.reference import References
from service.measure.trials.trial import Case, run_trials
from tests.support import tiny
from tests.support.rig import DOCUMENTS, Rig


def trials_of(rig, cases, settings):
    trials = {}
    finish(run_trials(rig.runtime, cases, settings, lambda case, trial: trials.update({case: trial}) or ()))
    return trials


def test_kl_agreement_and_the_answer_match_a_step_by_step_run_against_stock(llama, tmp_path):
    rig, stock, settings = Rig(llama, tmp_path), tiny.load_stock(llama), BlendSettings("blend", 0.8)
    rig.store()
    prompt = rig.prompt()
    reference = References(tmp_path, "f", "float32", lambda: rig.model).get(prompt)
    (trial,) = trials_of(rig, [(Case(prompt), reference)], settings).values()

    answer, start = tiny.stock_greedy(stock, prompt.tokens, 20), len(prompt.tokens)
    full = stock(torch.tensor([[*prompt.tokens, *answer[:-1]]])).logits[0, start - 1 :]
    prefill = rig.prefill(prompt, settings)
    steps = [finish(extend(prefill.cache, [token], start + n)) for n, token in enumerate(answer[:-1])]
    blended = torch.cat([prefill.logits, *steps])
    kl = torch.distributions.kl_divergence(*(torch.distributions.Categorical(logits=x) for x in (full, blended)))
    assert trial.kl == pytest.approx(float(kl.mean()), rel=1e-3)
    assert 0 < trial.agreement == pytest.approx(float((blended.argmax(-1) == torch.tensor(answer)).float().mean()))
    assert trial.answer == greedy(rig.model, prefill.cache, start, prefill.logits, 32)[0]


def many_questions(rig, count):
    return [rig.prompt(question=f"How many {'big ' * number}cars fit?") for number in range(count)]


@pytest.mark.parametrize("variant", ["llama", "gemma3"])
def test_one_prefill_serves_all_of_a_contexts_references_and_they_are_stocks(
    model_folder, tmp_path, variant, monkeypatch
):
    rig, lengths = Rig(model_folder(variant), tmp_path), []
    for module in ("service.measure.trials.reference", "blender.runner"):
        monkeypatch.setattr(
            f"{module}.extend", lambda *given, **named: lengths.append(len(given[1])) or extend(*given, **named)
        )
    prompts, references = many_questions(rig, 18), References(tmp_path, "f", "float32", lambda: rig.model)
    finish(references.prepare(prompts))
    assert sum(lengths) == len(prompts[0].context) + sum(len(one.tokens) - len(one.context) for one in prompts)
    for prompt in prompts[::4] + prompts[-1:]:
        assert references.get(prompt).answer == tiny.stock_greedy(
            tiny.load_stock(model_folder(variant)), prompt.tokens, 32
        )


@pytest.mark.parametrize("pool_size", [1 << 20, 32 << 20])
def test_answers_decoded_in_batches_are_those_decoded_alone(llama, tmp_path, pool_size):
    rig, settings = (
        Rig(llama, tmp_path, pool=MemorySettings(pool_size, prefix_cache_size=0)),
        BlendSettings("blend", 0.3),
    )
    rig.store()
    references = References(tmp_path, "f", "float32", lambda: rig.model)
    cases = [(Case(prompt), references.get(prompt)) for prompt in many_questions(rig, 11)]
    trials = trials_of(rig, cases, settings)
    assert rig.runtime.pool.free == rig.runtime.pool.blocks
    for case, _ in cases:
        prefill = rig.prefill(case.prompt, settings)
        with prefill.cache:
            alone, _ = greedy(rig.model, prefill.cache, len(case.prompt.tokens), prefill.logits, 32)
        assert trials[case].answer == alone


@pytest.mark.parametrize("variant", ["llama", "gemma3", "qwen3.5"])
def test_an_exact_trial_agrees_with_its_reference_and_is_not_run_if_that_is_the_same_model(
    model_folder, tmp_path, variant
):
    rig = Rig(model_folder(variant), tmp_path)
    for is_own in (False, True):
        references = References(tmp_path, "f", "float32", lambda: rig.model, answer_tokens=40, is_own=is_own)
        reference = references.get(rig.prompt())
        (trial,) = trials_of(rig, [(Case(rig.prompt()), reference)], BlendSettings(prefix_cache=False)).values()
        assert (trial.answer, trial.exact, trial.computed, trial.is_timed) == (reference.answer, True, 1, not is_own)
        assert abs(trial.kl) < 1e-4


def test_trials_pause_after_each_layer(llama, tmp_path, monkeypatch):
    rig, layers = Rig(llama, tmp_path), []
    rig.store()
    references = References(tmp_path, "f", "float32", lambda: rig.model)
    cases = [(Case(prompt), references.get(prompt)) for prompt in many_questions(rig, 3)]
    advance = Runner._advance
    monkeypatch.setattr(Runner, "_advance", lambda runner, rows: layers.append(rows.layer) or advance(runner, rows))
    work = run_trials(rig.runtime, cases, BlendSettings("blend", 0.1), lambda *_: ())
    for awaited in work:
        futures.wait([awaited] if awaited else [])
        assert len(layers) <= 1
        layers.clear()
    assert not rig.runtime.pool.in_sequences.any()


def test_trials_give_their_blocks_back_at_whichever_step_they_are_stopped(llama, tmp_path):
    rig = Rig(llama, tmp_path)
    rig.store()
    references = References(tmp_path, "f", "float32", lambda: rig.model, answer_tokens=3)
    cases = [(Case(prompt), references.get(prompt)) for prompt in many_questions(rig, 2)]
    for limit in itertools.count(1):
        work = run_trials(rig.runtime, cases, BlendSettings("blend", 0.1), lambda *_: ())
        steps = 0
        for awaited in itertools.islice(work, limit):
            futures.wait([awaited] if awaited else [])
            steps += 1
        work.close()
        assert not rig.runtime.pool.in_sequences.any()
        if steps < limit:
            break
    assert limit > 20


def test_long_references_on_different_contexts_are_decoded_together_and_are_stocks(llama, tmp_path):
    rig, batches = Rig(llama, tmp_path), []
    prompts = [rig.prompt(DOCUMENTS[first:]) for first in range(3)]
    references = References(tmp_path, "f", "float32", lambda: rig.model, answer_tokens=40)
    finish(references.prepare(prompts, batches.append))
    assert batches == [3]
    for prompt in prompts:
        assert references.get(prompt).answer == tiny.stock_greedy(tiny.load_stock(llama), prompt.tokens, 40)


def test_a_reference_that_keeps_only_the_likeliest_tokens_gives_a_little_less_kl(llama, tmp_path):
    rig, settings = Rig(llama, tmp_path), BlendSettings("blend", 0.3)
    rig.store()
    cases = (References(tmp_path, "f", "float32", lambda: rig.model, count).get(rig.prompt()) for count in (None, 500))
    whole, pooled = (trials_of(rig, [(Case(rig.prompt()), one)], settings).popitem()[1].kl for one in cases)
    assert 0.8 * whole < pooled <= whole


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


def test_repeating_a_contexts_question_does_not_narrow_an_interval():
    values = np.random.default_rng(1).normal(3, 2, 30).tolist()
    contexts = [number for number in range(30) for _ in range(25)]
    once, repeated = metrics.mean(values), metrics.mean([values[number] for number in contexts], contexts)
    assert (repeated.low, repeated.high) == pytest.approx((once.low, once.high))
    assert metrics.mean(values, ["the only one"] * 30) == once


def test_paired_intervals_resample_both_sides_together():
    scores = [0, 1] * 50
    assert metrics.paired_ratio(scores, scores) == metrics.Interval(1, 1, 1)
    assert metrics.paired_ratio(scores, [0] * 100) is None
