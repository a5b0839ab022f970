"""The digest, the probes, the selection and the shift, against stock transformers' attention and logits."""

import math
from dataclasses import replace

import pytest
import torch
import transformers

from blender.kvcache.block_table import BlockTable
from blender.kvcache.segment_keys import Recipe
from blender.settings import BlendSettings
from blender.work import finish
from storage.keys import Scope
from tests.support import tiny
from tests.support.rig import DOCUMENTS, TARGETS, Rig, snapshot, stock_pass


@pytest.fixture(scope="module")
def stock(llama):
    return tiny.load_stock(llama)


@pytest.fixture(params=TARGETS)
def make_rig(request, llama, tmp_path):
    return lambda **options: Rig(llama, tmp_path, request.param, **options)


def scores_of(rig, prompt, name):
    planner, cache = rig.runtime.planner, BlockTable.alone(rig.model, 2 * len(prompt.tokens))
    selector = planner.selector(name, prompt)
    with rig.runtime.prefiller.open_context(prompt, planner.look_up(prompt), cache) as context:
        finish(context.compute_prefix())
        return finish(selector.score(context))[context.stored]


def stored_alone(stock, prompt):
    """The prefix's KV and each segment's, computed alone at its place, with the positions that they cover."""
    pieces = [stock_pass(stock, prompt.tokens[: prompt.prefix])[1]]
    for span in prompt.spans:
        assert len(span.matched) == len(span.segment)
        pieces.append(stock_pass(stock, span.segment, span.matched.start)[1])
    return torch.cat(pieces, dim=3), [at for span in prompt.spans for at in span.matched]


def test_a_digest_is_the_first_tokens_and_those_that_the_instruction_attends_to_most(make_rig, stock):
    rig, recipe = make_rig(), Recipe(lead_in="")
    tokens = next(rig.builder.cut(DOCUMENTS[3].body)).tokens
    segment = rig.compute(tokens, recipe)
    output, _ = stock_pass(
        stock, [*tokens, *rig.model.tokenizer.encode(recipe.instruction).ids], output_attentions=True
    )
    for layer, attention in enumerate(output.attentions):
        scores = attention[0, :, len(tokens) :, 4 : len(tokens)].amax((0, 1))
        expected = sorted([0, 1, 2, 3, *(scores.topk(math.ceil(len(tokens) / 10) - 4).indices + 4).tolist()])
        assert segment.digest_tokens[layer].tolist() == expected


def test_probe_scores_are_the_questions_highest_attention(make_rig, stock):
    """With a digest of everything, the digest probe must see what the full view does."""
    rig = make_rig(recipe=Recipe(lead_in="", digest_share=1.0), scoring_layers=(1, 3))
    rig.store()
    prompt = rig.prompt([DOCUMENTS[2], DOCUMENTS[0], DOCUMENTS[2]])
    kv, positions = stored_alone(stock, prompt)
    cache = transformers.DynamicCache()
    for layer, (keys, values) in enumerate(kv):
        cache.update(keys[None], values[None], layer)
    question = torch.arange(positions[-1] + 1, len(prompt.tokens))[None]
    output = stock(torch.tensor(prompt.tokens)[question], position_ids=question, cache=cache, output_attentions=True)
    expected = torch.cat(output.attentions).amax((1, 2))[:, prompt.prefix : kv.shape[3]]

    torch.testing.assert_close(scores_of(rig, prompt, "full-view"), expected.mean(0), atol=1e-5, rtol=0)
    torch.testing.assert_close(scores_of(rig, prompt, "digest"), expected[[1, 3]].mean(0), atol=1e-5, rtol=0)
    for depth in (1, 3, 99):
        rig.runtime.planner.profile = rig.runtime.planner.profile.model_copy(update={"probe_layers": depth})
        torch.testing.assert_close(scores_of(rig, prompt, "full-view"), expected[:depth].mean(0), atol=1e-5, rtol=0)
    report = rig.prefill(prompt, BlendSettings("blend", 0.1, "full-view")).report
    chosen = [s.positions[n] for s, found in zip(prompt.spans, report.spans, strict=True) for n in found.recomputed]
    assert chosen == sorted(positions[n] for n in expected.mean(0).topk(round(len(positions) / 10)).indices)


@pytest.mark.parametrize("selector", ["full-view", "digest"])
def test_a_question_before_the_segments_is_probed_as_if_it_stood_behind_them(make_rig, selector):
    rig = make_rig()
    rig.store()
    prompt = rig.prompt()
    lead, end = range(2, prompt.prefix), prompt.spans[-1].positions.stop
    repeated = replace(prompt, tokens=prompt.tokens[:end] + prompt.tokens[2 : prompt.prefix] + prompt.tokens[end:])
    scores = scores_of(rig, replace(prompt, lead=lead), selector)
    torch.testing.assert_close(scores, scores_of(rig, repeated, selector))
    assert not torch.allclose(scores, scores_of(rig, prompt, selector))


