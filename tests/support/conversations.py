"""Turns of a conversation, one after another through the engine's loop."""

from dataclasses import dataclass

import torch

from blender.method.report import Report
from blender.prompt import Prompt
from service.prompts.layout import Finding
from storage.keys import Scope
from tests.support.engines import Loop, ask


def always_blend(rig):
    """A tiny model is so quick that `auto` would seldom think it worth while."""
    rates = rig.runtime.planner.rates
    rates.pass_seconds, rates.row_seconds, rates.disk_bytes_per_second = 0, 1, 1e12
    rates.observe_compute = rates.observe_load = lambda *_: None


@dataclass
class Turn:
    prompt: Prompt
    answer: list[int]
    logits: torch.Tensor
    report: Report
    sparse: bool

    @property
    def computed(self):
        return len(self.prompt.tokens) - self.report.cached_tokens

    @property
    def sources(self):
        return [span.source for span in self.report.spans]

    @property
    def recomputed(self):
        pairs = zip(self.prompt.spans, self.report.spans, strict=True)
        return {span.positions[index] for span, done in pairs for index in done.recomputed}


class Talk:
    def __init__(self, rig, finding=None):
        self.rig, self.loop, self.finding = rig, Loop(rig), finding or Finding()
        self.decode = rig.model.tokenizer.decode

    def run(self, prompt, settings, tokens=6):
        self.loop.add(request := ask(prompt, settings, tokens))
        self.loop.drain()
        heard = request.listener
        if heard.error:
            raise heard.error
        return Turn(prompt, heard.tokens[0], heard.logits[0][0], heard.report, heard.sparse)

    def chat(self, messages, settings, tokens=6):
        return self.run(self.rig.builder.chat(messages, Scope(), self.finding).prompt, settings, tokens)

    def close(self):
        """Every block must come back."""
        self.loop.scheduler.forget("default")
        assert self.rig.runtime.pool.free == self.rig.runtime.pool.blocks
