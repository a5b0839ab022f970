"""`kvblend calibrate`: finds a model's scoring layers and the smallest ratios that meet a KL budget."""

import bisect
import logging
import math
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from blender.blender import Blender
from blender.evaluation.layers import layer_merits
from blender.evaluation.trial import precompute_all
from blender.profile import Profile, user_profile_path
from blender.prompt import Prompt
from blender.settings import BlendSettings, SelectorName
from service.evaluation.laboratory import Laboratory
from service.evaluation.questions import read_questions, sample_questions
from service.evaluation.settings import Study
from service.progress import progress
from storage.durable import make_folder, write_atomically
from storage.errors import UserError

_RATIOS = (0.05, 0.1, 0.15, 0.2, 0.25, 0.3, 0.35, 0.4, 0.45, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0)
_SAMPLE_DOCUMENTS = (7, 18)
_SCORING_LAYERS = 3
_SPOT_CHECKS = 8
_INT8_SHARE_OF_BUDGET = 1 / 3

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Group:
    """Prompts from one source, of like length. Each group must meet the budget by itself."""

    name: str
    length_class: int
    prompts: list[Prompt]


def calibrate(study: Study, budget: float, selectors: Sequence[SelectorName], out: Path | None) -> tuple[Profile, Path]:
    """The first of `selectors` becomes the profile's own, and only they get ratios."""
    sets = {str(path): read_questions(path, study.skip, study.limit) for path in study.files} or {
        f"built-in text, {count} documents": sample_questions(count)[study.skip :][: study.limit]
        for count in _SAMPLE_DOCUMENTS
    }
    if not all(sets.values()):
        raise UserError(f"The built-in text has no questions after the first {study.skip}.")
    if out:
        make_folder(out.parent)
    laboratory = Laboratory(study, calibrating=True)
    groups = []
    for name, questions in sets.items():
        groups += _group(Path(name).name, laboratory.prompts(questions, Path(name).name))

    search = _Search(laboratory, groups, budget)
    search.rank_layers()
    if study.model.int8 is None:
        search.decide_int8()
    ratios = {selector: search.ratios(selector) for selector in selectors}
    sources = ", ".join(f"{len(group.prompts)} questions of {group.name}" for group in groups)
    found = {"selector": selectors[0], "ratios": ratios, "calibration": f"KL budget {budget} on {sources}"}
    profile = search.blender.profile.model_copy(update={"model": study.model.model, **found})
    path = out or user_profile_path(profile.fingerprint)
    write_atomically(path, f"{profile.model_dump_json(indent=1)}\n".encode())
    return profile, path


def _group(name: str, prompts: Sequence[Prompt]) -> list[Group]:
    """Splits prompts by the nearest power of 4 to their length. Too few to judge by join the nearest larger group."""
    classes = [round(math.log(_context_tokens(prompt), 4)) for prompt in prompts]
    counts = Counter(classes)
    kept = [found for found, count in counts.items() if count >= min(_SPOT_CHECKS, max(counts.values()))]
    groups = {found: Group(name, found, []) for found in sorted(kept)}
    for prompt, own in zip(prompts, classes, strict=True):
        groups[min(groups, key=lambda found: abs(found - own))].prompts.append(prompt)
    return list(groups.values())


def _context_tokens(prompt: Prompt) -> int:
    return max(1, sum(len(span.matched) for span in prompt.spans))


class _Search:
    def __init__(self, laboratory: Laboratory, groups: Sequence[Group], budget: float) -> None:
        self._references, self._groups, self._budget = laboratory.references, groups, budget
        self._trials = laboratory.trials
        self.blender: Blender = laboratory.blender(laboratory.profile)
        for group in groups:
            for prompt in progress(group.prompts, f"{group.name}: precompute"):
                precompute_all(self.blender, prompt)

    def _set(self, **fields: object) -> None:
        self.blender.profile = self.blender.profile.model_copy(update=fields)

    def rank_layers(self) -> None:
        prompts = [prompt for group in self._groups for prompt in group.prompts[:_SPOT_CHECKS]]
        merits = [layer_merits(self.blender, p, self._references.get(p)).tolist() for p in progress(prompts, "layers")]
        means = [statistics.fmean(column) for column in zip(*merits, strict=True)]
        ranking = sorted(range(len(means)), key=lambda layer: -means[layer])
        log.info("Layers, best first: %s", ranking)
        self._set(scoring_layers=tuple(sorted(ranking[:_SCORING_LAYERS])))

    def decide_int8(self) -> None:
        """Recomputing nearly everything leaves int8's own error."""
        if self.blender.profile.int8:
            group = replace(self._groups[0], prompts=self._groups[0].prompts[:_SPOT_CHECKS])
            self._set(int8=self._meets(group, "full-view", 0.95, self._budget * _INT8_SHARE_OF_BUDGET))

    def ratios(self, selector: SelectorName) -> dict[int, float]:
        curve = {}
        for length_class in sorted({group.length_class for group in self._groups}):
            alike, index = [group for group in self._groups if group.length_class == length_class], 0
            for number, group in enumerate(alike):
                if number and self._meets(group, selector, _RATIOS[index], self._budget):
                    continue
                index = self._smallest(group, selector, index + 1 if number else 0)
            length = statistics.median_high(_context_tokens(prompt) for group in alike for prompt in group.prompts)
            curve[length] = _RATIOS[index]
        return curve

    def _smallest(self, group: Group, selector: SelectorName, lowest: int) -> int:
        return bisect.bisect_left(
            _RATIOS, True, lowest, len(_RATIOS) - 1, key=lambda ratio: self._meets(group, selector, ratio, self._budget)
        )

    def _meets(self, group: Group, selector: SelectorName, ratio: float, budget: float) -> bool:
        """Whether the mean KL plus its standard error is within the budget. Ratio 1 is exact, and always is."""
        if ratio == 1:
            return True
        label, settings, kls = f"{group.name}: {selector} at {ratio}", BlendSettings("blend", ratio, selector), []
        for prompt in progress(group.prompts, label):
            kls.append(self._trials.get(self.blender, prompt, settings, with_answer=False).kl)
            if sum(kls) > budget * len(group.prompts):
                break
        error = statistics.stdev(kls) / math.sqrt(len(kls)) if len(kls) > 1 else 0
        log.info("%s: KL %.4f, standard error %.4f, %s questions", label, statistics.fmean(kls), error, len(kls))
        return statistics.fmean(kls) + error <= budget
