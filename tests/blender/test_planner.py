"""Plans from facts that are written out, with no model and no cache."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from blender.kvcache.moving import Move
from blender.kvcache.prefix_cache import PrefixMatch, Provenance
from blender.method.costs import Rates
from blender.method.facts import Facts, Start
from blender.method.plan import Reason
from blender.method.planner import make_plan
from blender.profile import Profile
from blender.prompt import Lookup, Needs, Prompt, Span
from blender.settings import BlendPlan, BlendSettings

PASSAGES = [range(20 + 300 * n, 320 + 300 * n) for n in range(10)]
PROMPT = Prompt(tuple(range(3040)), tuple(Span(tuple(at), at, at, range(300)) for at in PASSAGES), 20)
PROFILE = Profile(model="m", fingerprint="f", scoring_layers=(1,), ratios={"passages": {1: 0.06}})
GEOMETRY = SimpleNamespace(is_hybrid=False, layers=32, max_model_len=8192)


def start(tokens, blended=False):
    approximate = Provenance(20, BlendPlan("full-view", 0.06, by_passage=True), np.arange(20, tokens))
    return Start(PrefixMatch(tokens, [], np.zeros((1, 1)), approximate if blended else Provenance()), Move())


def plan(needs=PROMPT.needs, missing=0, exact=20, blended=None, disk=2e9, **settings):
    spans = PROMPT.after(exact).spans
    lookups = [Lookup(span, str(n), "miss" if n < missing else "disk") for n, span in enumerate(spans)]
    sizes = {lookup.key: 4_000_000 for lookup in lookups}
    facts = Facts(start(exact), start(blended, True) if blended else start(exact), lookups, sizes)
    rates = Rates(0.03, 0.001, 0.0002, disk)
    return make_plan(replace(PROMPT, needs=needs), BlendSettings(**settings), facts, GEOMETRY, PROFILE, rates)


def test_a_blend_recomputes_the_needed_passage_and_half_the_profiles_ratio():
    found = plan(Needs((PASSAGES[3],)))
    assert (found.reason, found.recompute.passages, found.recompute.count) == (Reason.QUICKER, (PASSAGES[3],), 390)
    assert (found.reused, found.rows, len(found.hits)) == (2610, 410, 10)


def test_a_question_that_needs_several_passages_gets_250_tokens_beside_them():
    assert plan(Needs((PASSAGES[3], PASSAGES[7]))).recompute.count == 600 + 250


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        ({"mode": "full"}, Reason.ASKED_FOR_FULL),
        ({"missing": 10}, Reason.NOT_STORED),
        ({"missing": 5}, Reason.NO_QUICKER),
        ({"needs": Needs(tuple(PASSAGES), alike=True)}, Reason.TOO_ALIKE),
        ({"selector": "digest"}, Reason.SELECTOR_UNMEASURED),
        ({"mode": "blend", "ratio": 1}, Reason.ASKED_FOR_FULL),
        ({"exact": 3020}, Reason.ALL_IN_PREFIX),
    ],
)
def test_an_exact_plan_reads_nothing_and_says_why(given, reason):
    found = plan(**given)
    assert (found.reason, found.recompute, found.hits, found.preload) == (reason, None, [], [])
    assert found.rows == 3040 - found.known.tokens


def test_all_look_alikes_are_recomputed_without_the_rest_of_the_prompt():
    found = plan(Needs(tuple(PASSAGES[:2]), alike=True))
    assert (found.reason, found.recompute.count) == (Reason.QUICKER, 600 + 360)


def test_only_a_slow_disk_gets_its_segments_preloaded():
    found = plan(disk=1e6)
    assert (found.recompute, len(found.preload)) == (None, 10)


def test_auto_takes_a_blended_prefix_only_if_that_halves_the_work():
    assert plan(blended=3020).known.tokens == 3020
    assert plan(blended=620, missing=10).known.tokens == 20
    assert plan(Needs((PASSAGES[3],), alike=True), blended=3020).known.tokens == 20
