"""Runs trials and keeps their results, so that an interrupted run resumes."""

import hashlib
import json
import os
import platform
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from functools import partial
from importlib import resources
from pathlib import Path

from blender.engine.runtime import Runtime
from blender.method.policy import Needed, plan_of
from blender.settings import BlendSettings
from blender.startup import describe
from blender.work import Work, aside
from service.measure.calibration import regression
from service.measure.trials.reference import Reference, References
from service.measure.trials.trial import Case, Trial, precompute_all, run_trials
from storage.durable import write_atomically
from storage.kv.disk import drop_page_cache


class Trials:
    """A result is reused only with the same code, model, settings and prompt. A `timed` one also needs the machine."""

    def __init__(self, folder: Path, references: References, *, timed: bool) -> None:
        self._was_there: dict[Path, bool] = {}
        self._folder, self._references, self._timed = folder, references, timed
        machine = (platform.node(), os.cpu_count(), os.environ.get("OMP_NUM_THREADS")) if timed else None
        self._setup = (_code_hash(), machine, references.identity)

    @property
    def resumed(self) -> int:
        """How many of the results that were asked for came from earlier runs."""
        return sum(self._was_there.values())

    def _has(self, path: Path) -> bool:
        self._was_there.setdefault(path, found := path.exists())
        return found

    def get(
        self,
        runtime: Runtime,
        cases: Sequence[Case],
        settings: BlendSettings,
        *,
        with_answer: bool = True,
        advance: Callable[[int], None] = lambda _: None,
    ) -> Work[list[Trial]]:
        unused = {"model", "selector", "ratios", "alike_ratio", "kl_budget", "calibration"}
        unused |= {"scoring_layers"} if settings.selector == "full-view" else set()
        method = runtime.planner.profile.model_dump_json(exclude=unused)
        recipe = (runtime.segment_keys.recipe, runtime.segment_keys.kv_dtype)
        together = cases if settings.mode == "auto" else ()  # then each depends on those before it
        setup = _hash((self._setup, describe(runtime.model), method, recipe, with_answer, together))
        paths = {
            case: self._folder / f"{_hash((setup, _resolved(settings, runtime, case), case))}.json" for case in cases
        }
        missing = [case for case, path in paths.items() if not self._has(path)]
        missing = list(together) if missing and together else missing
        advance(len(cases) - len(missing))

        def record(case: Case, trial: Trial) -> Work[None]:
            yield from aside(partial(write_atomically, paths[case], json.dumps(asdict(trial)).encode()))
            advance(1)

        for case in missing if settings.mode != "full" else ():
            yield from precompute_all(runtime, case.prompt)
        yield from run_trials(runtime, self._ready(runtime, missing), settings, record, with_answer=with_answer)
        return [Trial(**json.loads(paths[case].read_bytes())) for case in cases]

    def kept(self, runtime: Runtime, name: object, measure: Work[regression.Sums]) -> Work[regression.Sums]:
        """For a measurement of the model and its stored KV, which the profile has no part in."""
        identity = (self._setup, runtime.model.fingerprint, describe(runtime.model), runtime.segment_keys.recipe)
        path = self._folder / f"{_hash((identity, runtime.segment_keys.kv_dtype, name))}.safetensors"
        if not self._has(path):
            yield from aside(partial(write_atomically, path, regression.serialize((yield from measure))))
        return regression.deserialize(path.read_bytes())

    def _ready(self, runtime: Runtime, cases: Sequence[Case]) -> Iterator[tuple[Case, Reference]]:
        """When a case is given to be timed, its KV is not in the page cache."""
        for case in cases:
            reference = self._references.get(case.prompt)
            if self._timed:
                stored = (lookup for lookup in runtime.planner.look_up(case.prompt) if lookup.stored)
                drop_page_cache(runtime.store.disk.path(lookup.key) for lookup in stored)
            yield case, reference


def _resolved(settings: BlendSettings, runtime: Runtime, case: Case) -> object:
    """With what the profile fills in, so that a change to another of its ratios runs nothing again."""
    if settings.mode == "full":
        return settings
    profile, needs = runtime.planner.profile, case.prompt.needs
    stored = sum(len(span.matched) for span in case.prompt.spans)
    plan = plan_of(settings, profile, stored, Needed(len(needs.positions), needs.alike))
    return settings, plan, (profile.ratios, profile.alike_ratio) if settings.mode == "auto" else None


def _hash(identity: object) -> str:
    return hashlib.sha256(repr(identity).encode()).hexdigest()


def _code_hash() -> str:
    digest = hashlib.sha256()
    for package in ("blender", "storage"):
        for path in sorted(Path(str(resources.files(package))).rglob("*")):
            if path.suffix in (".py", ".h", ".cpp"):
                digest.update(path.read_bytes())
    return digest.hexdigest()
