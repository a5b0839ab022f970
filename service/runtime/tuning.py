"""A server whose model has no profile measures one in spare time, or takes the one that another has measured."""

import asyncio
import logging
import shutil
from contextlib import ExitStack, closing
from functools import partial
from typing import Literal

from blender.engine.runtime import Runtime
from blender.profile import Profile, ProfileSource, read_tuned
from blender.startup import in_force
from blender.work import Work, aside
from service.engine import EngineClient
from service.measure.calibration.progress import Progress
from service.measure.calibration.steps import Aim, Calibration
from service.measure.trials.laboratory import Laboratory
from service.settings import ServerSettings
from storage.allocator import release_freed_memory
from storage.catalog.catalog import Catalog
from storage.errors import StoreError

_POLL_SECONDS = 2
_RETRY_SECONDS = 60

log = logging.getLogger(__name__)


class Tuner:
    """Use it on the event loop."""

    def __init__(self, settings: ServerSettings, engine: EngineClient, catalog: Catalog) -> None:
        self._model = settings.model
        self._engine = engine
        self._profiles = catalog.profiles
        self._folder = catalog.disk.root / "tuning"
        self._is_on = settings.tune
        self._doing: Progress | str = "preparing the built-in text"

    @property
    def state(self) -> ProfileSource | Literal["tuning"]:
        source = self._engine.thread.profile.source
        return "tuning" if source == "none" and self._is_on else source

    @property
    def progress(self) -> str | None:
        return str(self._doing) if self.state == "tuning" else None

    async def run(self) -> None:
        await self._engine.until_loaded()
        if self.state == "none":
            log.warning("%s has no profile, so `auto` is exact. `kvblend calibrate` makes one.", self._model.model)
        if self.state != "tuning":
            return
        log.info("%s has no profile, so `auto` is exact until it has been tuned in spare time.", self._model.model)
        try:
            profile = await self._until_tuned()
        except Exception:
            log.exception("Tuning failed, so `auto` stays exact.")
            self._is_on = False
            return
        await asyncio.to_thread(shutil.rmtree, self._folder, ignore_errors=True)
        release_freed_memory()
        self._engine.thread.adopt(in_force(profile, self._model, has_int8=self._engine.info.has_int8))
        log.info("Tuned. The ratios by context length are %s.", profile.ratios)

    async def _until_tuned(self) -> Profile:
        while True:
            try:
                profile = await self._tune_or_wait()
                if profile:
                    return profile
            except (StoreError, OSError) as error:
                self._doing = "waiting for the store"
                log.warning("Tuning goes on in %s s. %s", _RETRY_SECONDS, error)
                await asyncio.sleep(_RETRY_SECONDS)

    async def _tune_or_wait(self) -> Profile | None:
        """Of the servers that share a store, one tunes. The others get None until its profile is there."""
        fingerprint = self._engine.thread.profile.fingerprint
        with ExitStack() as stack:
            is_ours = await asyncio.to_thread(stack.enter_context, self._profiles.claim(fingerprint))
            profile = read_tuned(await asyncio.to_thread(self._profiles.get, fingerprint))
            if profile:
                return profile
            if is_ours:
                tuned = await asyncio.wrap_future(self._engine.thread.in_spare_time(self._tune))
                content = tuned.to_bytes()
                await asyncio.to_thread(self._profiles.put, fingerprint, content)
                return read_tuned(content)
        self._doing = "another server is tuning for all"
        await asyncio.sleep(_POLL_SECONDS)
        return None

    def _tune(self, runtime: Runtime) -> Work[Profile]:
        laboratory = yield from aside(partial(Laboratory, runtime.model, self._folder, None, timed=False))
        with closing(laboratory):
            aim = Aim(forces_int8=bool(self._model.int8))
            profile = yield from Calibration(laboratory, runtime, aim).run(self._report)
        log.info("%s results came from before a restart.", laboratory.trials.resumed)
        return profile

    def _report(self, progress: Progress) -> None:
        self._doing = progress
        log.info("Tuning, %s", str(progress))
