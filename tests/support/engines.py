"""Drives the engine's loop without its thread."""

import threading
from collections import defaultdict
from concurrent import futures

from blender.engine.loop import EngineLoop
from blender.engine.request import Request
from blender.settings import BlendSettings, MemorySettings, Sampling, SchedulerSettings
from blender.specs import MOST_STATES

FULL, BLEND = BlendSettings("full"), BlendSettings("blend", 0.2)


class Heard:
    def __init__(self, on_token=lambda heard: None):
        self.tokens, self.logits, self.ended = defaultdict(list), defaultdict(list), []
        self.report, self.error, self.on_token = None, None, on_token
        self.stops = {}
        self.cancelled = self.paused = self.sparse = False

    def begin(self):
        pass

    def prefilled(self, prompt, report):
        self.report = report

    def token(self, choice, token, logits):
        self.tokens[choice].append(token)
        self.logits[choice].append(logits.cpu())
        self.on_token(self)

    def end(self, choice, reason, *, sparse):
        self.ended.append(choice)
        self.sparse |= sparse

    def fail(self, error):
        self.error = error


def ask(prompt, blend=FULL, tokens=20, choices=1, heard=None):
    return Request([prompt], blend, Sampling(tokens, seed=1), choices, heard or Heard())


class Loop(EngineLoop):
    """Unless it `runs_during_reads`, a read takes no steps, so their order does not depend on the disk's speed."""

    def __init__(self, rig, *requests, runs_during_reads=False, **settings):
        self._runs_during_reads = runs_during_reads
        self._woken = threading.Semaphore(0)
        super().__init__(rig.runtime, SchedulerSettings(**settings), self._woken.release)
        self.add(*requests)

    def add(self, *requests):
        for request in requests:
            self.scheduler.add(request)

    def step(self):
        if not self._runs_during_reads:
            futures.wait([prefill.awaited for prefill in self.scheduler.prefills if prefill.awaited])
        return super().step()

    def until(self, condition):
        """Returns the number of steps that it took."""
        steps = 0
        while not condition():
            steps += 1
            assert self.step() or condition() or self._woken.acquire(timeout=20)
        return steps

    def drain(self):
        self.until(lambda: not self.scheduler.queue.requests())


def run(rig, *requests, **settings):
    """Each request joins when the one before it has two tokens. Every block must come back."""
    loop = Loop(rig, **settings)
    for request in requests:
        loop.add(request)
        loop.until(lambda one=request: len(one.listener.tokens[0]) > 1 or not loop.scheduler.queue.of(one))
    loop.drain()
    loop.scheduler.forget("default")
    assert rig.runtime.pool.free == rig.runtime.pool.blocks
    return loop.scheduler


def blocks(rig, count):
    config = rig.runtime.pool.config
    return MemorySettings((count * len(config.groups) + MOST_STATES * config.state_blocks) * config.block_bytes)
