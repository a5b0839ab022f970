"""`kvblend eval`: runs each selector and ratio on each question."""

import json
import logging
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from blender.blender import Blender
from blender.evaluation.trial import Trial
from blender.precompute import Recipe
from blender.prompt import Prompt
from blender.settings import BlendSettings
from blender.startup import describe
from service.evaluation import tasks
from service.evaluation.laboratory import Laboratory
from service.evaluation.plot import draw
from service.evaluation.questions import Question, read_questions
from service.evaluation.settings import EvalSettings
from service.evaluation.summary import Outcome, markdown, summarize
from service.progress import progress
from storage.durable import make_folder, write_atomically

_TASK_QUESTIONS = 20

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Arm:
    method: str
    settings: BlendSettings
    blender: Blender


def evaluate(settings: EvalSettings) -> dict[str, Any]:
    """Writes the table, the JSON and the plot, and returns the JSON's content."""
    study = settings.study
    sets = {str(path): read_questions(path, study.skip, study.limit) for path in study.files}
    make_folder(settings.out)
    laboratory = Laboratory(study)
    for task in settings.tasks:
        sets[task] = tasks.generate(
            task,
            study.skip + (study.limit or _TASK_QUESTIONS),
            settings.needles,
            settings.task_tokens,
            lambda document: len(laboratory.model.tokenizer.encode(document.body).ids),
        )[study.skip :]
    prompts = {name: laboratory.prompts(questions, Path(name).name) for name, questions in sets.items()}

    runner = _Runner(laboratory, settings)
    outcomes = {}
    for name, questions in sets.items():
        numbered = list(enumerate(zip(questions, prompts[name], strict=True)))
        outcomes[name] = [
            runner.run(*pair, timed=n < settings.timed) for n, pair in progress(numbered, Path(name).name)
        ]
    summary = {
        "model": study.model.model,
        "setup": describe(laboratory.model),
        "reference_dtype": study.reference_dtype,
        "sets": summarize(outcomes, [(arm.method, arm.settings.ratio) for arm in runner.arms]),
    }
    write_atomically(settings.out / "eval.json", json.dumps(summary, indent=1).encode())
    write_atomically(settings.out / "eval.md", markdown(summary).encode())
    answers = [json.dumps(asdict(outcome) | {"set": name}) for name in outcomes for outcome in outcomes[name]]
    write_atomically(settings.out / "answers.jsonl", "\n".join([*answers, ""]).encode())
    draw(summary, settings.out / "eval.png")
    log.info("The results are in %s. %s trials came from earlier runs.", settings.out, laboratory.trials.resumed)
    return summary


class _Runner:
    def __init__(self, laboratory: Laboratory, settings: EvalSettings) -> None:
        self._laboratory = laboratory
        profile = laboratory.profile
        ours = laboratory.blender(profile)
        self._full = Arm("full", BlendSettings("full"), ours)
        self.arms = [
            Arm(selector, BlendSettings("blend", ratio, selector), ours)
            for selector in settings.selectors or [profile.selector]
            for ratio in settings.ratios or [None]
        ]
        if settings.qcfuse:
            plain = profile.model_copy(update={"int8": False, "shift": False, "full_layers": 0})
            self.arms.append(
                Arm("QCFuse", BlendSettings("blend", 0.5, "digest"), laboratory.blender(plain, Recipe("")))
            )

    def run(self, question: Question, prompt: Prompt, *, timed: bool) -> Outcome:
        def trial(arm: Arm) -> Trial:
            return self._laboratory.trials.get(arm.blender, prompt, arm.settings)

        reference = self._laboratory.references.get(prompt)
        return Outcome(
            question=question.id,
            tokens=len(prompt.tokens),
            labels=list(question.answers),
            needs_all=question.needs_all,
            full_answer=self._laboratory.model.tokenizer.decode(reference.answer),
            full_seconds=trial(self._full).seconds if timed else None,
            trials=[trial(arm) for arm in self.arms],
        )
