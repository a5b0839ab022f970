"""Ranks the layers that the digest probe could score in."""

import math
from dataclasses import replace

from torch import Tensor

from blender.evaluation.reference import Reference
from blender.kvcache.block_table import BlockTable
from blender.kvcache.prefix_cache import PrefixMatch
from blender.method.prefill import Blender
from blender.method.probe import probe_digests
from blender.method.selectors import Digest, best_tokens
from blender.prompt import Prompt


def layer_merits(blender: Blender, prompt: Prompt, reference: Reference) -> Tensor:
    """[layers]: the share of the answer's attention that falls on each layer's best-scored tenth of the context.

    The answer is the model's own, so no labels are needed.
    """
    layers = tuple(range(blender.model.geometry.layers))
    lookups = blender.look_up(prompt)
    answered = replace(prompt, tokens=(*prompt.tokens, *reference.answer[:-1]))
    with BlockTable(blender.pool) as cache:
        cache.reserve(0, len(answered.tokens))
        with blender.open_context(answered, lookups, Digest(layers), PrefixMatch(cache)) as context:
            wanted = (blender.selector("full-view", answered).score(context) * context.stored)[: len(prompt.tokens)]
        with blender.open_context(prompt, lookups, Digest(layers), PrefixMatch(cache)) as context:
            tenth, by_layer = math.ceil(int(context.stored.sum()) / 10), probe_digests(context, layers)
            found = [wanted[best_tokens(scores, context.stored, tenth)].sum() for scores in by_layer]
    return wanted.new_tensor(found) / wanted.sum()
