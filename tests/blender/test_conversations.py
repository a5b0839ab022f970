"""Random conversations, against a plain prefix cache and against stock transformers."""

import random
from collections import OrderedDict
from functools import partial

import pytest
import torch

from blender.runner import PrefillRows
from blender.settings import BlendSettings, MemorySettings
from blender.work import finish
from service.prompts.layout import Finding
from service.prompts.matching import Matcher
from service.prompts.messages import Message
from storage.catalog.catalog import Catalog, SegmentRow
from storage.keys import place_of
from tests.support import tiny
from tests.support.conversations import Talk, always_blend, next_messages
from tests.support.engines import ask, blocks, run
from tests.support.rig import DOCUMENTS, Rig, stock_pass

pytestmark = pytest.mark.usefixtures("small_gains_count")


class PlainCache:
    """Blocks by all the tokens up to their end. The least lately used goes first, and of one sequence the last."""

    def __init__(self, blocks):
        self.blocks, self.held = blocks, OrderedDict()

    def computed(self, tokens):
        ends = range(64, len(tokens), 64)
        return len(tokens) - next((end - 64 for end in ends if tokens[:end] not in self.held), len(ends) * 64)

    def add(self, tokens):
        for end in reversed(range(64, len(tokens) + 64, 64)):
            self.held[tokens[:end]] = None
            self.held.move_to_end(tokens[:end])
        while len(self.held) > self.blocks:
            self.held.popitem(last=False)


@pytest.mark.parametrize("blocks", [14, 400])
@pytest.mark.parametrize("mode", ["auto", "full"])
@pytest.mark.parametrize(
    ("variant", "seed"),
    [("gemma2", 3), *(pytest.param("llama", n, marks=pytest.mark.slow) for n in range(3))],
)
def test_a_turn_costs_only_what_its_question_needs_more_than_with_a_plain_prefix_cache(
    model_folder, variant, seed, mode, blocks, tmp_path, monkeypatch
):
    folder, chance, catalog = model_folder(variant), random.Random(seed), Catalog(tmp_path)
    config = Rig(folder, tmp_path).runtime.pool.config
    size = blocks * len(config.groups) * config.block_bytes
    rig = Rig(folder, tmp_path, pool=MemorySettings(64 << 20, prefix_cache_size=size))
    for document, key in zip(DOCUMENTS, rig.store(), strict=True):
        catalog.put("default", "c", [(document, [SegmentRow(document.body, 1, key)])])
    always_blend(rig)
    talk = Talk(
        rig, Finding(Matcher(partial(catalog.passages.anchored, [place_of("default")]), rig.model.tokenizer.count))
    )
    rows, attend = [], PrefillRows.attend  # which a probe does not call
    monkeypatch.setattr(
        PrefillRows,
        "attend",
        lambda own, layer, *rest: rows.extend(() if layer else own.positions) or attend(own, layer, *rest),
    )
    plain, earlier, kinds = PlainCache(blocks), [], set()
    for _ in range(30):
        rows.clear()
        turn = talk.chat(messages := next_messages(chance, earlier), BlendSettings(mode), chance.randint(1, 30))
        assert turn.computed <= plain.computed(turn.prompt.tokens) + 64 + len(turn.prompt.needs.positions)
        assert turn.computed == len(rows)
        if turn.report.exact:
            expected = stock_pass(tiny.load_stock(folder), turn.prompt.tokens)[0].logits[0, -1]
            torch.testing.assert_close(turn.logits, expected, atol=2e-4, rtol=0)
        kinds.add(turn.report.exact)
        plain.add((*turn.prompt.tokens, *turn.answer[:-1]))
        if "where it now stands" in turn.report.reason:  # such KV takes room twice, and serves only its conversation
            plain.held.clear()
        earlier.append([*messages, Message("assistant", talk.decode(turn.answer))])
        talk.idle(chance.choice([0, 0, 5, 99]))
    assert kinds == {True, mode == "full"}
    talk.close()


@pytest.mark.parametrize("pool_blocks", [400, 14])
def test_a_later_top_up_does_not_change_a_running_answer(llama, tmp_path, pool_blocks):
    def logits(*later):
        rig = Rig(llama, tmp_path, pool=blocks(Rig(llama, tmp_path), pool_blocks))
        rig.store()
        always_blend(rig)
        questions = [ask(rig.prompt(question=text), BlendSettings(ratio=0.2), 12) for text in ("Why?", *later)]
        run(rig, *questions)
        assert all(one.listener.report.recomputed_tokens for one in questions)
        return torch.stack(questions[0].listener.logits[0])

    torch.testing.assert_close(logits("How many cars fit on the largest ferry?"), logits(), atol=2e-4, rtol=0)


@pytest.mark.parametrize("later", [BlendSettings(ratio=0.2), BlendSettings("full")])
def test_a_pre_empted_answer_resumes_on_the_kv_that_it_had(llama, tmp_path, later):
    rig, settings = Rig(llama, tmp_path), BlendSettings(ratio=0.2)
    rig.store()
    always_blend(rig)
    first = finish(rig.runtime.prefiller.prefill(prompt := rig.prompt(question="Why?"), settings))
    rig.runtime.prefixes.keep(prompt.scope, prompt.tokens, first.cache, first.provenance, settings)
    Talk(rig).run(rig.prompt(), later)
    again = finish(rig.runtime.prefiller.prefill(prompt, settings, replay=first.provenance))
    torch.testing.assert_close(again.logits, first.logits, atol=2e-4, rtol=0)
