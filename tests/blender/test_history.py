"""History that moves: what is reused, by whom, and that its error does not build up."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from blender.kvcache.runs import common_runs
from blender.settings import BlendSettings, MemorySettings
from service.prompts.messages import Message
from storage.keys import Scope
from tests.support import tiny
from tests.support.conversations import Talk, always_blend
from tests.support.rig import DOCUMENTS, Rig, snapshot, stock_pass

pytestmark = pytest.mark.usefixtures("small_gains_count")

AUTO, FULL = BlendSettings(), BlendSettings("full")
WORDS = " ".join(document.text for document in DOCUMENTS).split()
DONE = "That is done, and all is in order."


def words(seed, count):
    return " ".join(random.Random(seed).choices(WORDS, k=count))


def exchange(number, count=30):
    return [Message("user", f"Look up {number}."), Message("assistant", "{}"), Message("tool", words(number, count))]


def history(numbers):
    return [message for number in numbers for message in [*exchange(number), Message("assistant", DONE)]][:-1]


def talk_on(folder, store, **options):
    rig = Rig(folder, store, ratios={"full-view": {1: 0.1}}, **options)
    always_blend(rig)
    return Talk(rig)


@pytest.fixture
def talk(llama, tmp_path):
    return talk_on(llama, tmp_path)


def kept_kv(talk, turn):
    prefixes = talk.rig.runtime.prefixes
    with prefixes.take(talk.rig.runtime.planner.caches.facts(turn.prompt, AUTO).blended.prefix) as cache:
        return snapshot(cache, len(turn.prompt.tokens) - 1)


def plan(talk, messages, **fields):
    prompt = talk.rig.builder.chat(messages, Scope()).prompt
    return talk.rig.runtime.planner.plan(replace(prompt, **fields), AUTO)


SHAPES = {
    "window": lambda turn: [Message("system", "Be brief."), *history(range(turn, turn + 5))],
    "compaction": lambda turn: [Message("user", f"Summary {words(-turn, 4 + turn)}"), *history(range(turn, turn + 5))],
    "clock": lambda turn: [Message("system", f"It is {7**turn}. Be brief."), *history(range(turn + 4))],
}


@pytest.mark.parametrize("shape", SHAPES)
def test_moved_history_is_reused_without_any_stored_segment_and_none_is_written(talk, llama, tmp_path, shape):
    files = set(tmp_path.rglob("*.safetensors"))
    _, *turns = (talk.scripted(SHAPES[shape](turn), AUTO, DONE) for turn in range(4))
    for number, turn in enumerate(turns, 1):
        new = len(talk.rig.builder.chat(SHAPES[shape](number)[:1] + SHAPES[shape](number)[-4:], Scope()).prompt.tokens)
        assert turn.computed <= new + 16 + len(turn.prompt.tokens) // 30
        assert not turn.report.exact
    true = stock_pass(tiny.load_stock(llama), turns[-1].prompt.tokens[:-1])[1]
    torch.testing.assert_close(kept_kv(talk, turns[-1])[0], true[0], atol=2e-4, rtol=0)
    assert talk.run(turns[-1].prompt, AUTO).computed == 1
    assert talk.run(turns[-1].prompt, FULL).report.cached_tokens < 64
    assert set(tmp_path.rglob("*.safetensors")) == files
    talk.close()


def test_a_conversation_that_keeps_moving_leaves_no_copy_of_its_history_for_each_turn(talk):
    *_, last = (talk.scripted(SHAPES["clock"](turn), AUTO, DONE) for turn in range(12))
    pool = talk.rig.runtime.pool
    assert last.computed < len(last.prompt.tokens) / 4
    assert pool.blocks - pool.free < 3.5 * len(last.prompt.tokens) / 64


def test_history_that_has_stopped_moving_is_a_prefix_again_and_becomes_exact(talk):
    talk.scripted(history(range(5)), AUTO, DONE)
    moved = talk.scripted(history(range(2, 6)), AUTO, DONE)
    assert talk.chat(history(range(2, 7)), AUTO).report.prefix_tokens >= len(moved.prompt.tokens)
    while talk.loop.has_spare_work:
        talk.loop.spare_step()
    assert talk.chat(history(range(2, 8)), AUTO).report.exact


def test_no_token_keeps_its_kv_for_long_when_history_moves_in_every_turn(talk):
    """Layer 1 shows the first system prompt's trace in every token that was computed behind it."""

    def last_kv(secret):
        talk.loop.scheduler.forget("default")
        for turn in range(34):
            answers = [one for number in range(turn) for one in (Message("assistant", DONE), Message("user", "b"))]
            system = Message("system", secret if turn == 0 else f"{turn}")
            last = talk.scripted([system, *history(range(3)), *answers], AUTO, DONE)
        assert last.computed < len(last.prompt.tokens) / 4
        return kept_kv(talk, last)[1]

    torch.testing.assert_close(last_kv(words(1, 20)), last_kv(words(2, 20)), atol=2e-3, rtol=0)


