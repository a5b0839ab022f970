"""Twenty turns of an agent whose history moves in each of them.

python -m benchmarks.agents speed questions.jsonl --peer-url http://127.0.0.1:8091
python -m benchmarks.agents quality questions.jsonl
"""

import json
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import typer

from benchmarks.agent_scripts import ASKED_AT, TURNS, Script, Shape
from blender.engine.runtime import Runtime
from blender.loading.checkpoint import Checkpoint
from blender.method.prefill import Prefill
from blender.prompt import Prompt
from blender.settings import DEFAULT_MODEL, BlendSettings, MemorySettings, ModelSettings, Quantization
from blender.startup import build_model
from blender.tokenizer.tokenizer import Tokenizer
from blender.work import finish
from service.child_server import child_server
from service.client import Client
from service.measure.questions.files import read_questions
from service.measure.trials.greedy import greedy
from service.measure.trials.trial import follow
from service.prompts.builder import PromptBuilder
from service.prompts.messages import Message
from storage.catalog.catalog import Catalog
from storage.keys import Scope
from storage.kv.segment_store import SegmentStore

_MOVING = [Shape.WINDOW, Shape.COMPACTION, Shape.CLOCK]
_ANSWER_TOKENS = 16
_AUTO, _FULL = BlendSettings(), BlendSettings("full")

app = typer.Typer(add_completion=False)


@app.command()
def speed(
    file: Path,
    peer_url: list[str] | None = None,
    model: str = DEFAULT_MODEL,
    shape: list[Shape] | None = None,
    tokens: int = 4000,
) -> None:
    """Over HTTP. The servers take turns, a conversation at a time. Audits are off, or they would slow the peers."""
    questions, count = read_questions(file), Tokenizer(model).count
    with ExitStack() as stack:
        store = stack.enter_context(tempfile.TemporaryDirectory())
        arguments = ["--model", model, "--store", store, "--port", "0", "--audit-share", "0"]
        urls = {"kvblend": stack.enter_context(child_server(arguments, log=len)).url} | {u: u for u in peer_url or ()}
        for own in shape or _MOVING:
            script = Script(questions, count, tokens, list(Shape).index(own), files=False)
            for name, url in urls.items():
                figures = defaultdict(list)
                with closing(Client(url)) as client:
                    answers: dict[str, str] = {}
                    for turn in range(1, TURNS + 1):
                        messages = _with_answers(script.messages(own, turn)[:-1], answers)
                        answer = client.ask(
                            {"messages": messages, "min_tokens": _ANSWER_TOKENS, "max_tokens": _ANSWER_TOKENS}
                        )
                        answers[messages[-1]["content"]] = answer.text
                        length, details = map(
                            answer.last_chunk["usage"].get, ("prompt_tokens", "prompt_tokens_details")
                        )
                        figures["seconds"].append(round(answer.first_token_seconds, 3))
                        figures["tokens"].append(length)
                        figures["computed"].append(length - details["cached_tokens"])
                medians = {key: statistics.median(values[2:]) for key, values in figures.items()}
                print(json.dumps({"shape": own, "server": name, "from_turn_3": medians, **figures}), flush=True)


def _with_answers(messages: Sequence[Message], answers: Mapping[str, str]) -> list[dict[str, str]]:
    """The server's `answers`, by what they followed, take the place of the script's. Else no history would move."""
    sent = [{"role": one.role, "content": one.content} for one in messages]
    for before, message in pairwise(sent):
        message["content"] = answers.get(before["content"], message["content"])
    return sent


def _take_turn(runtime: Runtime, prompt: Prompt, answer: str) -> None:
    """As if the model had written the answer."""
    prompt, tokens = replace(prompt, scope=Scope(salt=_AUTO.mode)), runtime.model.tokenizer.encode(answer).ids
    prefill = finish(runtime.prefiller.prefill(prompt, _AUTO, room=len(tokens)))
    with prefill.cache as cache:
        finish(follow(cache, len(prompt.tokens), tokens, None))
        runtime.conversations.keep_turn(prompt, _AUTO, tokens, cache, prefill.provenance, answer)


