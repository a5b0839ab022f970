"""Turns of a conversation, one after another through the engine's loop."""

import json
from dataclasses import dataclass, replace

import torch

from blender.method.report import Report
from blender.prompt import Prompt
from blender.runner import extend
from blender.work import finish
from service.prompts.layout import Finding
from service.prompts.messages import Message
from storage.keys import Scope
from tests.support.engines import Loop, ask
from tests.support.rig import DOCUMENTS

WORDS = " ".join(document.text for document in DOCUMENTS).split()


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

    def scripted(self, messages, settings, answer, **fields):
        """A turn in which the model writes this answer. `fields` are the prompt's."""
        runtime = self.rig.runtime
        prompt = replace(self.rig.builder.chat(messages, Scope(), self.finding).prompt, **fields)
        tokens = self.rig.model.tokenizer.encode(answer).ids
        prefill = finish(runtime.prefiller.prefill(prompt, settings, room=len(tokens)))
        with prefill.cache as cache:
            finish(extend(cache, tokens, len(prompt.tokens)))
            runtime.conversations.keep_turn(prompt, settings, tokens, cache, prefill.provenance, answer)
        return Turn(prompt, tokens, prefill.logits[0], prefill.report, sparse=False)

    def idle(self, steps):
        for _ in range(steps):
            if self.loop.has_spare_work:
                self.loop.spare_step()

    def close(self):
        """Every block must come back."""
        self.loop.scheduler.forget("default")
        assert self.rig.runtime.pool.free == self.rig.runtime.pool.blocks


def next_messages(chance, earlier):
    """A new conversation, or a branch of an earlier one that is edited or goes on."""

    def words(most=12):
        return " ".join(chance.choices(WORDS, k=chance.randint(1, most)))

    def passages():
        return chance.sample(DOCUMENTS, chance.randint(0, 3))

    def system():
        return Message("system", "\n\n".join(["Be brief.", *(document.body for document in passages())]))

    short = [messages for messages in earlier if sum(len(message.text) for message in messages) < 2000]
    if not short or chance.random() < 0.15:
        return [system(), Message("user", words(), passages())]
    *messages, answer = chance.choice(short[-3:])
    match chance.choice(["go on", "go on", "quote", "edit", "again", "other question", "other passages", "tool"]):
        case "quote":
            answer = Message("assistant", f"{answer.content} {chance.choice(DOCUMENTS).text[10:140]}")
        case "edit":
            at = chance.randrange(len(messages))
            messages[at] = Message(messages[at].role, words(40))
        case "again":
            return messages
        case "other question":
            return [*messages[:-1], Message("user", words(), messages[-1].documents)]
        case "other passages":
            messages[0] = system()
        case "tool":
            return [*messages, answer, Message("tool", json.dumps([document.body for document in passages()]))]
    return [*messages, answer, Message("user", words(), passages()[: chance.randint(0, 1)])]
