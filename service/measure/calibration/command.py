"""`kvblend calibrate`."""

import logging
from pathlib import Path

from blender.engine.runtime import Runtime
from blender.loading.checkpoint import Checkpoint
from blender.profile import Profile, user_profile_path
from blender.startup import build_model
from blender.work import finish
from service.measure.calibration import fitting
from service.measure.calibration.effort import Effort
from service.measure.calibration.groups import warn_of_few
from service.measure.calibration.steps import Aim, Calibration
from service.measure.questions.files import read_questions
from service.measure.settings import Study
from service.measure.trials.laboratory import Laboratory
from storage.durable import make_folder, write_atomically

log = logging.getLogger(__name__)


def calibrate(
    study: Study, budget: float, effort: Effort, out: Path | None, *, ratios_only: bool
) -> tuple[Profile, Path]:
    sets = {str(path): read_questions(path, study.skip, effort.questions, study.source) for path in study.files}
    documents = [document for questions in sets.values() for question in questions for document in question.documents]
    if study.source and not ratios_only:
        documents += fitting.stored_documents(study.source)
    if out:
        make_folder(out.parent)
    settings = study.model
    checkpoint = Checkpoint.load(settings.model, settings.quantization, settings.chat_template)
    # A whole calibration does not read the user's profile, which it may be there to replace.
    profile = checkpoint.profile(settings.profile, own=ratios_only)
    model, profile = build_model(checkpoint, settings, profile, try_int8=not ratios_only)
    laboratory = Laboratory.load(study, checkpoint, model, timed=False)
    runtime = Runtime.assemble(model, profile, laboratory.store, settings.kv_dtype or profile.kv_dtype)

    aim = Aim(
        effort=effort,
        budget=budget,
        given=sets,
        skip=study.skip,
        documents=documents,
        ratios_only=ratios_only,
        forces_int8=bool(settings.int8),
    )
    calibration = Calibration(laboratory, runtime, aim)
    log.info("If calibration is stopped, the same command resumes it.")
    profile = finish(calibration.run(lambda progress: log.info("Calibrating, %s", str(progress))))
    if sets or study.limit:
        warn_of_few(calibration.groups)
    identity = {"model": settings.model, "fingerprint": checkpoint.origin, "norms": checkpoint.norms}
    kv_dtype = "int4" if runtime.segment_keys.kv_dtype == "int4" else "int8"  # a new store gets what was measured
    profile = profile.model_copy(update={**identity, "kv_dtype": kv_dtype})
    path = out or user_profile_path(checkpoint.origin)
    write_atomically(path, profile.to_bytes())
    log.info("%s results came from earlier runs.", laboratory.trials.resumed)
    return profile, path
