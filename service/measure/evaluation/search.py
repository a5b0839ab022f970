"""Calibration's search for remedies: each step tries settings on the questions, and keeps the best in the profile."""

import logging
import math
import statistics
from collections.abc import Mapping, Sequence
from functools import partial

from blender.evaluation import metrics
from blender.evaluation.layers import layer_merits
from blender.evaluation.reference import ANSWER_TOKENS
from blender.evaluation.trial import Case, precompute_all
from blender.method.probe import seeing_layers
from blender.profile import Correction, Edges, Profile
from blender.prompt import Prompt
from blender.settings import BlendSettings, SelectorName
from service.measure.evaluation.groups import SPOT_CHECKS, Group, ordinary, stored_tokens
from service.measure.evaluation.laboratory import Laboratory
from service.progress import progress, progress_bar

_SCORING_LAYERS = 3
_INT8_SHARE_OF_BUDGET = 1 / 3
_REMEDY_QUESTIONS = 32
_REMEDY_RATIO = 0.06
_EDGES = (Edges(end=2), Edges(start=4, end=2))
_PROBE_DEPTHS = (3 / 4, 5 / 8)
_NOISE = 1e-3  # KL below this is the arithmetic's
_USUAL_RATIOS = 4  # how many the search tries for a group
_USUAL_SHARE = 0.15  # of a full prefill, what a trial of the search costs on average

log = logging.getLogger(__name__)


def _spread(cases: Sequence[Case], count: int) -> list[Case]:
    count = min(count, len(cases))
    return [cases[number * len(cases) // count] for number in range(count)]


def _is_clearly_lower(kls: Sequence[float], others: Sequence[float]) -> bool:
    """By more than a standard error, question by question. KL has a long tail, so its logarithms are compared."""
    gains = [math.log((abs(other) + _NOISE) / (abs(kl) + _NOISE)) for kl, other in zip(kls, others, strict=True)]
    return statistics.fmean(gains) > metrics.standard_error(gains)


class ProfileSearch:
    def __init__(self, laboratory: Laboratory, profile: Profile, groups: Sequence[Group], budget: float) -> None:
        self._laboratory, self._groups, self._budget = laboratory, groups, budget
        self._ordinary = ordinary(groups)
        self.runtime = laboratory.runtime(profile)

    def expected_seconds(self, fitted: Sequence[Prompt], selectors: int) -> float:
        """For a first run, from the rates that were measured at the start. Without `fitted`, of the ratios alone."""
        rates, cases = self.runtime.planner.rates, [case for group in self._groups for case in group.cases]

        def prefill(tokens: float) -> float:
            return rates.compute_seconds(tokens, tokens / 2)

        contexts = {case.prompt.context for case in cases}
        segments = {span.segment for prompt in (*fitted, *(case.prompt for case in cases)) for span in prompt.spans}
        once = sum(prefill(len(tokens)) for tokens in (*segments, *contexts, *(prompt.tokens for prompt in fitted)))
        answers = len(cases) * ANSWER_TOKENS * rates.pass_seconds / 2
        trials = _USUAL_RATIOS * selectors * sum(prefill(stored_tokens(case)) for case in cases)
        longest = max(group.tokens for group in self._groups)
        trials += bool(fitted) * (4 + len(_EDGES)) * min(_REMEDY_QUESTIONS, len(cases)) * prefill(longest)
        return once + answers + _USUAL_SHARE * trials

    def prepare(self) -> None:
        for group in self._groups:
            self._laboratory.prepare(group.cases, group.name)
        self._laboratory.references.release()
        for group in self._groups:
            for case in progress(group.cases, f"{group.name}: precompute"):
                precompute_all(self.runtime, case.prompt)

    def _set(self, **fields: object) -> None:
        self.runtime.planner.profile = self.runtime.planner.profile.model_copy(update=fields)

    def decide_int8(self, *, forced: bool) -> None:
        shortest = min(self._ordinary, key=lambda group: group.tokens)
        is_accurate = partial(self._is_accurate, _spread(shortest.cases, SPOT_CHECKS))
        self._set(int8_attention=self.runtime.planner.profile.int8)
        if self.runtime.planner.profile.int8 and not is_accurate():
            self._set(int8_attention=False)
            self._set(int8=forced or is_accurate())

    def choose_remedies(self, correction: Correction, selector: SelectorName) -> None:
        """A remedy is kept if it clearly lowers KL."""
        self._set(shift=False)
        best = self._spot_check("no remedy", selector)
        remedies: Mapping[str, Mapping[str, object]] = {
            "the correction": {"correction": correction},
            **{f"the first {edges.start} and last {edges.end} tokens": {"edges": edges} for edges in _EDGES},
            "the shift": {"shift": True},
        }
        for name, fields in remedies.items():
            before = self.runtime.planner.profile
            self._set(**fields)
            if _is_clearly_lower(found := self._spot_check(f"with {name}", selector), best):
                log.info("Keeping %s.", name)
                best = found
            else:
                self.runtime.planner.profile = before

    def shorten_probe(self) -> None:
        """The probe leaves out its last layers, unless that clearly raises KL."""
        whole = self._spot_check("probing in every layer", "full-view")
        for depth in _PROBE_DEPTHS:
            before, layers = self.runtime.planner.profile, math.ceil(self.runtime.model.geometry.layers * depth)
            self._set(probe_layers=layers)
            if _is_clearly_lower(whole, self._spot_check(f"probing in {layers} layers", "full-view")):
                self.runtime.planner.profile = before
                return

    def _spot_check(self, label: str, selector: SelectorName) -> list[float]:
        """KL at one low ratio, on some of the longest prompts."""
        longest = max(group.length_class for group in self._ordinary)
        cases = [case for group in self._ordinary if group.length_class == longest for case in group.cases]
        kls = self._kls(label, _spread(cases, _REMEDY_QUESTIONS), BlendSettings("blend", _REMEDY_RATIO, selector))
        log.info("At ratio %s, %s: KL %.4f", _REMEDY_RATIO, label, statistics.fmean(kls))
        return kls

    def rank_layers(self) -> None:
        laboratory, geometry = self._laboratory, self.runtime.model.geometry
        prompts = [case.prompt for group in self._ordinary for case in _spread(group.cases, SPOT_CHECKS)]
        merits = [
            layer_merits(self.runtime, p, laboratory.references.get(p)).tolist() for p in progress(prompts, "layers")
        ]
        means = [statistics.fmean(column) for column in zip(*merits, strict=True)]
        ranking = sorted(seeing_layers(geometry, geometry.max_model_len), key=lambda layer: -means[layer])
        log.info("Layers, best first: %s", ranking)
        self._set(scoring_layers=tuple(sorted(ranking[:_SCORING_LAYERS])))

    def _is_accurate(self, cases: Sequence[Case]) -> bool:
        """Recomputing nearly everything leaves int8's own error."""
        kls = self._kls("int8", cases, BlendSettings("blend", 0.95, "full-view"))
        log.info("In int8: KL %.4f", statistics.fmean(kls))
        return statistics.fmean(kls) + metrics.standard_error(kls) <= self._budget * _INT8_SHARE_OF_BUDGET

    def _kls(self, label: str, cases: Sequence[Case], settings: BlendSettings) -> list[float]:
        with progress_bar(label, len(cases), "questions") as advance:
            trials = self._laboratory.trials.get(self.runtime, cases, settings, with_answer=False, advance=advance)
        return [trial.kl for trial in trials]