def _prefill(runtime: Runtime, prompt: Prompt, settings: BlendSettings) -> Prefill:
    """Full prefill has a salt of its own, so that its KV serves no other request."""
    prompt = replace(prompt, scope=Scope(salt=settings.mode))
    prefill = finish(runtime.prefiller.prefill(prompt, settings, room=_ANSWER_TOKENS))
    runtime.conversations.keep_turn(prompt, settings, (), prefill.cache, prefill.provenance)
    return prefill


def _compare(runtime: Runtime, prompt: Prompt) -> tuple[float, list[str]]:
    """The KL over full prefill's answer, and the two answers."""
    start, answers, log_probs = len(prompt.tokens), list[Sequence[int]](), []
    for settings in (_FULL, _AUTO):
        prefill = _prefill(runtime, prompt, settings)
        with prefill.cache as cache:
            with cache.fork(start) as own:
                answers.append(greedy(runtime.model, own, start, prefill.logits, _ANSWER_TOKENS)[0])
            following = [finish(follow(cache, start, forced, None))] if (forced := answers[0][:-1]) else []
        log_probs.append(torch.cat([prefill.logits, *following]).float().log_softmax(-1))
    kl = torch.kl_div(log_probs[1], log_probs[0], log_target=True).sum(-1).mean()
    return float(kl), [runtime.model.tokenizer.decode(answer) for answer in answers]


def _replay(runtime: Runtime, script: Script, shape: Shape, most: int) -> Iterator[dict[str, Any]]:
    """A record for each question. They branch off the conversation, which goes on without them."""
    builder = PromptBuilder(runtime.model.tokenizer, runtime.model.geometry.max_model_len)
    runtime.conversations.forget(Scope().tenant)
    for turn in range(1, TURNS + 1):
        messages = script.messages(shape, turn)
        for answer in (-3, -1):  # the tool's call, and what the model makes of its result
            _take_turn(runtime, builder.chat(messages[:answer], Scope()).prompt, messages[answer].content)
        for tool, question in script.questions(shape, turn, most) if turn in ASKED_AT else ():
            asking = [*messages, Message("user", question.content)]
            kl, answers = _compare(runtime, builder.chat(asking, Scope()).prompt)
            full, auto = map(question.is_met_by, answers)
            yield {"turn": turn, "tool": tool, "kl": kl, "full": full, "auto": auto}


@app.command()
def quality(
    file: Path,
    model: str = DEFAULT_MODEL,
    quantization: Quantization | None = None,
    shape: list[Shape] | None = None,
    tokens: int = 2000,
    seed: list[int] | None = None,
    questions: int = 20,
) -> None:
    """`mode: auto` against `mode: full`, with questions at turns 3 and 20. No KV is made exact meanwhile."""
    built, profile = build_model(Checkpoint.load(model), ModelSettings(model, quantization=quantization))
    asked, count = read_questions(file), built.tokenizer.count
    with tempfile.TemporaryDirectory() as store, closing(Catalog(Path(store))) as catalog:
        memory = MemorySettings(4 << 30)
        runtime = Runtime.assemble(built, profile, SegmentStore(catalog.disk, 0), profile.kv_dtype, memory)
        for number, own in ((number, own) for number in seed or [0] for own in shape or _MOVING):
            script = Script(asked, count, tokens, len(Shape) * number + list(Shape).index(own), files=True)
            groups = defaultdict(list)
            for record in _replay(runtime, script, own, questions):
                groups[record["turn"], record["tool"]].append(record)
            for (turn, tool), records in groups.items():
                figures = {"shape": own, "turn": turn, "tool": tool, "questions": len(records)}
                figures |= {name: sum(record[name] for record in records) for name in ("full", "auto")}
                print(
                    json.dumps(figures | {"kl": round(statistics.fmean(one["kl"] for one in records), 4)}), flush=True
                )


if __name__ == "__main__":
    app()
