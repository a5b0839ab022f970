"""The work that a blend may leave out. Digests are checked against stock transformers under the same masks."""

from contextlib import ExitStack
from dataclasses import replace

import pytest
import torch

from blender.kvcache.segment_keys import Recipe
from blender.method.digests import NEAR_TOKENS
from blender.prompt import Needs
from blender.settings import BlendSettings
from blender.specs import BLOCK_TOKENS
from storage.document import Document
from tests.support import tiny
from tests.support.rig import DOCUMENTS, TARGETS, Rig, snapshot, stock_pass

NOTES = [Document(f"Note {word}: the ferry leaves at {hour}") for hour, word in enumerate("abcdefghij")]


def change(rig, **fields):
    rig.runtime.adopt(rig.runtime.planner.profile.model_copy(update=fields))


def blend(rig, prompt, ratio):
    change(rig, ratios={"leading": {1: ratio}})
    return rig.prefill(prompt, BlendSettings("blend", selector="leading"))


def recomputed(prompt, report):
    return [span.positions[n] for span, own in zip(prompt.spans, report.spans, strict=True) for n in own.recomputed]


def in_digests(rig, prompt, layer):
    digests = [(span, rig.compute(span.segment, Recipe()).digest_tokens[layer]) for span in prompt.spans]
    return [span.matched[index] for span, digest in digests for index in digest.tolist()]


def stock_with_masks(stock, prompt, stale_kv, rows, masks):
    """Each layer has its own mask, and all tokens but the `rows` keep their stale KV."""

    class Cache:
        def update(self, keys, values, layer, **_):
            kv = stale_kv[layer].clone()
            kv[0][:, rows], kv[1][:, rows] = keys[0][:, rows], values[0][:, rows]
            return kv[:1], kv[1:]

    def give(mask):
        bias = torch.zeros(mask.shape).masked_fill(~mask, -torch.inf)[None, None]
        return lambda _, args, kwargs: (args, kwargs | {"attention_mask": bias, "cache": Cache()})

    with ExitStack() as hooks:
        for layer, mask in zip(stock.model.layers, masks, strict=True):
            hooks.enter_context(layer.self_attn.register_forward_pre_hook(give(mask), with_kwargs=True))
        return stock(torch.tensor([prompt.tokens]), use_cache=False).logits[0, -1]


@pytest.mark.parametrize("target", TARGETS)
def test_recomputed_tokens_see_the_start_their_neighbours_each_other_and_the_digests(llama, tmp_path, target):
    rig = Rig(llama, tmp_path, target, shift=False, first_digest_layer=1)
    rig.store()
    prompt = rig.prompt()
    length = len(prompt.tokens)
    stale_kv = snapshot(blend(rig, prompt, 0).cache, length)
    prefill = blend(rig, prompt, 0.02)

    stored = {at for span in prompt.spans for at in span.matched}
    rows = sorted(set(range(prompt.prefix, length)) - stored | set(recomputed(prompt, prefill.report)))
    masks = []
    for layer in range(len(stale_kv)):
        seen = {*range(BLOCK_TOKENS), *range(prompt.prefix), *in_digests(rig, prompt, layer)}
        seen |= {at for row in rows for at in range(row - NEAR_TOKENS, row + 1)}
        mask = torch.ones(length, length, dtype=torch.bool).tril()
        if layer:
            mask[: max(stored) + 1, sorted(stored - seen)] = False
        masks.append(mask)
    expected = stock_with_masks(tiny.load_stock(llama), prompt, stale_kv, rows, masks)
    torch.testing.assert_close(prefill.logits[0], expected, atol=1e-4, rtol=0)

    change(rig, first_digest_layer=None)
    dense = blend(rig, prompt, 0.02)
    assert (dense.logits[0] - expected).abs().max() > 1e-3