def test_deviation_is_the_distance_of_stored_values_from_true_ones(make_rig, stock):
    rig = make_rig(recipe=Recipe(lead_in=""))
    rig.store()
    prompt = rig.prompt()
    kv, positions = stored_alone(stock, prompt)
    gap = stock_pass(stock, prompt.tokens)[1][1, 1, :, positions] - kv[1, 1, :, prompt.prefix :]
    torch.testing.assert_close(scores_of(rig, prompt, "deviation"), gap.square().sum((0, 2)), atol=1e-3, rtol=1e-3)


def test_deviation_keeps_the_exact_layer_that_it_computed(make_rig, stock):
    rig = make_rig()
    rig.store()
    prompt = rig.prompt()
    cache = snapshot(rig.prefill(prompt, BlendSettings("blend", 0.1, "deviation")).cache, len(prompt.tokens))
    torch.testing.assert_close(cache[:2], stock_pass(stock, prompt.tokens)[1][:2], atol=1e-4, rtol=0)


@pytest.mark.parametrize("shift", [True, False])
def test_the_shift_removes_an_error_that_all_stored_tokens_share(make_rig, stock, shift, monkeypatch):
    monkeypatch.setattr("blender.method.blend._PRIOR_TOKENS", 0)  # or a part of the error is left in, out of caution
    recipe = Recipe(lead_in=DOCUMENTS[3].body)
    rig = make_rig(recipe=recipe, shift=shift)
    prompt = rig.prompt([DOCUMENTS[3], DOCUMENTS[0]], system=None)
    segment = rig.compute(prompt.spans[1].segment, recipe)
    for layer, error in enumerate(torch.randn(3, 2, 2, 1, 16, generator=torch.Generator().manual_seed(0)), 1):
        segment.layer(layer).add_(error)
    rig.writer.write(rig.runtime.planner.look_up(prompt)[1].key, segment)
    logits = rig.prefill(prompt, BlendSettings("blend", 0.1)).logits[0]
    error = (logits - stock_pass(stock, prompt.tokens)[0].logits[0, -1]).abs().max()
    assert error < 1e-4 if shift else error > 1e-2


@pytest.mark.parametrize("selector", ["full-view", "digest"])
@pytest.mark.parametrize("variant", ["gemma2", "gemma3", "gemma4", "qwen2"])
def test_layers_that_cannot_see_the_early_passages_do_not_score(model_folder, tmp_path, variant, selector):
    """The profile names sliding layers alone. A random model has no reason to favour a passage."""
    specs = Rig(model_folder(variant), tmp_path).model.geometry.specs
    rig = Rig(
        model_folder(variant), tmp_path, scoring_layers=tuple(n for n, spec in enumerate(specs) if spec.sliding_window)
    )
    rig.store()
    report = rig.prefill(rig.prompt(DOCUMENTS * 2), BlendSettings("blend", 0.2, selector)).report
    assert all(0.05 < len(span.recomputed) / span.tokens < 0.45 for span in report.spans)


def test_the_system_prompts_exact_kv_is_reused_within_its_scope(make_rig, stock):
    rig = make_rig(int8=True)
    rig.store()
    first, longer = rig.prompt(system="Be brief."), rig.prompt(system="Be brief. And kind.")
    assert rig.prefill(first, BlendSettings("blend", 0.1)).report.prefix_tokens == 0
    assert rig.prefill(first, BlendSettings("blend", 0.1)).report.prefix_tokens == first.prefix
    partly = rig.prefill(longer, BlendSettings("full"))
    assert 0 < partly.report.prefix_tokens < first.prefix
    torch.testing.assert_close(partly.logits[0], stock_pass(stock, longer.tokens)[0].logits[0, -1], atol=1e-4, rtol=0)
    assert rig.prefill(rig.prompt(scope=Scope(salt="other")), BlendSettings("full")).report.prefix_tokens == 0


@pytest.mark.parametrize("target", TARGETS)
def test_of_a_segment_with_tokens_left_out_each_other_gets_its_own_kv(llama, target, tmp_path):
    rig = Rig(llama, tmp_path, target)
    rig.store()
    whole = rig.prompt()
    spans = [
        replace(span, matched=tuple(span.matched[1::3]), indices=tuple(span.indices[1::3])) for span in whole.spans
    ]
    prompts, kept = (whole, replace(whole, spans=tuple(spans))), [at for span in spans for at in span.matched]
    one, other = (snapshot(rig.prefill(p, BlendSettings("blend", 0)).cache, len(whole.tokens)) for p in prompts)
    assert torch.equal(one[:, :, :, kept], other[:, :, :, kept])
