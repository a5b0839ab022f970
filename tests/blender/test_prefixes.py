"""What a prompt takes from earlier ones: its prefix, its moved history, and the top-up for its own question."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from blender.kvcache.block_table import BlockTable
from blender.profile import SparseSettings
from blender.prompt import Prompt
from blender.settings import BlendSettings, MemorySettings
from service.prompts.messages import Message
from storage.keys import Scope
from tests.support import tiny
from tests.support.conversations import Talk, always_blend
from tests.support.engines import ask
from tests.support.rig import DOCUMENTS, TARGETS, Rig, snapshot, stock_pass

pytestmark = pytest.mark.usefixtures("small_gains_count")

AUTO, BLEND, FULL = BlendSettings("auto", 0.3), BlendSettings("blend", 0.1), BlendSettings("full")
QUESTIONS = ["How many cars fit on the ferry?", "And which boat leaves first in the morning?", "Who built that one?"]


def talk_on(folder, store, *target, **options):
    rig = Rig(folder, store, *target, **options)
    rig.store()
    always_blend(rig)
    return Talk(rig)


@pytest.fixture
def talk(llama, tmp_path):
    return talk_on(llama, tmp_path)


def follow_up(turn):
    """It repeats the answer's tokens."""
    return replace(turn.prompt, tokens=(*turn.prompt.tokens, *turn.answer, 7, 8, 9))


def assert_exact(turn, folder):
    expected = stock_pass(tiny.load_stock(folder), turn.prompt.tokens)[0].logits[0, -1]
    torch.testing.assert_close(turn.logits, expected, atol=2e-4, rtol=0)
    assert turn.report.exact


def test_a_follow_up_under_full_reuses_the_answers_kv_too_and_is_exact(talk, llama):
    second = talk.run(follow_up(talk.run(talk.rig.prompt(), FULL)), FULL)
    assert second.computed == 4
    assert_exact(second, llama)


@pytest.mark.parametrize("settings", [FULL, AUTO])
def test_a_new_question_takes_the_exact_kv_of_the_same_documents(talk, llama, settings):
    first = talk.run(talk.rig.prompt(question="One?"), FULL)
    second = talk.run(talk.rig.prompt(question="Two?"), settings)
    assert second.report.cached_tokens >= len(first.prompt.context)
    assert (second.sources, second.report.mode) == (["prefix"] * 4, "full")
    assert_exact(second, llama)


def test_a_prefix_may_end_inside_a_segment_whose_rest_is_blended(talk):
    prompt = talk.rig.prompt()
    middle = prompt.spans[1].positions[20]
    talk.run(Prompt((*prompt.tokens[:middle], 5)), FULL)
    report = talk.run(prompt, AUTO).report
    assert (report.prefix_tokens, [span.source for span in report.spans]) == (middle, ["prefix", *["disk"] * 3])
    assert min(report.spans[1].recomputed) >= 20
    assert report.recomputed_tokens == round(0.3 * (report.context_tokens - report.spans[0].tokens - 20))


@pytest.mark.parametrize("with_spans", [True, False])
def test_blended_kv_never_serves_full_however_many_turns_it_has_been_through(talk, llama, with_spans):
    prompt = follow_up(talk.run(talk.rig.prompt(), BLEND))
    if not with_spans:  # its passages are no longer known
        prompt = replace(prompt, spans=(), prefix=len(prompt.tokens) - 1)
    second = talk.run(prompt, BLEND)
    assert (second.report.mode, second.report.exact) == ("blend", False)
    third = talk.run(follow_up(second), FULL)
    assert third.report.cached_tokens == talk.rig.prompt().prefix
    assert_exact(third, llama)


@pytest.mark.parametrize("settings", [FULL, AUTO, BLEND])
def test_a_request_can_turn_the_reuse_off(talk, settings):
    prompt, plain = follow_up(talk.run(talk.rig.prompt(), settings)), talk.rig.prompt([])
    assert talk.run(prompt, replace(settings, prefix_cache=False)).report.prefix_tokens == prompt.prefix
    assert talk.run(plain, replace(settings, prefix_cache=False)).report.cached_tokens == 0


