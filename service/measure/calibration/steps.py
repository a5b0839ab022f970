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
        self._laboratory = laboratory
        self._served = runtime
        self._aim = aim
        self._effort = aim.effort
        self.groups: list[Group] = []
        self._built_in: list[Document] = []

    def run(self, report: Callable[[Progress], object]) -> Work[Profile]:
        """What has been measured is kept in the laboratory, so a second run goes on where the first stopped."""
        aim = self._aim
        yield from self._make_groups()
        longest_asked = max(len(case.prompt.tokens) for group in self.groups for case in group.cases)
        longest = longest_asked
        if self._effort.is_thorough:
            longest = max(longest_asked, min(2 * longest_asked, _LONGEST_FITTED, self._served.longest))
        runtime = self._served.beside(self._laboratory.store, longest + _ANSWERING_TOKENS)
        runtime.adopt(self._starting_profile())
        steps = self._steps(runtime, longest)
        progress = Progress({name: step.weight for name, step in steps.items()}, self._expected_seconds(longest_asked))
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
        fields: dict[str, object] = {"alike_ratio": 0.0}
        if not self._aim.ratios_only:
            fields |= {"correction": None, "shift": False, "ratios": {}, "selector": scorer, "probe_layers": depth}
            fields |= NO_SHORTCUTS
        return self._served.planner.profile.model_copy(update=fields)

    def _expected_seconds(self, tokens: int) -> float:
        """Scaled from a quick calibration, which has three groups of questions and one selector."""
        questions = sum(len(group.cases) for group in self.groups)
        scale = questions / (3 * QUICK.questions) * len(self._effort.selectors)
        return _USUAL_PREFILLS * scale * self._served.planner.rates.compute_seconds(tokens, tokens / 2)

    def _steps(self, runtime: Runtime, longest: int) -> dict[str, _Step]:
        laboratory = self._laboratory
        aim = self._aim
        effort = self._effort
        selectors = effort.selectors
        remedies = RemedySearch(laboratory, runtime, self.groups, effort)
        ratios = RatioSearch(laboratory, runtime, self.groups, aim.budget, effort)

        def correct() -> Work[None]:
            sources = (aim.documents, self._built_in)
            prompts = yield from fitting.fitting_prompts(laboratory, sources, longest, effort.fitted_lengths)
            correction = yield from fitting.fit_correction(laboratory, runtime, prompts)
            yield from remedies.choose_remedies(correction)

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
        effort = self._effort
        by_file = self._aim.given
        size = self._laboratory.size
        self._built_in = built_in_documents(effort.built_in_tokens, size)
        lengths = [min(tokens, self._served.longest * 3 // 4) for tokens in _TOKENS]
        contexts_by_length = dict(zip(lengths, effort.contexts, strict=True))  # a short window makes the two one
        if by_file:
            for name, questions in by_file.items():
                yield from self._add_groups(Path(name).name, questions)
        else:
            for tokens, contexts in contexts_by_length.items():
                questions = built_in_questions(self._built_in, tokens, contexts, size)[self._aim.skip :]
                if not questions:
                    raise UserError(f"The built-in text has no questions after the first {self._aim.skip}.")
                yield from self._add_groups(f"built-in text of {tokens} tokens", questions[: effort.questions])
        if not by_file or not any(group.alike for group in self.groups):
            alike_lengths = list(contexts_by_length) if effort.is_thorough else lengths[:1]
            for tokens in alike_lengths:
                yield from self._add_groups(f"built-in look-alike text of {tokens} tokens", self._look_alike(tokens))

    def _add_groups(self, name: str, questions: Sequence[Question]) -> Work[None]:
        """A quick calibration begins the answer for the model where it can, and so decodes little but the figure."""
        blended: dict[Case, Question] = {}
        for question in questions:
            yield None
            (case,) = self._laboratory.cases([question])
            if question.answer_start and not self._effort.is_thorough:
                prompt = case.prompt
                start = self._laboratory.builder.encode(question.answer_start)
                case = Case(replace(prompt, tokens=prompt.tokens + start, header=prompt.header + len(start)))
            if case.prompt.spans:
                blended[case] = question
        if not blended:
            raise UserError(f"No question of {name} has a passage to blend.")
        self.groups += make_groups(name, blended)

    def _look_alike(self, tokens: int) -> list[Question]:
        size = self._laboratory.size
        count = self._effort.questions
        fewest = None
        if not self._effort.is_thorough:
            count = math.ceil(count * _QUICK_ALIKE_SHARE)
            fewest = 1
        versions = int(count * _VERSIONS_SHARE)
        return [
            *records.generate("look-alike", count - versions, tokens, size, fewest),
            *records.generate("two-versions", versions, tokens, size, fewest),
        ]