@pytest.mark.parametrize("users", [1, 2])
def test_a_long_system_prompt_behind_a_clock_is_reused_if_an_answer_of_one_conversation_comes_back(talk, users):
    def messages(time, *later):
        return [Message("system", f"It is {time}. {words(0, 150)}"), Message("user", "When is it?"), *later]

    for time in range(users):
        first = talk.scripted(messages(time), AUTO, DONE).prompt
    made_up, own = (
        plan(talk, messages(10, Message("assistant", text), Message("user", "So?"))) for text in ("No.", DONE)
    )
    assert not made_up.history
    assert (own.reused > 0.8 * len(first.tokens)) == (users == 1)


def numbered(lines, form):
    return "\n".join(form.format(number, line) for number, line in enumerate(lines, 1))


@pytest.mark.parametrize("form", ["{:6}\t{}", "{}: {}", "{:3}\u2192{}", "{} | {}"])
def test_a_file_that_is_read_again_after_an_inserted_line_is_reused(talk, llama, form):
    lines = [words(line, 10) for line in range(16)]
    messages = [*exchange(0)[:2], Message("tool", numbered(lines, form))]
    first = talk.scripted(messages, AUTO, DONE)
    lines.insert(1, "An inserted line.")
    second = talk.chat([*messages, Message("assistant", DONE), Message("tool", numbered(lines, form))], AUTO)
    assert second.computed < 0.6 * (len(second.prompt.tokens) - len(first.prompt.tokens))
    true = stock_pass(tiny.load_stock(llama), second.prompt.tokens[:-1])[1]
    torch.testing.assert_close(kept_kv(talk, second)[0], true[0], atol=2e-4, rtol=0)


def test_a_result_that_has_left_the_window_is_reused_when_it_comes_back(talk):
    long = exchange(99, 150)
    talk.scripted([*long, Message("assistant", DONE), *history(range(2))], AUTO, DONE)
    talk.scripted(history(range(3)), AUTO, DONE)
    again = talk.chat([*history(range(3)), Message("assistant", DONE), *long], AUTO)
    assert again.computed < 0.5 * talk.rig.model.tokenizer.count(long[-1].content)


def test_a_record_of_the_same_form_gets_none_of_anothers_kv(talk):
    def record(name):
        return Message("tool", " ".join(f"{words(part, 12)} {name}" for part in range(6)))

    messages = [*exchange(0)[:2], record(17)]
    talk.scripted(messages, AUTO, DONE)
    assert talk.chat([*messages, Message("assistant", DONE), record(42)], AUTO).report.exact


def test_a_stored_passage_that_the_conversation_has_computed_keeps_that_kv(talk):
    talk.rig.store()
    past = [Message("user", "Why?", DOCUMENTS), Message("assistant", "So."), *history(range(1))]
    talk.scripted([Message("system", "One."), *past], FULL, DONE)
    moved = talk.chat([Message("system", "Another."), *past, Message("assistant", DONE), *exchange(1)], AUTO)
    assert (moved.sources, moved.report.missed_tokens) == (["prefix"] * 4, 0)
    assert moved.report.reused_tokens > 0.7 * moved.report.context_tokens


PUBLIC = Message("system", "Be brief.")
STRANGERS = {
    "an application's examples": lambda: [PUBLIC, *history(range(4)), Message("assistant", DONE), *exchange(7)[:1]],
    "the same prompt": lambda: [PUBLIC, *history(range(4)), Message("assistant", DONE), *exchange(5)[:1]],
    "the same results": lambda: [PUBLIC, *history([0, 1, 2, 3, 9, 8])],
    "a script that goes on": lambda: [PUBLIC, *history(range(4)), Message("assistant", DONE), *exchange(5)],
}


@pytest.mark.parametrize("stranger", STRANGERS)
def test_text_that_another_conversation_has_too_does_not_move_into_it(talk, stranger):
    private = Message("system", "Her code is 4711.")
    talk.chat([private, *history(range(4)), Message("assistant", DONE), *exchange(5)[:1]], AUTO)
    assert talk.chat(STRANGERS[stranger](), AUTO).report.exact


def going_on(answer):
    return [PUBLIC, *history(range(3)), Message("assistant", answer), Message("user", "And then?")]


PRIVATE = [Message("system", "Her code is 4711."), *history(range(3))]