def test_mode_blend_takes_only_earlier_turns_and_blends_new_documents_behind_them(talk):
    first = [Message("user", "Is it A?", DOCUMENTS[:2])]
    for question in ("Is it A?", "Is it A?", "Is it A? Or is it B?"):
        turn = talk.chat([replace(first[0], content=question)], BLEND)
        assert turn.report.prefix_tokens <= turn.prompt.prefix
    messages = [*first, Message("assistant", "Yes."), Message("user", "Two?", DOCUMENTS[2:])]
    for _ in range(2):
        assert talk.chat(messages, BLEND).sources == ["prefix", "prefix", "disk", "disk"]


@pytest.mark.parametrize("settings", [AUTO, BLEND, FULL])
def test_a_follow_up_is_found_though_its_history_lacks_the_end_of_the_first_prompt(talk, settings):
    first = talk.rig.prompt()
    talk.run(replace(first, tokens=(*first.tokens, 11, 12, 13, 14), header=first.header + 4), settings)
    second = talk.run(replace(first, tokens=(*first.tokens, *range(20, 50))), settings)
    assert second.report.prefix_tokens == len(first.tokens)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("settings", [AUTO, BlendSettings("blend", 0.3)])
def test_a_follow_up_recomputes_the_stale_tokens_that_its_own_question_attends_to(llama, tmp_path, target, settings):
    talk = talk_on(llama, tmp_path, target)
    first = talk.run(talk.rig.prompt(), settings)
    second = talk.run(follow_up(first), settings)
    stale = first.report.reused_tokens
    assert second.computed - 4 == len(second.recomputed) == (64 if settings is AUTO else round(0.3 * stale))
    assert not first.recomputed & second.recomputed
    # Layer 1 depends only on layer 0, which no context changes, so there a recomputed token has its true KV.
    prefixes, tokens = talk.rig.runtime.prefixes, second.prompt.tokens
    with prefixes.take(prefixes.match(Scope(), tokens, settings)) as cache:
        error = (
            (snapshot(cache, len(tokens))[1] - stock_pass(tiny.load_stock(llama), tokens)[1][1]).abs().amax((0, 1, 3))
        )
    assert error[sorted(first.recomputed | second.recomputed)].max() < 1e-3
    assert (error > 1e-3).sum() > 0.9 * (stale - len(second.recomputed))
    assert talk.run(second.prompt, settings).computed == 1


def conversation(talk, settings, orders):
    """The passages stand in the system message."""
    history, turns = [], []
    for question, order in zip(QUESTIONS, orders, strict=False):
        history.append(Message("user", question))
        answer = f"{DOCUMENTS[len(turns) + 1].text[:110]}, and that is all."
        turns.append(talk.scripted([Message("system", "Be brief.", order), *history], settings, answer))
        history.append(Message("assistant", answer))
    return turns


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("variant", ["llama", "yarn", "smollm3", "phi3", "deepseek-v3", "gemma3", "gemma4"])
def test_history_that_has_moved_is_reused_with_its_keys_turned(model_folder, variant, target, tmp_path):
    talk, settings = talk_on(model_folder(variant), tmp_path, target), BlendSettings("auto", 0)
    *_, last = conversation(talk, settings, [DOCUMENTS[:1], DOCUMENTS[1:3], DOCUMENTS[3:]])
    prompt, first_answer = last.prompt, len(talk.rig.model.tokenizer.encode(DOCUMENTS[1].text[:110]).ids)
    assert last.report.cached_tokens - last.report.reused_tokens - last.report.prefix_tokens > first_answer
    prefixes = talk.rig.runtime.prefixes
    with prefixes.take(talk.rig.runtime.planner.caches.facts(prompt, settings).blended.prefix) as cache:
        true = stock_pass(tiny.load_stock(model_folder(variant)), prompt.tokens[:-1])[1]
        torch.testing.assert_close(snapshot(cache, len(prompt.tokens) - 1)[0], true[0], atol=2e-4, rtol=0)


