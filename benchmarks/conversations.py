"""Six-turn conversations on 3,000 tokens of passages. The file needs at least six contexts with many questions each.

python -m benchmarks.conversations speed questions.jsonl --peer-url http://127.0.0.1:8091
python -m benchmarks.conversations quality questions.jsonl
"""

import json
import random
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from enum import StrEnum
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
import typer

from blender.engine.runtime import Runtime
from blender.loading.checkpoint import Checkpoint
from blender.prompt import Prompt
from blender.settings import DEFAULT_MODEL, BlendSettings, ModelSettings
from blender.startup import build_model
from blender.tokenizer.tokenizer import Tokenizer
from blender.work import finish
from service.child_server import child_server
from service.client import Client, TimedAnswer
from service.measure.questions.files import read_questions
from service.measure.questions.question import Question
from service.measure.settings import ANSWER_TOKENS
from service.measure.trials.greedy import greedy
from service.measure.trials.reference import Reference, References
from service.measure.trials.stored import precompute_all
from service.measure.trials.trial import follow
from service.prompts.builder import PromptBuilder
from service.prompts.messages import Message
from storage.catalog.catalog import Catalog
from storage.document import Document
from storage.keys import Scope
from storage.kv.segment_store import SegmentStore

_TURNS, _TOKENS = 6, 3000
_SYSTEM = "You are a helpful assistant. Answer from the documents."
_SETTLE_SECONDS = 30  # kvblend's spare-time work must not slow the peer

app = typer.Typer(add_completion=False)


class Form(StrEnum):
    SYSTEM = "system"
    """Each turn's passages stand in the system message."""
    USER = "user"
    """They stand in the user's message, and the history has only the questions."""
    FIXED = "fixed"
    """One document stands in the system message throughout."""


def _contexts(file: Path, tokenizer: Tokenizer) -> list[list[Question]]:
    """Each context cut to length, with the questions whose label is still in it, in random order."""
    grouped, contexts = defaultdict(list), []
    for question in read_questions(file):
        grouped[tuple(document.body for document in question.documents)].append(question)
    for bodies, questions in grouped.items():
        ends = accumulate(len(tokenizer.encode(body).ids) for body in bodies)
        kept = [Document(body) for body, end in zip(bodies, ends, strict=True) if end <= _TOKENS + 60]
        text = "\n".join(document.body for document in kept)
        own = [replace(one, documents=kept) for one in questions if any(label in text for label in one.answers)]
        contexts.append(random.Random(0).sample(own, len(own)))
    return contexts


