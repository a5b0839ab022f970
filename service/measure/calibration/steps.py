"""A calibration's steps: fit the correction, find the remedies that the model needs, and then the smallest ratios."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from blender.engine.runtime import Runtime
from blender.profile import NO_SHORTCUTS, Profile
from blender.settings import KL_BUDGET, TokenSelectorName
from blender.work import Work
from service.measure.calibration import fitting
from service.measure.calibration.effort import QUICK, Effort
from service.measure.calibration.groups import Group, make_groups
from service.measure.calibration.progress import Progress
from service.measure.calibration.ratios import RatioSearch
from service.measure.calibration.remedies import RemedySearch
from service.measure.questions import records
from service.measure.questions.question import Question, built_in_documents, built_in_questions
from service.measure.trials.laboratory import Laboratory
from service.measure.trials.stored import precompute_all
from service.measure.trials.trial import Case
from storage.allocator import release_freed_memory
from storage.document import Document
from storage.errors import UserError

_TOKENS = (1200, 4000)  # of the built-in contexts
_QUICK_ALIKE_SHARE = 2 / 3  # of the usual number of questions, since a blend among look-alikes is slow
_VERSIONS_SHARE = 1 / 4  # of the built-in questions on look-alike passages
_LONGEST_FITTED = 8192  # unless a question's prompt is longer
_ANSWERING_TOKENS = 1024  # beside one prompt in the pool, for a batch of answers on it
_USUAL_DEPTH = 3 / 4  # of the layers, for the probe. No model that was measured needs more.
_USUAL_PREFILLS = 25  # of the longest prompt, what a quick calibration takes

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Aim:
    effort: Effort = QUICK
    budget: float = KL_BUDGET
    given: Mapping[str, Sequence[Question]] = field(default_factory=dict)
    """By their files. Without any, the built-in questions are asked, from `skip` on."""
    skip: int = 0
    documents: Sequence[Document] = ()
    """To fit on, beside the built-in ones."""
    ratios_only: bool = False
    forces_int8: bool = False


@dataclass(frozen=True)
class _Step:
    work: Callable[[], Work[None]]
    weight: float
    """How long it usually takes, beside the other steps."""


class Calibration:
    def __init__(self, laboratory: Laboratory, runtime: Runtime, aim: Aim) -> None:
        """It uses only the runtime's model and settings, and starts from its profile."""
        self._laboratory, self._served, self._aim, self._effort = laboratory, runtime, aim, aim.effort
        self.groups: list[Group] = []
        self._built_in: list[Document] = []

    def run(self, report: Callable[[Progress], object]) -> Work[Profile]:
        """What has been measured is kept in the laboratory, so a second run goes on where the first stopped."""
        laboratory, aim, effort = self._laboratory, self._aim, self._effort
        yield from self._make_groups()
        longest = asked = max(len(case.prompt.tokens) for group in self.groups for case in group.cases)
        if effort.is_thorough:
            longest = max(asked, min(2 * asked, _LONGEST_FITTED, self._served.longest))
        runtime = self._served.beside(laboratory.store, longest + _ANSWERING_TOKENS)
        runtime.adopt(self._starting_profile())
        steps = self._steps(runtime, longest)
        progress = Progress({name: step.weight for name, step in steps.items()}, self._expected_seconds(asked))
        for step in steps.values():
            report(progress)
            yield from progress.follow(step.work())
            release_freed_memory()
        if all(ratio == 1 for curve in runtime.planner.profile.ratios.values() for ratio in curve.values()):
            log.warning("No blend meets the budget on this model, so `auto` stays exact.")
        sources = ", ".join(f"{len(group.cases)} questions of {group.name}" for group in self.groups)
        about = {"version": 2, "kl_budget": aim.budget, "calibration": f"KL budget {aim.budget} on {sources}"}
        return runtime.planner.profile.model_copy(update=about)

    def _starting_profile(self) -> Profile:
        """The first selector that scores tokens becomes the profile's own."""
        scorer: TokenSelectorName = next((name for name in self._effort.selectors if name != "passages"), "full-view")
        depth = None if self._effort.is_thorough else math.ceil(_USUAL_DEPTH * self._served.model.geometry.layers)
        bare: dict[str, object] = {"correction": None, "shift": False, "ratios": {}}
        bare |= NO_SHORTCUTS
        fields = {} if self._aim.ratios_only else bare | {"selector": scorer, "probe_layers": depth}
        return self._served.planner.profile.model_copy(update=fields | {"alike_ratio": 0.0})

    def _expected_seconds(self, tokens: int) -> float:
        more = sum(len(group.cases) for group in self.groups) / (3 * QUICK.questions) * len(self._effort.selectors)
        return _USUAL_PREFILLS * more * self._served.planner.rates.compute_seconds(tokens, tokens / 2)

    def _steps(self, runtime: Runtime, longest: int) -> dict[str, _Step]:
        laboratory, aim, effort, selectors = self._laboratory, self._aim, self._effort, self._effort.selectors
        remedies = RemedySearch(laboratory, runtime, self.groups, effort)
        ratios = RatioSearch(laboratory, runtime, self.groups, aim.budget, effort)

        def correct() -> Work[None]:
            sources = (aim.documents, self._built_in)
            prompts = yield from fitting.fitting_prompts(laboratory, sources, longest, effort.fitted_lengths)
            yield from remedies.choose_remedies((yield from fitting.fit_correction(laboratory, runtime, prompts)))

        steps = {"answering under full prefill": _Step(partial(self._prepare, runtime), 9)}
        if not aim.ratios_only:
            steps["trying int8"] = _Step(partial(remedies.decide_int8, aim.budget, forced=aim.forces_int8), 1)
            steps["fitting the correction"] = _Step(correct, 5)
            if "digest" in selectors:
                steps["ranking the layers"] = _Step(remedies.rank_layers, 2)
            if effort.is_thorough and "full-view" in (*selectors, runtime.planner.profile.selector):
                steps["shortening the probe"] = _Step(remedies.shorten_probe, 2)
            if effort.is_thorough:
                steps["trying shortcuts"] = _Step(remedies.choose_shortcuts, 2)
        for name in selectors:
            steps[f"finding the ratios of {name}"] = _Step(partial(ratios.find_ratios, name), 7)
        steps["checking look-alike passages"] = _Step(ratios.find_alike_ratio, 3)
        return steps

    def _prepare(self, runtime: Runtime) -> Work[None]:
        prompts = [case.prompt for group in self.groups for case in group.cases]
        yield from self._laboratory.references.prepare(prompts, pool=runtime.pool)
        self._laboratory.references.release()
        for prompt in prompts:
            yield from precompute_all(runtime, prompt)

    def _make_groups(self) -> Work[None]:
        """Built-in look-alike passages stand in wherever the files have none."""
        effort, given, laboratory = self._effort, self._aim.given, self._laboratory
        self._built_in = built_in_documents(effort.built_in_tokens, laboratory.size)
        lengths = dict(zip((min(one, self._served.longest * 3 // 4) for one in _TOKENS), effort.contexts, strict=True))
        for name, questions in given.items():
            yield from self._add_groups(Path(name).name, questions)
        for tokens, contexts in () if given else lengths.items():
            questions = built_in_questions(self._built_in, tokens, contexts, laboratory.size)[self._aim.skip :]
            if not questions:
                raise UserError(f"The built-in text has no questions after the first {self._aim.skip}.")
            yield from self._add_groups(f"built-in text of {tokens} tokens", questions[: effort.questions])
        if not given or not any(group.alike for group in self.groups):
            for tokens in list(lengths)[: None if effort.is_thorough else 1]:
                yield from self._add_groups(f"built-in look-alike text of {tokens} tokens", self._look_alike(tokens))

    def _add_groups(self, name: str, questions: Sequence[Question]) -> Work[None]:
        """A quick calibration begins the answer for the model where it can, and so decodes little but the figure."""
        blended = dict[Case, Question]()
        for question in questions:
            yield None
            (case,) = self._laboratory.cases([question])
            if question.answer_start and not self._effort.is_thorough:
                prompt, start = case.prompt, self._laboratory.builder.encode(question.answer_start)
                case = Case(replace(prompt, tokens=prompt.tokens + start, header=prompt.header + len(start)))
            if case.prompt.spans:
                blended[case] = question
        if not blended:
            raise UserError(f"No question of {name} has a passage to blend.")
        self.groups += make_groups(name, blended)

    def _look_alike(self, tokens: int) -> list[Question]:
        count, size = self._effort.questions, self._laboratory.size
        count, fewest = (count, None) if self._effort.is_thorough else (math.ceil(count * _QUICK_ALIKE_SHARE), 1)
        versions = int(count * _VERSIONS_SHARE)
        return [
            *records.generate("look-alike", count - versions, tokens, size, fewest),
            *records.generate("two-versions", versions, tokens, size, fewest),
        ]