def test_moved_history_serves_neither_full_nor_another_conversation_nor_another_salt(talk, llama):
    orders = [DOCUMENTS[:1], DOCUMENTS[1:2], DOCUMENTS[2:3]]
    assert_exact(conversation(talk, FULL, orders)[-1], llama)
    last = conversation(talk, AUTO, orders)[-1].prompt

    def moved(prompt, settings):
        conversations = talk.rig.runtime.conversations
        return conversations.history(prompt, 0, conversations.parent(prompt), settings)

    assert len(moved(last, AUTO)) > len(talk.rig.model.tokenizer.encode(DOCUMENTS[1].text[:110]).ids)
    assert not moved(replace(last, scope=Scope(salt="other")), AUTO)
    assert not talk.rig.runtime.planner.plan(last, replace(AUTO, prefix_cache=False)).history
    edited = np.array(last.tokens)
    edited[last.history.start + 3 :][:: len(last.history) // 3] += 1  # all that is left in common is phrases
    assert not moved(replace(last, tokens=tuple(edited.tolist())), AUTO)
    talk.loop.scheduler.forget("default")
    assert not moved(last, AUTO)


def test_the_question_is_the_last_user_turn_or_tool_result(talk):
    start = [Message("system", "Read.", DOCUMENTS), Message("user", "One?"), Message("assistant", "Yes.")]
    for role in ("user", "tool"):
        prompt, decode = talk.rig.builder.chat([*start, Message(role, "Two?")], Scope()).prompt, talk.decode
        assert decode(prompt.tokens[prompt.history.start : prompt.history.stop]) == "One?\nassistant\nYes."
        assert decode(prompt.tokens[-prompt.header :]) == "\nassistant\n"
    assert not talk.rig.builder.chat(start[:2], Scope()).prompt.history


@pytest.mark.parametrize("variant", ["llama", "gemma3"])
def test_documents_that_keep_opening_prompts_become_exact_in_spare_time(model_folder, variant, tmp_path):
    talk = talk_on(model_folder(variant), tmp_path)
    first = talk.run(talk.rig.prompt(), AUTO)
    assert not talk.loop.has_spare_work
    second = talk.run(follow_up(first), AUTO)
    for _ in range(6):  # into the second chunk, where a request interrupts it
        talk.loop.spare_step()
    talk.run(talk.rig.prompt([], system="Other."), FULL)
    while talk.loop.has_spare_work:
        talk.loop.spare_step()
    third = talk.run(follow_up(second), AUTO)
    assert (second.report.exact, third.computed) == (False, 4)
    assert_exact(third, model_folder(variant))
    talk.close()


def test_an_answer_that_was_cancelled_is_kept_as_far_as_it_came(talk):
    talk.loop.add(request := ask(talk.rig.prompt(), FULL, 99))
    talk.loop.until(lambda: len(request.listener.tokens[0]) == 70)
    request.listener.cancelled = True
    talk.loop.drain()
    assert talk.run(Prompt((*request.prompts[0].tokens, *request.listener.tokens[0], 7)), FULL).computed == 2


def test_by_default_the_cache_has_all_of_the_pool_that_requests_leave(llama, tmp_path):
    talk = talk_on(llama, tmp_path, pool=MemorySettings(2 << 20))
    pool = talk.rig.runtime.pool
    turns = [talk.run(talk.rig.prompt(system=f"{number} is the number."), FULL) for number in range(8)]
    assert pool.free <= 2
    kept = [talk.rig.runtime.planner.plan(follow_up(turn), FULL).known.tokens for turn in turns]
    assert kept == sorted(kept)
    assert sum(kept) > 0.7 * 64 * pool.blocks
    with BlockTable(pool) as cache:
        cache.reserve(0, 64 * pool.blocks)


def test_of_a_turn_that_is_larger_than_the_cache_the_start_is_kept(llama, tmp_path):
    block = Rig(llama, tmp_path).runtime.pool.config.block_bytes
    talk = talk_on(llama, tmp_path, pool=MemorySettings(32 << 20, prefix_cache_size=3 * block))
    assert talk.run(follow_up(talk.run(talk.rig.prompt(), FULL)), FULL).report.cached_tokens == 3 * 64


@pytest.mark.parametrize("unblended", [False, True])
def test_a_prompt_that_was_not_blended_is_decoded_densely_unless_the_profile_says_so(llama, tmp_path, unblended):
    talk = talk_on(llama, tmp_path, sparse=SparseSettings(min_tokens=0, unblended=unblended))
    assert talk.run(talk.rig.prompt([]), AUTO).sparse == unblended
    assert talk.run(talk.rig.prompt(), AUTO).sparse


def test_an_int8_pool_is_never_exact(llama, tmp_path):
    talk = talk_on(llama, tmp_path, pool=MemorySettings(32 << 20, int8_pool=True))
    assert not talk.run(talk.rig.prompt(), FULL).report.exact
    *_, last = conversation(talk, AUTO, [DOCUMENTS[:1], DOCUMENTS[1:2], DOCUMENTS[2:3]])
    assert last.logits.isfinite().all()