@pytest.mark.parametrize("variant", tiny.VARIANTS)
def test_digests_of_everything_change_nothing_in_any_family(model_folder, tmp_path, variant):
    rig = Rig(model_folder(variant), tmp_path, recipe=Recipe(lead_in="", digest_share=1.0))
    rig.store()
    dense = blend(rig, rig.prompt(), 0.3).logits
    change(rig, first_digest_layer=0)
    torch.testing.assert_close(blend(rig, rig.prompt(), 0.3).logits, dense, atol=2e-4, rtol=0)


@pytest.mark.parametrize("target", TARGETS)
def test_separators_take_a_neighbours_values_at_their_own_positions(llama, tmp_path, target):
    rig = Rig(llama, tmp_path, target, share_separators=True)
    rig.store(NOTES)
    prompt = rig.prompt(NOTES)
    length = len(prompt.tokens)
    prefill = blend(rig, prompt, 0)
    kv = snapshot(prefill.cache, length)

    values = [kv[-1, 1, :, span.positions.stop] for span in prompt.spans[:-1]]
    sources = [next(n for n, other in enumerate(values) if torch.equal(own, other)) for own in values]
    assert sources == [0, 0, 0, 0, 4, 4, 4, 4, 8]
    # The first layer's KV depends on a token and its position alone.
    torch.testing.assert_close(kv[0], stock_pass(tiny.load_stock(llama), prompt.tokens)[1][0], atol=1e-4, rtol=0)
    gap = prompt.spans[1].positions.start - prompt.spans[0].positions.stop
    assert prefill.report.cached_tokens == prefill.report.context_tokens + 6 * gap


def test_separators_beside_recomputed_passages_keep_their_own_kv(llama, tmp_path):
    rig = Rig(llama, tmp_path, share_separators=True, first_digest_layer=0)
    rig.store()
    prompt = rig.prompt(DOCUMENTS * 2)
    prefill = blend(rig, prompt, 0.999)
    assert prefill.report.cached_tokens == prefill.report.reused_tokens == 1


@pytest.mark.parametrize("target", TARGETS)
def test_recomputed_tokens_keep_their_stored_kv_past_the_profiles_layers(llama, tmp_path, target):
    rig = Rig(llama, tmp_path, target, shift=False)
    rig.store()
    prompt = rig.prompt()

    def stored_tokens_kv(ratio):
        kv = snapshot(blend(rig, prompt, ratio).cache, len(prompt.tokens))
        return kv[:, :, :, [at for span in prompt.spans for at in span.matched]]

    stored, in_every_layer = stored_tokens_kv(0), stored_tokens_kv(0.3)
    change(rig, recompute_layers=2)
    torch.testing.assert_close(stored_tokens_kv(0.3), torch.cat([in_every_layer[:2], stored[2:]]))
    assert not torch.allclose(stored[2:], in_every_layer[2:], atol=1e-3)


@pytest.mark.parametrize("settings", [BlendSettings("blend", 0.5), BlendSettings("blend", added=0.1)])
def test_a_requests_own_ratio_and_one_that_audits_raised_take_no_shortcut(llama, tmp_path, settings):
    rig = Rig(llama, tmp_path, shift=False)
    rig.store()
    expected = rig.prefill(rig.prompt(), settings).logits
    change(rig, share_separators=True, first_digest_layer=0, recompute_layers=1)
    torch.testing.assert_close(rig.prefill(rig.prompt(), settings).logits, expected, atol=1e-4, rtol=0)
    assert not torch.allclose(rig.prefill(rig.prompt(), BlendSettings("blend")).logits, expected, atol=1e-2)


def test_a_question_that_needs_several_passages_has_them_see_everything_in_every_layer(llama, tmp_path):
    rig = Rig(llama, tmp_path, shift=False)
    rig.store()
    prompt = rig.prompt()
    joining = replace(prompt, needs=Needs((prompt.spans[0].positions[:9], prompt.spans[2].positions[:9])))
    expected = rig.prefill(joining, BlendSettings("blend")).logits
    change(rig, first_digest_layer=0, recompute_layers=1)
    torch.testing.assert_close(rig.prefill(joining, BlendSettings("blend")).logits, expected, atol=1e-4, rtol=0)