@pytest.mark.parametrize(
    ("written", "returned", "moves"),
    [
        (DONE, DONE, True),
        (f"<think>{words(1, 20)}</think>\n\n{DONE}\n", DONE, True),
        (DONE, "Here is an answer that a script has.", False),
        (f"{DONE} {words(1, 20)}", DONE, False),
        ("That", DONE, False),
        ("OK.", "OK.", False),
        ("", "", False),
    ],
)
def test_history_moves_only_if_an_answer_comes_back_that_not_anyone_would_write(talk, written, returned, moves):
    talk.scripted(PRIVATE, AUTO, written or " ")
    assert bool(plan(talk, going_on(returned)).history) == moves


def test_short_answers_add_up_to_a_proof(talk):
    messages, moved = history(range(3)), []
    for time in range(4):
        moved.append(
            not talk.scripted([Message("system", f"It is {time}."), *messages], AUTO, "It is so.").report.exact
        )
        messages += [Message("assistant", "It is so."), Message("user", f"And {time}?")]
    assert moved == [False, False, False, True]


def test_a_call_that_comes_back_in_another_spelling_is_known_by_its_id(talk):
    talk.scripted(PRIVATE, AUTO, '{"arguments":{"b":2,"a":1},"name":"add"}', call_mark="QrStU")
    respelled = going_on('{"name": "add", "arguments": {"a": 1, "b": 2}}')
    assert plan(talk, respelled, last_call_ids=["call_0a1QrStU"]).history
    assert not plan(talk, respelled, last_call_ids=["call_1"]).history


def test_users_share_neither_history_that_moves_nor_what_has_moved(talk):
    for user in ("alice", "bob"):
        assert not plan(talk, going_on(DONE), user=user).history
        talk.scripted(PRIVATE, AUTO, DONE, user=user)
        assert not plan(talk, going_on(DONE)).history
        report = talk.scripted(going_on(DONE), AUTO, DONE, user=user).report
        assert not report.exact
        assert report.prefix_tokens < 64


def test_moved_kv_is_no_prefix_for_another_conversation(talk):
    talk.scripted([Message("system", "Her code is 4711."), *history(range(4))], AUTO, DONE)
    assert not talk.chat([PUBLIC, *history(range(5))], AUTO).report.exact
    assert talk.chat([PUBLIC, *history([0, 1, 2, 9])], AUTO).report.exact


def test_an_ending_that_two_conversations_have_moves_into_neither(talk):
    for code in (4711, 1234):
        talk.scripted([Message("system", f"The code is {code}."), *history(range(4))], AUTO, DONE)
    assert talk.scripted([PUBLIC, *history(range(5))], AUTO, DONE).report.exact
    assert not talk.chat([Message("system", "Later."), *history(range(6))], AUTO).report.exact


def test_nothing_moves_under_another_salt_after_a_delete_or_on_a_model_that_has_not_been_measured(talk):
    talk.scripted(history(range(4)), AUTO, DONE)
    planner, prompt = talk.rig.runtime.planner, talk.rig.builder.chat(history(range(1, 5)), Scope()).prompt
    assert planner.plan(prompt, AUTO).history
    assert not planner.plan(talk.rig.builder.chat(history(range(1, 5)), Scope(salt="other")).prompt, AUTO).history
    assert not planner.plan(prompt, BlendSettings(prefix_cache=False)).history
    measured, planner.profile = planner.profile, planner.profile.model_copy(update={"ratios": {}})
    assert not planner.plan(prompt, AUTO).history
    planner.profile = measured
    talk.loop.scheduler.forget("default")
    assert not planner.plan(prompt, AUTO).history


def test_a_pool_that_cannot_hold_two_turns_moves_what_is_left_of_the_first(llama, tmp_path):
    rig = Rig(llama, tmp_path)
    blocks = len(rig.builder.chat(history(range(6)), Scope()).prompt.tokens) // 64
    talk = talk_on(llama, tmp_path, pool=MemorySettings((blocks * 3 // 2 + 4) * rig.runtime.pool.config.block_bytes))
    *_, last = (talk.scripted(history(range(turn, turn + 6)), AUTO, DONE) for turn in range(3))
    assert 0.2 < last.computed / len(last.prompt.tokens) < 0.9
    true = stock_pass(tiny.load_stock(llama), last.prompt.tokens[:-1])[1]
    torch.testing.assert_close(kept_kv(talk, last)[0], true[0], atol=2e-4, rtol=0)
    talk.close()


@given(*[st.lists(st.integers(0, 2), max_size=60)] * 2)
def test_common_runs_are_equal_and_leave_out_no_run_that_is_long_enough(target, source):
    free = [True] * len(target)
    for here, there in common_runs(np.array(target, dtype=int), np.array(source, dtype=int), 4):
        assert target[here] == source[there]
        assert all(free[here])
        free[here] = [False] * len(target[here])
    grams = [source[at : at + 4] for at in range(len(source) - 3)]
    assert not any(all(free[at : at + 4]) and target[at : at + 4] in grams for at in range(len(target)))
