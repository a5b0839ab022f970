"""Prompt lookup must change how many steps an answer takes, and nothing else."""

import random
from dataclasses import replace

import pytest
import torch
from hypothesis import given, strategies

from blender.engine.lookup import PromptLookup
from blender.engine.request import Request
from blender.method.costs import Rates
from blender.prompt import Prompt
from blender.settings import Sampling
from blender.specs import blocks_for
from tests.support.engines import FULL, Heard, Loop, blocks
from tests.support.rig import DOCUMENTS, Rig


@given(*[strategies.lists(strategies.integers(0, 3), min_size=1, max_size=40)] * 2)
def test_a_draft_is_what_followed_a_longest_match(prompt, answer):
    tokens = prompt + answer
    shared = {
        end: max(n for n in range(min(end, 8) + 1) if tokens[end - n : end] == tokens[len(tokens) - n :])
        for end in range(1, len(tokens))
    }
    best = [tokens[end : end + 5] for end, count in shared.items() if count == max(shared.values()) > 0]
    assert PromptLookup(prompt, answer).draft(5, 0) in (best or [[]])


def test_it_backs_off_when_guesses_fail_or_rows_are_dear_and_comes_back():
    chance, answer, prompt = random.Random(0), [], list(range(1000))
    lookup = PromptLookup(prompt, answer)
    answer += prompt[:3]
    assert lookup.draft(8, 0.3)
    answer += chance.sample(range(900), 40)
    answer += prompt[500:501]
    assert not lookup.draft(8, 0.15)
    assert PromptLookup(prompt, prompt[500:501]).draft(8, 0.15)
    answer += prompt[501:520]
    assert lookup.draft(8, 0.3) == prompt[520:528]
    rates = Rates(pass_seconds=0.1, row_seconds=0.01, key_share=1e-4, disk_bytes_per_second=1)
    assert len(lookup.draft(8, rates.draft_cost(1, 100))) > len(lookup.draft(8, rates.draft_cost(200, 4000))) == 0


def answers(rig, prompts, sampling, drafts):
    requests = [Request([prompt], FULL, sampling, 2, Heard()) for prompt in prompts]
    loop = Loop(rig, *requests, speculative_tokens=drafts)
    loop.drain()
    loop.scheduler.forget("default")
    assert rig.runtime.pool.free == rig.runtime.pool.blocks
    assert [request.listener.error for request in requests] == [None] * len(requests)
    return loop, [request.listener for request in requests]


@pytest.mark.parametrize("variant", ["llama", "gemma3", "deepseek-v3", "qwen3.5"])
@pytest.mark.parametrize(
    "sampling", [Sampling(90, 0), Sampling(90, 0.1, 0.9, seed=3, frequency_penalty=0.01)], ids=["greedy", "sampled"]
)
def test_a_batch_gets_the_same_tokens_and_logits_with_drafts(model_folder, variant, sampling, tmp_path, monkeypatch):
    monkeypatch.setattr(Rates, "draft_cost", lambda *_: 1e-3)
    rig = Rig(model_folder(variant), tmp_path)
    prompts = [rig.prompt(DOCUMENTS[:n]) for n in range(2)]
    _, plain = answers(rig, prompts, sampling, 0)
    # A random model copies nothing, so it is handed its own answers, with a wrong token in every few.
    right = {
        (prompt.tokens, tuple(own[:n])): own[n:]
        for prompt, heard in zip(prompts, plain, strict=True)
        for own in heard.tokens.values()
        for n in range(len(own))
    }

    def draft(self, most, cost):
        ahead = right[tuple(self._tokens.tolist()), tuple(self._answer)][:most]
        return [token + ((len(self._answer) + n) % 7 == 0) for n, token in enumerate(ahead)]

    monkeypatch.setattr(PromptLookup, "draft", draft)
    short = Rig(model_folder(variant), tmp_path, pool=blocks(rig, blocks_for(len(prompts[1].tokens) + 90) + 4))
    for own in (rig, short):
        loop, drafting = answers(own, prompts, sampling, 8)
        assert loop.drafted > loop.accepted > (40 if own is short and rig.model.geometry.is_hybrid else 150)
        for found, expected in zip(drafting, plain, strict=True):
            assert found.tokens == expected.tokens
            for choice, logits in found.logits.items():
                torch.testing.assert_close(torch.stack(logits), torch.stack(expected.logits[choice]), atol=2e-4, rtol=0)


def test_drafts_stop_at_the_window_and_a_follow_up_reuses_no_rejected_row(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(PromptLookup, "draft", lambda self, most, cost: [5] * most)
    rig = Rig(llama, tmp_path)
    first = Request([prompt := rig.prompt([])], FULL, Sampling(30, 0), 1, Heard())
    Loop(rig, first).drain()
    longer = replace(prompt, tokens=(*prompt.tokens, *first.listener.tokens[0], 5, 5, 5))
    reused, fresh = (rig.prefill(longer, replace(FULL, prefix_cache=on)) for on in (True, False))
    assert reused.report.prefix_tokens >= len(prompt.tokens) + 29
    torch.testing.assert_close(reused.logits, fresh.logits, atol=2e-4, rtol=0)

    last = Request([Prompt((7,) * 2040)], FULL, Sampling(30, 0), 1, Heard())
    Loop(rig, last).drain()
    assert (last.listener.error, len(last.listener.tokens[0])) == (None, 8)
