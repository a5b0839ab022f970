from dataclasses import replace

import pytest
import torch

from blender.evaluation.greedy import greedy
from blender.settings import BlendSettings
from service.prompts.messages import Message
from storage.keys import Scope
from tests.support import tiny
from tests.support.rig import DOCUMENTS, Rig, snapshot, stock_pass

BLEND, FULL = BlendSettings("blend", 0.1), BlendSettings("full")


@pytest.fixture
def rig(llama, tmp_path):
    rig = Rig(llama, tmp_path)
    rig.store()
    return rig


def take_turn(rig, prompt, settings):
    """Returns a follow-up that repeats the answer's tokens, and the turn's prefill."""
    prefill = rig.prefill(prompt, settings)
    answer, _ = greedy(rig.model, prefill.cache, len(prompt.tokens), prefill.logits, 6)
    rig.runtime.prefixes.keep_turn(prompt, settings, answer[:-1], prefill.cache, prefill.blended_by)
    return replace(prompt, tokens=(*prompt.tokens, *answer, 7, 8, 9)), prefill


def test_a_follow_up_under_full_reuses_the_answers_kv_too_and_is_exact(rig, llama):
    follow_up, _ = take_turn(rig, rig.prompt(), FULL)
    prefill = rig.prefill(follow_up, FULL)
    assert prefill.report.cached_tokens == len(follow_up.tokens) - 4
    expected = stock_pass(tiny.load_stock(llama), follow_up.tokens)[0].logits[0, -1]
    torch.testing.assert_close(prefill.logits[0], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("with_spans", [True, False])
def test_blended_kv_never_serves_full_however_many_turns_it_has_been_through(rig, llama, with_spans):
    follow_up, _ = take_turn(rig, rig.prompt(), BLEND)
    if not with_spans:  # its passages are no longer known
        follow_up = replace(follow_up, spans=(), prefix=len(follow_up.tokens) - 1)
    third, second = take_turn(rig, follow_up, BLEND)
    assert second.report.mode == "blend"
    prefill = rig.prefill(third, FULL)
    assert prefill.report.cached_tokens == rig.prompt().prefix
    expected = stock_pass(tiny.load_stock(llama), third.tokens)[0].logits[0, -1]
    torch.testing.assert_close(prefill.logits[0], expected, atol=1e-4, rtol=0)


def test_a_follow_up_blends_its_new_documents_behind_the_earlier_turn(rig):
    first = [Message("user", "One?", DOCUMENTS[:2])]
    _, turn = take_turn(rig, prompt := rig.builder.chat(first, Scope()).prompt, BLEND)
    messages = [*first, Message("assistant", "Yes."), Message("user", "Two?", DOCUMENTS[2:])]
    prefill = rig.prefill(rig.builder.chat(messages, Scope()).prompt, BLEND)
    assert [span.source for span in prefill.report.spans] == ["prefix", "prefix", "disk", "disk"]
    assert torch.equal(snapshot(prefill.cache, len(prompt.tokens)), snapshot(turn.cache, len(prompt.tokens)))


def test_another_question_on_the_same_documents_is_blended_anew(rig):
    take_turn(rig, rig.builder.chat([Message("user", "Is it A?", DOCUMENTS)], Scope()).prompt, BLEND)
    for question in ("Is it A?", "Is it A? Or is it B?"):
        prompt = rig.builder.chat([Message("user", question, DOCUMENTS)], Scope()).prompt
        assert rig.prefill(prompt, BLEND).report.prefix_tokens == prompt.prefix


def test_the_cache_keeps_to_its_size_by_dropping_the_oldest_turns(rig):
    prompts = [rig.prompt(system=f"Number {number}.") for number in range(4)]
    rig.runtime.prefixes._size = int(2.5 * rig.prefill(prompts[0], FULL).cache.nbytes)
    follow_ups = [take_turn(rig, prompt, FULL)[0] for prompt in prompts]
    kept = [rig.runtime.prefixes.find(prompt, FULL).tokens > prompt.prefix for prompt in follow_ups]
    assert kept == [False, False, True, True]


def test_of_a_turn_that_is_too_large_the_first_segments_are_kept(rig):
    prompt = rig.prompt()
    rig.runtime.prefixes._size = len(prompt.tokens) // 64 * rig.runtime.pool.config.block_bytes
    report = rig.prefill(take_turn(rig, prompt, BLEND)[0], BLEND).report
    assert [span.source for span in report.spans] == ["prefix", "prefix", "prefix", "disk"]
