"""Models with recurrent layers: their snapshots and their blends, against stock transformers."""

import random
from dataclasses import replace

import pytest
import torch
import transformers

from blender.kvcache.segment_keys import Recipe
from blender.prompt import Prompt
from blender.settings import BlendSettings, MemorySettings
from service.prompts.messages import Message
from storage.keys import Scope
from tests.support import tiny
from tests.support.conversations import Talk, always_blend, next_messages
from tests.support.engines import FULL, blocks
from tests.support.rig import DOCUMENTS, TARGETS, Rig, snapshot, stock_pass

pytestmark = pytest.mark.usefixtures("small_gains_count")


@pytest.fixture
def hybrid(model_folder):
    return model_folder("qwen3.5")


def check(folder, turn):
    expected = stock_pass(tiny.load_stock(folder), turn.prompt.tokens)[0].logits[0, -1]
    torch.testing.assert_close(turn.logits, expected, atol=2e-4, rtol=0)
    return turn


def test_a_second_turn_computes_only_what_is_new_also_if_the_answer_is_rewritten(hybrid, tmp_path):
    talk = Talk(Rig(hybrid, tmp_path))
    first = talk.run(prompt := talk.rig.prompt(), FULL, 30)
    going_on = check(hybrid, talk.run(replace(prompt, tokens=(*prompt.tokens, *first.answer, 7, 8)), FULL))
    rewritten = replace(prompt, tokens=(*prompt.tokens[: -prompt.header], *range(50, 70)))
    assert (going_on.computed, check(hybrid, talk.run(rewritten, FULL)).computed) == (3, 20)
    assert check(hybrid, talk.run(prompt, FULL)).computed == prompt.header
    other = talk.rig.prompt(question="Why?")
    assert check(hybrid, talk.run(other, FULL)).computed == len(other.tokens) - len(other.context)
    assert talk.run(replace(prompt, scope=Scope(salt="another")), FULL).report.cached_tokens == 0
    talk.close()


def test_a_start_that_two_prompts_have_shared_serves_the_third(hybrid, tmp_path):
    talk = Talk(Rig(hybrid, tmp_path))
    turns = [check(hybrid, talk.run(Prompt((*range(5, 105), *[last] * 9)), FULL)) for last in (200, 201, 202)]
    assert [turn.computed for turn in turns] == [109, 109, 9]


@pytest.mark.parametrize(
    ("variant", "mode", "pool_blocks"),
    [
        *(("qwen3.5", mode, size) for mode, size in (("auto", 400), ("full", 40))),
        *(pytest.param(name, "auto", 40, marks=pytest.mark.slow) for name in tiny.HYBRIDS),
        *(pytest.param(name, "auto", 99, marks=pytest.mark.slow) for name in ("gpt-oss", "granite", "ministral3")),
    ],
)
def test_what_is_called_exact_in_a_random_conversation_is_stocks(model_folder, variant, mode, pool_blocks, tmp_path):
    folder, chance, earlier, kinds = model_folder(variant), random.Random(3), [], set()
    (rig := Rig(folder, tmp_path, pool=blocks(Rig(folder, tmp_path), pool_blocks))).store()
    always_blend(rig)
    talk = Talk(rig)
    for _ in range(24):
        turn = talk.chat(messages := next_messages(chance, earlier), BlendSettings(mode), chance.randint(1, 20))
        kinds.add((check(folder, turn) if turn.report.exact else turn).report.exact)
        earlier.append([*messages, Message("assistant", talk.decode(turn.answer))])
        talk.idle(chance.choice([0, 0, 5, 99]))
    assert kinds == {True, mode == "full"}
    talk.close()


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("selector", ["passages", "digest", "deviation", "leading"])
@pytest.mark.parametrize("variant", tiny.HYBRIDS)
def test_a_blends_recurrent_layers_meet_its_rows_and_its_attention_meets_all(
    model_folder, variant, selector, target, tmp_path
):
    """Stock transformers runs the recomputed tokens, with the KV of the others in its cache."""
    rig, stock = Rig(model_folder(variant), tmp_path, target), tiny.load_stock(model_folder(variant))
    rig.store()
    prefill = rig.prefill(prompt := rig.prompt(), BlendSettings("blend", 0.3, selector))
    is_reused = torch.zeros(len(prompt.tokens), dtype=torch.bool)
    for span, report in zip(prompt.spans, prefill.report.spans, strict=True):
        assert len(report.recomputed) in (0, len(span.matched))
        is_reused[list(span.matched[len(report.recomputed) :])] = True
    reused, rows = is_reused.nonzero()[:, 0], (~is_reused).nonzero()[:, 0]
    assert len(reused) == prefill.report.cached_tokens > 100
    cache = transformers.DynamicCache(config=stock.config)
    for layer, kv in zip(rig.model.geometry.attending, snapshot(prefill.cache, len(prompt.tokens)), strict=True):
        cache.update(*kv[:, None, :, reused], layer)
    is_hidden = torch.cat([reused, rows]) > rows[:, None]
    masks = {"full_attention": torch.where(is_hidden, -torch.inf, 0)[None, None], "linear_attention": None}
    expected = stock(torch.tensor(prompt.tokens)[None, rows], masks, rows[None], cache=cache).logits[0, -1]
    torch.testing.assert_close(prefill.logits[0], expected, atol=2e-4, rtol=0)


def test_a_segments_kv_is_that_behind_the_lead_in_and_no_state_is_stored(hybrid, tmp_path):
    rig = Rig(hybrid, tmp_path, recipe=Recipe(lead_in=DOCUMENTS[3].body))
    rig.store(DOCUMENTS[:1])
    prompt = rig.prompt([DOCUMENTS[3], DOCUMENTS[0]], system=None)
    own, cache = prompt.spans[1].positions, rig.prefill(prompt, BlendSettings("blend", 0)).cache
    expected = stock_pass(tiny.load_stock(hybrid), prompt.tokens)[1]
    torch.testing.assert_close(snapshot(cache, own.stop)[..., own, :], expected[..., own, :], atol=1e-4, rtol=0)
    assert [layer.planes for layer in rig.runtime.segment_keys.shape(1).layers] == [0, 2, 0, 0, 2]


def test_a_blended_conversation_goes_on_from_its_state_and_is_made_exact_in_spare_time(hybrid, tmp_path):
    (rig := Rig(hybrid, tmp_path, pool=MemorySettings(64 << 20))).store()
    always_blend(rig)
    talk, auto = Talk(rig), BlendSettings()
    first = talk.run(prompt := rig.prompt(question="Why?"), auto)
    second = replace(prompt, tokens=(*prompt.tokens, *first.answer, 7, 8))
    turn = talk.run(second, auto)
    assert (first.report.exact, turn.report.exact, turn.computed) == (False, False, 3)
    assert talk.run(rig.prompt(question="Who?"), auto).report.prefix_tokens == prompt.prefix
    while talk.loop.has_spare_work:
        talk.loop.spare_step()
    third = check(hybrid, talk.run(replace(prompt, tokens=(*second.tokens, *turn.answer, 9)), FULL))
    assert third.computed == 2
    talk.close()
