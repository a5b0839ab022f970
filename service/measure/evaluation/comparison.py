"""`kvblend eval`: runs each selector and ratio on each question."""

import hashlib
import json
import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from blender.engine.runtime import Runtime
from blender.kvcache.segment_keys import Recipe
from blender.loading.checkpoint import Checkpoint
from blender.profile import Edges, Profile
from blender.settings import DEFAULT_SELECTOR, BlendSettings
from blender.startup import build_model, describe
from blender.work import finish
from service.measure.evaluation.plot import draw
from service.measure.evaluation.summary import Outcome, summarize
from service.measure.evaluation.write_up import markdown
from service.measure.questions import follow_ups, records, tasks
from service.measure.questions.files import read_questions
from service.measure.questions.question import Question
from service.measure.settings import EvalSettings, NeedleTask
from service.measure.trials.laboratory import Laboratory
from service.measure.trials.trial import Case, Trial
from service.progress import progress_bar
from storage.catalog.profiles import Profiles
from storage.durable import make_folder, write_atomically

_TASK_QUESTIONS = 20
_QUESTIONS_A_TURN = 32  # the arms take turns, so that a change in the machine's speed meets them all

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Arm:
    method: str
    settings: BlendSettings
    runtime: Runtime


def evaluate(settings: EvalSettings) -> dict[str, Any]:
    """Writes the table, the JSON and the plot, and returns the JSON's content."""
    study = settings.study
    sets = {str(path): read_questions(path, study.skip, study.limit, study.source) for path in study.files}
    make_folder(settings.out)
    checkpoint = Checkpoint.load(study.model.model, study.model.quantization, study.model.chat_template)
    tuned = Profiles(study.source.folder).get(checkpoint.origin) if study.source else None
    model, profile = build_model(checkpoint, study.model, checkpoint.profile(study.model.profile, tuned=tuned))
    laboratory = Laboratory.load(study, checkpoint, model, timed=True)
    sets |= _task_sets(settings, laboratory, [question for own in sets.values() for question in own])
    cases = {name: laboratory.cases(questions) for name, questions in sets.items()}
    for name, own in cases.items():
        laboratory.prepare(own, Path(name).name)
    laboratory.references.release()

    runner = _Runner(laboratory, profile, settings)
    outcomes = {name: runner.run(sets[name], cases[name], Path(name).name) for name in sets}
    arms = [(arm.method, arm.settings.ratio) for arm in runner.arms]
    summary = {
        "model": study.model.model,
        "setup": describe(laboratory.model),
        "reference_dtype": study.reference_dtype,
        "kl_budget": profile.kl_budget,
        "sets": summarize(outcomes, arms, profile.kl_budget),
    }
    write_atomically(settings.out / "eval.json", json.dumps(summary, indent=1).encode())
    write_atomically(settings.out / "eval.md", markdown(summary).encode())
    answers = [json.dumps(asdict(outcome) | {"set": name}) for name in outcomes for outcome in outcomes[name]]
    write_atomically(settings.out / "answers.jsonl", "\n".join([*answers, ""]).encode())
    draw(summary, settings.out / "eval.png")
    log.info("The results are in %s. %s trials came from earlier runs.", settings.out, laboratory.trials.resumed)
    return summary


def _task_sets(settings: EvalSettings, laboratory: Laboratory, given: Sequence[Question]) -> dict[str, list[Question]]:
    study, sets = settings.study, {}
    count = study.limit or _TASK_QUESTIONS

    def needles(task: NeedleTask) -> list[Question]:
        made = tasks.generate(task, study.skip + count, settings.needles, settings.task_tokens, laboratory.size)
        return made[study.skip :]

    def full_answers(questions: Sequence[Question]) -> list[str]:
        laboratory.prepare(cases := laboratory.cases(questions), "first turns")
        return [laboratory.full_answer(case) for case in cases]

    for task in settings.tasks:
        if task == "open-ended":
            sets[str(task)] = follow_ups.open_ended(given or needles("multi-key"), count)
        elif task == "second-turn":
            sets[task] = follow_ups.second_turns(given or needles("multi-key"), count, full_answers)
        elif task in ("look-alike", "two-records", "two-versions"):
            sets[task] = records.generate(task, study.skip + count, settings.task_tokens, laboratory.size)[study.skip :]
        else:
            sets[task] = needles(task)
    return sets


class _Runner:
    def __init__(self, laboratory: Laboratory, profile: Profile, settings: EvalSettings) -> None:
        self._laboratory, self._timed, self._cached_prefix = laboratory, settings.timed, settings.cached_prefix
        kv_dtype = settings.study.model.kv_dtype or profile.kv_dtype
        ours = Runtime.assemble(laboratory.model, profile, laboratory.store, kv_dtype)
        self._full = Arm("full", BlendSettings("full"), ours)
        self.arms = [
            Arm(selector, BlendSettings("auto" if settings.cached_prefix else "blend", ratio, selector), ours)
            for selector in settings.selectors or [DEFAULT_SELECTOR]
            for ratio in settings.ratios or [None]
        ]
        if settings.qcfuse:
            remedies = {"shift": False, "correction": None, "edges": Edges(), "full_layers": 0}
            plain = profile.model_copy(update={"int8": False, **remedies})
            theirs = Runtime.assemble(laboratory.model, plain, laboratory.store, kv_dtype, recipe=Recipe(""))
            self.arms.append(Arm("QCFuse", BlendSettings("blend", 0.5, "digest"), theirs))

    def run(self, questions: Sequence[Question], cases: Sequence[Case], label: str) -> list[Outcome]:
        laboratory, by_arm = self._laboratory, [dict[Case, Trial]() for _ in self.arms]
        full = self._full
        timed = finish(laboratory.trials.get(full.runtime, cases[: self._timed], full.settings, with_answer=False))
        with progress_bar(label, len(cases) * len(self.arms), "trials") as advance:
            for turn in self._turns(cases):
                for arm, trials in zip(self.arms, by_arm, strict=True):
                    found = finish(laboratory.trials.get(arm.runtime, turn, arm.settings, advance=advance))
                    trials.update(zip(turn, found, strict=True))
        return [
            Outcome(
                question=question,
                context=hashlib.sha256(repr([span.segment for span in case.prompt.spans]).encode()).hexdigest()[:12],
                tokens=len(case.prompt.tokens),
                alike=case.prompt.needs.alike,
                full_answer=laboratory.full_answer(case),
                full_seconds=timed[number].seconds if number < len(timed) else None,
                trials=[trials[case] for trials in by_arm],
            )
            for number, (question, case) in enumerate(zip(questions, cases, strict=True))
        ]

    def _turns(self, cases: Sequence[Case]) -> list[Sequence[Case]]:
        if not self._cached_prefix:
            return [cases[first : first + _QUESTIONS_A_TURN] for first in range(0, len(cases), _QUESTIONS_A_TURN)]
        contexts = defaultdict(list)
        for case in cases:
            contexts[case.prompt.context].append(case)
        return list(contexts.values())
