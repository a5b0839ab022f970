"""Calibration's search for remedies: each step tries settings on the questions, and keeps the best in the profile."""

import logging
import math
import statistics
from collections.abc import Mapping, Sequence

from blender.engine.runtime import Runtime
from blender.method.probe import seeing_layers
from blender.profile import Correction
from blender.settings import BlendSettings, SelectorName
from blender.work import Work
from service.measure import metrics
from service.measure.calibration.effort import Effort
from service.measure.calibration.groups import SPOT_CHECKS, Group, ordinary
from service.measure.calibration.layers import layer_merits
from service.measure.calibration.ratios import first_guess, flat_curve
from service.measure.trials.laboratory import Laboratory
from service.measure.trials.trial import Case

_SCORING_LAYERS = 3
_INT8_SHARE_OF_BUDGET = 1 / 3
_PROBE_DEPTHS = (1 / 2, 5 / 8, 3 / 4)
_RECOMPUTE_DEPTH = 0.8
_NOISE = 1e-3  # KL below this is the arithmetic's

log = logging.getLogger(__name__)


def _spread(cases: Sequence[Case], count: int) -> list[Case]:
    count = min(count, len(cases))
    return [cases[number * len(cases) // count] for number in range(count)]


def _is_clearly_lower(kls: Sequence[float], others: Sequence[float]) -> bool:
    """By more than a standard error, question by question. KL has a long tail, so its logarithms are compared."""
    gains = [math.log((abs(other) + _NOISE) / (abs(kl) + _NOISE)) for kl, other in zip(kls, others, strict=True)]
    return statistics.fmean(gains) > metrics.standard_error(gains)


class RemedySearch:
    """It leaves what it finds in the runtime's profile."""

    def __init__(self, laboratory: Laboratory, runtime: Runtime, groups: Sequence[Group], effort: Effort) -> None:
        self._laboratory = laboratory
        self._runtime = runtime
        self._planner = runtime.planner
        self._ordinary = ordinary(groups)
        self._effort = effort
        longest = max(group.length_class for group in self._ordinary)
        self._longest = [group for group in self._ordinary if group.length_class == longest]

    def _set(self, **fields: object) -> None:
        self._planner.profile = self._planner.profile.model_copy(update=fields)

    def decide_int8(self, budget: float, *, forced: bool) -> Work[None]:
        """Tries int8 in both the linear layers and attention, and then in the linear layers alone."""
        shortest = min(self._ordinary, key=lambda group: group.tokens)
        cases = _spread(shortest.cases, min(SPOT_CHECKS, self._effort.spot_checks // 2))
        self._set(int8=self._runtime.model.int8, int8_attention=self._runtime.model.int8)
        if not self._runtime.model.int8:
            return
        is_accurate = yield from self._is_accurate(cases, budget)
        if is_accurate:
            return
        self._set(int8_attention=False)
        if not forced:
            is_accurate = yield from self._is_accurate(cases, budget)
            self._set(int8=is_accurate)

    def choose_remedies(self, correction: Correction) -> Work[None]:
        """A remedy is kept if it clearly lowers KL. A quick search takes the correction untried, as all models gain."""
        remedies: dict[str, Mapping[str, object]] = {}
        if self._effort.is_thorough:
            remedies["the correction"] = {"correction": correction}
        else:
            self._set(correction=correction)
        remedies["the shift"] = {"shift": True}
        best = yield from self._spot_check("no further remedy")
        for name, fields in remedies.items():
            before = self._planner.profile
            self._set(**fields)
            found = yield from self._spot_check(f"with {name}")
            if _is_clearly_lower(found, best):
                log.info("Keeping %s.", name)
                best = found
            else:
                self._planner.profile = before

    def shorten_probe(self) -> Work[None]:
        """The probe leaves out its last layers, unless that clearly raises KL."""
        whole = yield from self._spot_check("probing in every layer", "full-view")
        for depth in _PROBE_DEPTHS:
            layers = math.ceil(self._runtime.model.geometry.layers * depth)
            self._set(probe_layers=layers)
            shortened = yield from self._spot_check(f"probing in {layers} layers", "full-view")
            if not _is_clearly_lower(whole, shortened):
                return
        self._set(probe_layers=None)

    def choose_shortcuts(self) -> Work[None]:
        """Each saves time, and is kept unless it clearly raises KL."""
        geometry = self._runtime.model.geometry
        shortcuts: dict[str, Mapping[str, object]] = {}
        shortcuts["attention through digests"] = {"first_digest_layer": geometry.layers // 2}
        if not geometry.is_hybrid:  # its recurrent layers would miss the rows that these two leave out
            shortcuts["shared separators"] = {"share_separators": True}
            if not self._planner.profile.shift:
                shortcuts["fewer layers"] = {"recompute_layers": math.ceil(_RECOMPUTE_DEPTH * geometry.layers)}
        without = yield from self._spot_check("no shortcut")
        for name, fields in shortcuts.items():
            before = self._planner.profile
            self._set(**fields)
            found = yield from self._spot_check(f"with {name}")
            if _is_clearly_lower(without, found):
                self._planner.profile = before
            else:
                log.info("Keeping %s.", name)

    def _spot_check(self, label: str, selector: SelectorName | None = None) -> Work[list[float]]:
        """KL at one low ratio, on some of the longest prompts."""
        cases = [case for group in self._longest for case in group.cases]
        ratio = first_guess(self._longest[0].tokens)
        selector = selector or self._effort.selectors[0]
        self._set(ratios={selector: flat_curve(ratio)})  # so that the search for ratios finds these trials done
        kls = yield from self._kls(cases[: self._effort.spot_checks], BlendSettings("blend", selector=selector))
        self._set(ratios={})
        log.info("At ratio %s, %s: KL %.4f", ratio, label, statistics.fmean(kls))
        return kls

    def rank_layers(self) -> Work[None]:
        """The digest probe scores in the layers whose choice of tokens is nearest to what the answers attend to."""
        geometry = self._runtime.model.geometry
        merits = []
        for group in self._ordinary:
            for case in _spread(group.cases, SPOT_CHECKS):
                reference = self._laboratory.references.get(case.prompt)
                by_layer = yield from layer_merits(self._runtime, case.prompt, reference)
                merits.append(by_layer.tolist())
        means = [statistics.fmean(column) for column in zip(*merits, strict=True)]
        ranking = sorted(seeing_layers(geometry, geometry.max_model_len), key=lambda layer: -means[layer])
        log.info("Layers, best first: %s", ranking)
        self._set(scoring_layers=tuple(sorted(ranking[:_SCORING_LAYERS])))

    def _is_accurate(self, cases: Sequence[Case], budget: float) -> Work[bool]:
        """Recomputing nearly everything leaves int8's own error."""
        kls = yield from self._kls(cases, BlendSettings("blend", ratio=0.95, selector="full-view"))
        log.info("In int8: KL %.4f", statistics.fmean(kls))
        return statistics.fmean(kls) + metrics.standard_error(kls) <= budget * _INT8_SHARE_OF_BUDGET

    def _kls(self, cases: Sequence[Case], settings: BlendSettings) -> Work[list[float]]:
        trials = yield from self._laboratory.trials.get(self._runtime, cases, settings, with_answer=False)
        return [trial.kl for trial in trials]
