"""`kvblend calibrate`: fits a model's correction, finds the remedies that it needs, and then the smallest ratios."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path

from blender.profile import Edges, Profile, user_profile_path
from blender.prompt import Prompt
from blender.settings import SelectorName, TokenSelectorName
from service.measure.evaluation import fitting, records
from service.measure.evaluation.groups import Group, make_groups, warn_of_few
from service.measure.evaluation.laboratory import Laboratory
from service.measure.evaluation.question_files import read_questions
from service.measure.evaluation.questions import Question, built_in_questions
from service.measure.evaluation.ratios import RatioSearch
from service.measure.evaluation.search import ProfileSearch
from service.measure.evaluation.settings import Study
from storage.durable import make_folder, write_atomically
from storage.errors import UserError

_BUILT_IN_TOKENS = (1200, 4000)
_BUILT_IN_QUESTIONS = 50
_VERSIONS_SHARE = 1 / 4  # of the built-in questions on look-alike passages

log = logging.getLogger(__name__)


def calibrate(
    study: Study, budget: float, selectors: Sequence[SelectorName], out: Path | None, *, ratios_only: bool = False
) -> tuple[Profile, Path]:
    """Only `selectors` get ratios. The first of them that scores tokens becomes the profile's own."""
    sets = {str(path): read_questions(path, study.skip, study.limit, study.source) for path in study.files}
    documents = [document for own in sets.values() for question in own for document in question.documents]
    documents += fitting.stored_documents(study.source) if study.source and not ratios_only else []
    if out:
        make_folder(out.parent)
    laboratory = Laboratory(study, calibrating=not ratios_only)
    groups, profile, prompts = _groups(study, laboratory, sets), laboratory.profile, list[Prompt]()
    if not ratios_only:
        longest = max(len(case.prompt.tokens) for group in groups for case in group.cases)
        prompts = fitting.fitting_prompts(laboratory, documents, study.system, longest)
        scorer: TokenSelectorName = next((name for name in selectors if name != "passages"), "full-view")
        bare = {"correction": None, "edges": Edges(), "probe_layers": None, "selector": scorer}
        profile = profile.model_copy(update={**bare, "ratios": {}})

    search = ProfileSearch(laboratory, profile.model_copy(update={"alike_ratio": 0.0}), groups, budget)
    minutes = math.ceil(search.expected_seconds(prompts, len(selectors)) / 60)
    log.info("Calibration should take about %s min. If it is stopped, the same command resumes it.", minutes)
    search.prepare()
    if not ratios_only:
        search.decide_int8(forced=study.model.int8 is not None)
        search.choose_remedies(fitting.fit_correction(laboratory, search.runtime, prompts), profile.selector)
        search.rank_layers()
        if "full-view" in (*selectors, profile.selector):
            search.shorten_probe()
    ratios = RatioSearch(laboratory, search.runtime, groups, budget)
    for selector in selectors:
        ratios.find_ratios(selector)
    ratios.find_alike_ratio()

    sources = ", ".join(f"{len(group.cases)} questions of {group.name}" for group in groups)
    about = {"version": 2, "kl_budget": budget, "calibration": f"KL budget {budget} on {sources}"}
    profile = search.runtime.planner.profile.model_copy(update=laboratory.identity | about)
    path = out or user_profile_path(profile.fingerprint)
    write_atomically(path, f"{profile.model_dump_json(indent=1)}\n".encode())
    log.info("%s results came from earlier runs.", laboratory.trials.resumed)
    return profile, path


def _groups(study: Study, laboratory: Laboratory, given: dict[str, list[Question]]) -> list[Group]:
    """Built-in look-alike passages stand in wherever the files have none."""

    def split(name: str, questions: Sequence[Question]) -> list[Group]:
        pairs = zip(laboratory.cases(questions), questions, strict=True)
        if not (blended := {case: question for case, question in pairs if case.prompt.spans}):
            raise UserError(f"No question of {name} has a passage to blend.")
        return make_groups(name, blended)

    lengths = sorted({min(tokens, laboratory.model.geometry.max_model_len * 3 // 4) for tokens in _BUILT_IN_TOKENS})
    sets = given or {f"built-in text of {tokens} tokens": _ordinary(study, laboratory, tokens) for tokens in lengths}
    groups = [group for name, own in sets.items() for group in split(Path(name).name, own)]
    if not given or not any(group.alike for group in groups):
        for tokens in lengths:
            groups += split(f"built-in look-alike text of {tokens} tokens", _look_alike(study, laboratory, tokens))
    warn_of_few(groups)
    return groups


def _ordinary(study: Study, laboratory: Laboratory, tokens: int) -> list[Question]:
    if not (questions := built_in_questions(tokens, laboratory.size)[study.skip :][: study.limit]):
        raise UserError(f"The built-in text has no questions after the first {study.skip}.")
    return questions


def _look_alike(study: Study, laboratory: Laboratory, tokens: int) -> list[Question]:
    count = study.limit or _BUILT_IN_QUESTIONS
    versions = int(count * _VERSIONS_SHARE)
    return [
        *records.generate("look-alike", count - versions, tokens, laboratory.size),
        *records.generate("two-versions", versions, tokens, laboratory.size),
    ]
