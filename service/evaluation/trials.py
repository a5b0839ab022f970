"""Runs trials and keeps their results, so that an interrupted run resumes."""

import hashlib
import json
import os
import platform
from dataclasses import asdict, replace
from importlib import resources
from pathlib import Path

from blender.blender import Blender
from blender.evaluation.reference import References
from blender.evaluation.trial import Trial, precompute_all, run_trial
from blender.prompt import Prompt
from blender.settings import BlendSettings
from blender.startup import describe
from service.evaluation.settings import Study
from storage.disk import drop_page_cache
from storage.durable import write_atomically


class Trials:
    """A result is reused only with the same code, machine, model, settings and prompt."""

    def __init__(self, study: Study, references: References) -> None:
        self.resumed = 0
        self._folder, self._references = study.cache / "trials", references
        machine = (platform.node(), os.cpu_count(), os.environ.get("OMP_NUM_THREADS"))
        self._setup = (_code_hash(), machine, study.reference_dtype)

    def get(self, blender: Blender, prompt: Prompt, settings: BlendSettings, *, with_answer: bool = True) -> Trial:
        if settings.ratio is None and settings.selector:
            stored = sum(len(span.matched) for span in prompt.spans)
            settings = replace(settings, ratio=blender.profile.ratio(settings.selector, stored))
        method = blender.profile.model_dump(exclude={"model", "selector", "ratios", "calibration"})
        recipe = (blender.addresses.recipe, blender.addresses.kv_dtype)
        identity = (self._setup, describe(blender.model), method, recipe, settings, with_answer, prompt)
        path = self._folder / f"{hashlib.sha256(repr(identity).encode()).hexdigest()}.json"
        if path.exists():
            self.resumed += 1
            return Trial(**json.loads(path.read_bytes()))
        if settings.mode != "full":
            precompute_all(blender, prompt)
            drop_page_cache(blender.store.disk.path(lookup.key) for lookup in blender.look_up(prompt))
        trial = run_trial(blender, prompt, settings, self._references.get(prompt), with_answer=with_answer)
        write_atomically(path, json.dumps(asdict(trial)).encode())
        return trial


def _code_hash() -> str:
    digest = hashlib.sha256()
    for package in ("blender", "storage"):
        for path in sorted(Path(str(resources.files(package))).rglob("*")):
            if path.suffix in (".py", ".h", ".cpp"):
                digest.update(path.read_bytes())
    return digest.hexdigest()
