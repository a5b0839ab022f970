"""Runs trials and keeps their results, so that an interrupted run resumes."""

import hashlib
import json
import os
import platform
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from functools import partial
from importlib import resources
from pathlib import Path

from blender.engine.runtime import Runtime
from blender.settings import BlendSettings
from blender.startup import describe
from blender.work import Work, aside
from service.measure.calibration import regression
from service.measure.trials.reference import Reference, References
from service.measure.trials.stored import PartialStore, precompute
from service.measure.trials.trial import Case, ExactAnswer, Trial, run_exactly, run_trials, shares_prefixes
from storage.durable import write_atomically
from storage.kv.disk import drop_page_cache


class Trials:
    """A result is reused only with the same code, model, settings and prompt. A `timed` one also needs the machine."""

    def __init__(self, folder: Path, references: References, store: PartialStore, *, timed: bool) -> None:
        self._was_there: dict[Path, bool] = {}
        self._folder = folder
        self._references = references
        self._store = store
        self._timed = timed
        machine = (platform.node(), os.cpu_count(), os.environ.get("OMP_NUM_THREADS")) if timed else None
        self._setup = (_code_hash(), machine, references.identity)

    @property
    def resumed(self) -> int:
        """How many of the results that were asked for came from earlier runs."""
        return sum(self._was_there.values())

    def _has(self, path: Path) -> bool:
        exists = path.exists()
        self._was_there.setdefault(path, exists)
        return exists

    def get(
        self,
        runtime: Runtime,
        cases: Sequence[Case],
        settings: BlendSettings,
        *,
        with_answer: bool = True,
        advance: Callable[[int], None] = lambda _: None,
    ) -> Work[list[Trial]]:
        """A trial for each case. Those that are not kept yet are run first."""
        unused = {"model", "ratios", "alike_ratio", "kl_budget", "calibration"}
        if settings.selector == "full-view":
            unused.add("scoring_layers")
        method = runtime.planner.profile.model_dump_json(exclude=unused)
        recipe = (runtime.segment_keys.recipe, runtime.segment_keys.kv_dtype)
        together = cases if shares_prefixes(settings) else ()  # then each depends on those before it
        setup = _hash((self._setup, describe(runtime.model), method, recipe, with_answer, together))
        paths = {}
        for case in cases:
            stored = (span.segment for span in case.prompt.spans if span.segment not in case.unstored)
            yield from precompute(runtime, case.prompt.scope, stored)
            paths[case] = self._path((setup, settings, self._ratios(runtime, case, settings), case))
        missing = [case for case, path in paths.items() if not self._has(path)]
        if missing and together:
            missing = list(together)
        advance(len(cases) - len(missing))

        def record(case: Case, trial: Trial) -> Work[None]:
            return _write(paths[case], advance, trial)

        if missing:
            yield from run_trials(runtime, self._ready(runtime, missing), settings, record, with_answer=with_answer)
        return [Trial(**json.loads(paths[case].read_bytes())) for case in cases]

    def exact(
        self,
        runtime: Runtime,
        cases: Sequence[tuple[object, Callable[[], Case]]],
        max_tokens: int,
        advance: Callable[[int], None] = lambda _: None,
    ) -> Work[list[ExactAnswer]]:
        """Answers under exact prefill. Each case has a name, and is made only when its turn comes."""
        setup = (self._setup, runtime.model.fingerprint, describe(runtime.model), max_tokens)
        paths = [self._path((setup, name)) for name, _ in cases]
        missing = {path: make for path, (_, make) in zip(paths, cases, strict=True) if not self._has(path)}
        advance(len(cases) - len(missing))
        made = ((make(), partial(_write, path, advance)) for path, make in missing.items())
        yield from run_exactly(runtime, made, max_tokens)
        return [ExactAnswer(**json.loads(path.read_bytes())) for path in paths]

    def kept(self, runtime: Runtime, name: object, measure: Work[regression.Sums]) -> Work[regression.Sums]:
        """For a measurement of the model and its stored KV, which the profile has no part in."""
        identity = (self._setup, runtime.model.fingerprint, describe(runtime.model), runtime.segment_keys.recipe)
        path = self._folder / f"{_hash((identity, runtime.segment_keys.kv_dtype, name))}.safetensors"
        if not self._has(path):
            content = regression.serialize((yield from measure))
            yield from aside(partial(write_atomically, path, content))
        return regression.deserialize(path.read_bytes())

    def _path(self, identity: object) -> Path:
        return self._folder / f"{_hash(identity)}.json"

    def _ratios(self, runtime: Runtime, case: Case, settings: BlendSettings) -> object:
        """What the profile's ratios come to, so that a change to one that the case does not use runs nothing again."""
        if settings.mode == "auto":  # its plan also depends on rates, which differ a little in each run
            return runtime.planner.profile.ratios, runtime.planner.profile.alike_ratio
        self._withhold(runtime, case)
        return runtime.planner.plan(case.prompt, replace(settings, prefix_cache=False)).reused

    def _withhold(self, runtime: Runtime, case: Case) -> None:
        self._store.withheld = {runtime.segment_keys.key(case.prompt.scope, segment) for segment in case.unstored}

    def _ready(self, runtime: Runtime, cases: Sequence[Case]) -> Iterator[tuple[Case, Reference]]:
        """When a case is given to be timed, its KV is not in the page cache."""
        for case in cases:
            reference = self._references.get(case.prompt)
            self._withhold(runtime, case)
            if self._timed:
                stored = (lookup for lookup in runtime.planner.look_up(case.prompt) if lookup.stored)
                drop_page_cache(runtime.store.disk.path(lookup.key) for lookup in stored)
            yield case, reference


def _write(path: Path, advance: Callable[[int], None], result: Trial | ExactAnswer) -> Work[None]:
    yield from aside(partial(write_atomically, path, json.dumps(asdict(result)).encode()))
    advance(1)


def _hash(identity: object) -> str:
    return hashlib.sha256(repr(identity).encode()).hexdigest()


def _code_hash() -> str:
    """The blender's alone, since it computes all that a result holds."""
    digest = hashlib.sha256()
    for path in sorted(Path(str(resources.files("blender"))).rglob("*")):
        if path.suffix in (".py", ".h", ".cpp"):
            digest.update(path.read_bytes())
    return digest.hexdigest()