def _conversation(contexts: Sequence[Sequence[Question]], form: Form, number: int) -> list[Question]:
    if form != Form.FIXED:
        return [own[number] for own in contexts[:_TURNS]]
    questions = contexts[number % len(contexts)][number // len(contexts) * _TURNS :][:_TURNS]
    document = Document("\n\n".join(document.body for document in questions[0].documents))
    return [replace(question, documents=[document]) for question in questions]


def _messages(form: Form, questions: Sequence[Question], answers: Sequence[str]) -> list[Message]:
    """For the turn after these answers."""
    now, history = questions[len(answers)], []
    for question, answer in zip(questions, answers, strict=False):
        history += [Message("user", question.text), Message("assistant", answer)]
    if form == Form.USER:
        return [Message("system", _SYSTEM), *history, Message("user", now.text, now.documents)]
    return [Message("system", _SYSTEM, now.documents), *history, Message("user", now.text)]


def _talk(client: Client, form: Form, questions: Sequence[Question]) -> Iterator[TimedAnswer]:
    """As an unchanged client sends it, with no pause between turns."""
    answers: list[str] = []
    for _ in questions:
        messages = [{"role": one.role, "content": one.text} for one in _messages(form, questions, answers)]
        yield (answer := client.ask({"messages": messages, "max_tokens": ANSWER_TOKENS}))
        answers.append(answer.text)


@app.command()
def speed(file: Path, peer_url: str | None = None, model: str = DEFAULT_MODEL, conversations: int = 1) -> None:
    """Over HTTP, on stored documents. The servers take turns, a conversation at a time."""
    contexts, chance = _contexts(file, Tokenizer(model)), random.Random(0)
    figures: dict[str, dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))
    with ExitStack() as stack:
        store = stack.enter_context(tempfile.TemporaryDirectory(dir="."))
        server = stack.enter_context(child_server(["--model", model, "--store", store, "--port", "0"], log=len))
        urls = {"kvblend": server.url} | ({"peer": peer_url} if peer_url else {})
        clients = {name: stack.enter_context(closing(Client(url))) for name, url in urls.items()}
        for form, number in ((form, number) for form in Form for number in range(conversations)):
            questions = [
                replace(question, documents=chance.sample(question.documents, len(question.documents)))
                for question in _conversation(contexts, form, number)
            ]
            clients["kvblend"].precompute([one for question in questions for one in question.documents], "default")
            for name, client in clients.items():
                own = figures[f"{form}, {name}"]
                for question, answer in zip(questions, _talk(client, form, questions), strict=True):
                    usage = answer.last_chunk["usage"]
                    own["first_token_seconds"].append(round(answer.first_token_seconds, 3))
                    own["computed"].append(usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"])
                    own["right"].append(question.is_met_by(answer.text))
                time.sleep(_SETTLE_SECONDS if form == Form.FIXED and name == "kvblend" else 0)
    print(json.dumps(figures))


def _blend_turn(runtime: Runtime, prompt: Prompt, reference: Reference) -> tuple[float, str]:
    """Its KL and its own answer. The turn that it keeps has the reference's answer, which the next prompt repeats."""
    model, settings, start, forced = runtime.model, BlendSettings(), len(prompt.tokens), reference.answer[:-1]
    finish(precompute_all(runtime, prompt))
    prefill = finish(runtime.prefiller.prefill(prompt, settings))
    with prefill.cache as cache:
        with cache.fork(start) as own:
            answer, _ = greedy(model, own, start, prefill.logits, ANSWER_TOKENS)
        logits = torch.cat([prefill.logits, *([finish(follow(cache, start, forced, None))] if forced else [])])
        runtime.conversations.keep_turn(prompt, settings, forced, cache, prefill.provenance)
    return reference.kl(logits), model.tokenizer.decode(answer)


@app.command()
def quality(
    file: Path,
    model: str = DEFAULT_MODEL,
    form: list[Form] | None = None,
    conversations: int = 4,
    cache: Path = Path("kvblend-eval/cache"),
) -> None:
    """`mode: auto` against float32 full prefill, whose answers make up the history. No KV is made exact meanwhile."""
    checkpoint = Checkpoint.load(model)
    built, profile = build_model(checkpoint, ModelSettings(model))
    builder, decode = PromptBuilder(built.tokenizer, built.geometry.max_model_len), built.tokenizer.decode
    references = References(
        cache / "references", checkpoint.fingerprint, "float32", lambda: checkpoint.build("auto", "float32")
    )
    contexts = _contexts(file, built.tokenizer)
    with closing(Catalog(cache)) as catalog:
        runtime = Runtime.assemble(built, profile, SegmentStore(catalog.disk, 0), profile.kv_dtype)
        for own in form or Form:
            talks = [_conversation(contexts, own, number) for number in range(conversations)]
            prompts: list[list[Prompt]] = [[] for _ in talks]
            for _ in range(_TURNS):  # a turn at a time, so that conversations on one context share its full prefill
                for questions, earlier in zip(talks, prompts, strict=True):
                    answers = [decode(references.get(prompt).answer) for prompt in earlier]
                    earlier.append(builder.chat(_messages(own, questions, answers), Scope()).prompt)
                finish(references.prepare([earlier[-1] for earlier in prompts]))
            kls, right = [], []
            for questions, turns in zip(talks, prompts, strict=True):
                runtime.conversations.forget(Scope().tenant)
                for question, prompt in zip(questions, turns, strict=True):
                    kl, answer = _blend_turn(runtime, prompt, reference := references.get(prompt))
                    kls.append(kl)
                    right.append((question.is_met_by(decode(reference.answer)), question.is_met_by(answer)))
            figures = {"form": own, "turns": len(kls), "kl": statistics.fmean(kls)}
            figures["kl_by_turn"] = [round(statistics.fmean(kls[turn::_TURNS]), 4) for turn in range(_TURNS)]
            figures["right"] = {"full": sum(full for full, _ in right), "blend": sum(blend for _, blend in right)}
            figures["lost"], figures["gained"] = right.count((True, False)), right.count((False, True))
            print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    app()
