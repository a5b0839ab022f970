"""Ranks the layers that the digest probe could score in."""

import math
from dataclasses import replace

from torch import Tensor

from blender.engine.runtime import Runtime
from blender.kvcache.block_table import BlockTable
from blender.method.probe import DigestProbe
from blender.method.selection import best_tokens
from blender.prompt import Prompt
from blender.work import Work
from service.measure.trials.reference import Reference


def layer_merits(runtime: Runtime, prompt: Prompt, reference: Reference) -> Work[Tensor]:
    """[layers]: the share of the answer's attention that falls on each layer's best-scored tenth of the context.

    The answer is the model's own, so no labels are needed.
    """
    layers = runtime.model.geometry.attending
    lookups = runtime.planner.look_up(prompt)
    answered = replace(prompt, tokens=(*prompt.tokens, *reference.answer[:-1]))
    with BlockTable(runtime.pool) as cache:
        cache.reserve(0, len(answered.tokens))
        with runtime.prefiller.open_context(answered, lookups, cache) as context:
            yield from context.compute_prefix()
            scores = yield from runtime.planner.selector("full-view", answered).score(context)
            wanted = (scores * context.stored)[: len(prompt.tokens)]
        with runtime.prefiller.open_context(prompt, lookups, cache) as context:
            tenth = math.ceil(int(context.stored.sum()) / 10)
            by_layer = yield from DigestProbe(context, layers).run()
            found = [wanted[best_tokens(scores, context.stored, tenth)].sum() for scores in by_layer]
    merits = wanted.new_zeros(runtime.model.geometry.layers)
    merits[list(layers)] = wanted.new_tensor(found) / wanted.sum()
    return merits
