"""`kvblend eval`: compares blending, and what it is up against, with full prefill."""

import json
import logging
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from blender.loading.checkpoint import Checkpoint
from blender.startup import build_model, describe
from service.measure.evaluation.alternatives import Ranker
from service.measure.evaluation.arms import Runner, make_arms, prepare
from service.measure.evaluation.plot import draw
from service.measure.evaluation.summary import summarize
from service.measure.evaluation.write_up import markdown
from service.measure.questions import follow_ups, records, tasks
from service.measure.questions.files import read_questions
from service.measure.questions.question import Question
from service.measure.settings import EvalSettings, NeedleTask
from service.measure.trials.laboratory import Laboratory
from storage.catalog.profiles import Profiles
from storage.durable import make_folder, write_atomically

_TASK_QUESTIONS = 20

log = logging.getLogger(__name__)


def evaluate(settings: EvalSettings) -> dict[str, Any]:
    """Writes the table, the JSON and the plot, and returns the JSON's content."""
    study = settings.study
    sets = {
        str(path): read_questions(path, study.skip, study.limit, study.source, settings.kinds) for path in study.files
    }
    make_folder(settings.out)
    checkpoint = Checkpoint.load(study.model.model, study.model.quantization, study.model.chat_template)
    tuned = Profiles(study.source.folder).get(checkpoint.origin) if study.source else None
    model, profile = build_model(checkpoint, study.model, checkpoint.profile(study.model.profile, tuned=tuned))
    laboratory = Laboratory.load(study, checkpoint, model, timed=True, answer_tokens=settings.answer_tokens)
    from_files = [question for questions in sets.values() for question in questions]
    sets |= _task_sets(settings, laboratory, from_files)
    prepared = {name: prepare(laboratory, settings, questions, Path(name).name) for name, questions in sets.items()}
    laboratory.references.release()

    arms = make_arms(laboratory, profile, settings)
    with ExitStack() as stack:
        ranker = None
        if any(asked.reordered for questions in prepared.values() for asked in questions):
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            ranker = Ranker(folder, laboratory.builder, settings.embedding_model, study.model.device)
            stack.enter_context(closing(ranker))
        runner = Runner(laboratory, arms, ranker, settings)
        outcomes = {name: runner.run(questions, Path(name).name) for name, questions in prepared.items()}
    summary = {
        "model": study.model.model,
        "setup": describe(laboratory.model),
        "reference_dtype": study.reference_dtype,
        "answer_tokens": settings.answer_tokens,
        "stored_share": settings.stored_share,
        "embedding_model": ranker.embedding_model if ranker else None,
        "kl_budget": profile.kl_budget,
        "sets": summarize(outcomes, [(arm.method, arm.settings.ratio) for arm in arms], profile.kl_budget),
    }
    write_atomically(settings.out / "eval.json", json.dumps(summary, indent=1).encode())
    write_atomically(settings.out / "eval.md", markdown(summary).encode())
    answers = [json.dumps(outcome.as_json() | {"set": name}) for name in outcomes for outcome in outcomes[name]]
    write_atomically(settings.out / "answers.jsonl", "\n".join([*answers, ""]).encode())
    draw(summary, settings.out / "eval.png")
    log.info("The results are in %s. %s trials came from earlier runs.", settings.out, laboratory.trials.resumed)
    return summary


def _task_sets(
    settings: EvalSettings, laboratory: Laboratory, from_files: Sequence[Question]
) -> dict[str, list[Question]]:
    """The generated questions, by their tasks. Follow-ups are on the files' documents, if there are any."""
    study = settings.study
    sets = {}
    count = study.limit or _TASK_QUESTIONS

    def needles(task: NeedleTask) -> list[Question]:
        made = tasks.generate(task, study.skip + count, settings.needles, settings.task_tokens, laboratory.size)
        return made[study.skip :]

    def full_answers(questions: Sequence[Question]) -> list[str]:
        cases = laboratory.cases(questions)
        laboratory.prepare(cases, "first turns")
        return [laboratory.full_answer(case) for case in cases]

    for task in settings.tasks:
        if task == "open-ended":
            sets[str(task)] = follow_ups.open_ended(from_files or needles("multi-key"), count)
        elif task == "second-turn":
            sets[task] = follow_ups.second_turns(from_files or needles("multi-key"), count, full_answers)
        elif task in ("look-alike", "two-records", "two-versions"):
            sets[task] = records.generate(task, study.skip + count, settings.task_tokens, laboratory.size)[study.skip :]
        else:
            sets[task] = needles(task)
    return sets
