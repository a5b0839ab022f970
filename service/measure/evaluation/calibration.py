"""`kvblend calibrate`: fits a model's correction, finds the remedies that it needs, and then the smallest ratios."""

import logging
import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from blender.evaluation.trial import Case
from blender.profile import Edges, Profile, user_profile_path
from blender.settings import SelectorName
from service.measure.evaluation import fitting
from service.measure.evaluation.laboratory import Laboratory
from service.measure.evaluation.question_files import read_questions
from service.measure.evaluation.questions import Question, built_in_questions
from service.measure.evaluation.search import SPOT_CHECKS, Group, ProfileSearch, stored_tokens
from service.measure.evaluation.settings import Study
from storage.durable import make_folder, write_atomically
from storage.errors import UserError

_BUILT_IN_TOKENS = (1200, 4000)
_ENOUGH_QUESTIONS = 30
_ENOUGH_CONTEXTS = 3

log = logging.getLogger(__name__)


def calibrate(study: Study, budget: float, selectors: Sequence[SelectorName], out: Path | None) -> tuple[Profile, Path]:
    """The first of `selectors` becomes the profile's own, and only they get ratios."""
    sets = {str(path): read_questions(path, study.skip, study.limit, study.source) for path in study.files}
    documents = [document for own in sets.values() for question in own for document in question.documents]
    documents += fitting.stored_documents(study.source) if study.source else []
    if out:
        make_folder(out.parent)
    laboratory = Laboratory(study, calibrating=True)
    sets = sets or _built_in_sets(study, laboratory)
    groups = [group for name, own in sets.items() for group in _group(Path(name).name, laboratory.cases(own))]
    _warn_of_few(groups)
    longest = max(len(case.prompt.tokens) for group in groups for case in group.cases)
    prompts = fitting.fitting_prompts(laboratory, documents, study.system, longest)

    bare = {"version": 2, "model": study.model.model, "correction": None, "edges": Edges(), "probe_layers": None}
    search = ProfileSearch(laboratory, laboratory.profile.model_copy(update=bare), groups, budget)
    minutes = math.ceil(search.expected_seconds(prompts, len(selectors)) / 60)
    log.info("Calibration should take about %s min. If it is stopped, the same command resumes it.", minutes)
    search.prepare()
    search.decide_int8(forced=study.model.int8 is not None)
    search.choose_remedies(fitting.fit_correction(laboratory, search.runtime, prompts), selectors[0])
    search.rank_layers()
    if "full-view" in selectors:
        search.shorten_probe()
    ratios = {selector: search.ratios(selector) for selector in selectors}

    sources = ", ".join(f"{len(group.cases)} questions of {group.name}" for group in groups)
    found = {"selector": selectors[0], "ratios": ratios, "calibration": f"KL budget {budget} on {sources}"}
    profile = search.runtime.prefiller.profile.model_copy(update=found)
    path = out or user_profile_path(profile.fingerprint)
    write_atomically(path, f"{profile.model_dump_json(indent=1)}\n".encode())
    log.info("%s results came from earlier runs.", laboratory.trials.resumed)
    return profile, path


def _built_in_sets(study: Study, laboratory: Laboratory) -> dict[str, list[Question]]:
    sets = {}
    for tokens in sorted(
        {min(tokens, laboratory.model.geometry.max_model_len * 3 // 4) for tokens in _BUILT_IN_TOKENS}
    ):
        questions = built_in_questions(tokens, laboratory.size)[study.skip :][: study.limit]
        if not questions:
            raise UserError(f"The built-in text has no questions after the first {study.skip}.")
        sets[f"built-in text of {tokens} tokens"] = questions
    return sets


def _group(name: str, cases: Sequence[Case]) -> list[Group]:
    """Splits prompts by the nearest power of 4 to their length. Too few to judge by join the nearest larger group."""
    if not (cases := [case for case in cases if case.prompt.spans]):
        raise UserError(f"No question of {name} has a passage to blend.")
    classes = [round(math.log(stored_tokens(case), 4)) for case in cases]
    counts = Counter(classes)
    kept = [found for found, count in counts.items() if count >= min(SPOT_CHECKS, max(counts.values()))]
    groups = {found: Group(name, found, []) for found in sorted(kept)}
    for case, own in zip(cases, classes, strict=True):
        groups[min(groups, key=lambda found: abs(found - own))].cases.append(case)
    return list(groups.values())


def _warn_of_few(groups: Sequence[Group]) -> None:
    for group in groups:
        contexts = len({case.prompt.context for case in group.cases})
        if len(group.cases) < _ENOUGH_QUESTIONS or contexts < _ENOUGH_CONTEXTS:
            log.warning(
                "%s has too few questions for a ratio to rely on: %s, on %s contexts of about %s tokens. "
                "Give at least %s, on %s contexts or more.",
                *(group.name, len(group.cases), contexts, group.tokens, _ENOUGH_QUESTIONS, _ENOUGH_CONTEXTS),
            )
