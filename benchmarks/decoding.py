"""One stream's decoding, on an idle machine.

python -m benchmarks.decoding rate model.gguf --peer-url http://127.0.0.1:8091
python -m benchmarks.decoding lookup questions.jsonl
python -m benchmarks.decoding schema
"""

import json
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from blender.settings import DEFAULT_MODEL
from blender.tokenizer.tokenizer import Tokenizer
from service.child_server import child_server
from service.client import Client
from service.measure.benchmark.workload import make_rounds
from service.measure.questions.files import read_questions
from service.measure.questions.question import sample_questions
from service.prompts.builder import PromptBuilder

_COMMON = {"blend": {"mode": "full"}, "chat_template_kwargs": {"enable_thinking": False}}
_SYSTEM = "You are a helpful assistant. Answer from the documents."
_FREE = (
    "Write a short story about a lighthouse keeper.",
    "Explain why the sky is blue.",
    "Give me advice on learning to cook.",
    "Describe a walk through a city at night.",
    "What should I think about before I adopt a dog?",
    "Write a letter to a friend who has moved abroad.",
)

app = typer.Typer(add_completion=False)


@contextmanager
def served(model: str, *options: str) -> Iterator[Client]:
    with (
        tempfile.TemporaryDirectory(dir=".") as store,
        child_server(["--model", model, "--store", store, "--port", "0", "--no-learn", *options], log=len) as server,
        closing(Client(server.url)) as client,
    ):
        yield client


def race(contenders: dict[str, tuple[Client, dict[str, Any]]], bodies: Sequence[dict[str, Any]]) -> dict[str, float]:
    """Tokens a second after the first, over all answers. Each contender adds its own fields, and they take turns."""
    tokens, seconds = defaultdict[str, int](int), defaultdict[str, float](float)
    for body in bodies:
        for name, (client, own) in contenders.items():
            answer = client.ask(_COMMON | body | own)
            if answer.tokens_per_second:
                tokens[name] += (later := answer.last_chunk["usage"]["completion_tokens"] - 1)
                seconds[name] += later / answer.tokens_per_second
    return {name: round(tokens[name] / seconds[name], 2) for name in contenders}


@app.command()
def rate(
    model: str,
    peer_url: Annotated[str, typer.Option()],
    tokens: list[int] | None = None,
    repeats: int = 3,
    new_tokens: int = 48,
) -> None:
    """Beside a server of the same file. Decoding is dense, and prompt lookup and tuning are off."""
    builder = PromptBuilder(Tokenizer(model), 1 << 20)
    with served(model, "--speculative-tokens", "0", "--no-tune") as client, closing(Client(peer_url)) as peer:
        for length in tokens or (500, 4000):
            (question,) = make_rounds(sample_questions(1), length, 1, builder)
            question = replace(question, text="Retell all of this at length.")
            messages = [{"role": one.role, "content": one.text} for one in question.messages(_SYSTEM)]
            body = {"messages": messages, "max_tokens": new_tokens, "ignore_eos": True}
            runs = [race({"kvblend": (client, {}), "peer": (peer, {})}, [body]) for _ in range(repeats)]
            medians = {name: statistics.median(run[name] for run in runs) for name in runs[0]}
            print(json.dumps({"tokens": length, **medians, "runs": runs}), flush=True)


@app.command()
def lookup(file: Path, model: str = DEFAULT_MODEL, limit: int = 24, new_tokens: int = 96) -> None:
    """With and without prompt lookup, on the file's first questions and on requests without documents."""
    asked = [one.messages(_SYSTEM) for one in read_questions(file, limit=limit)]
    kinds = {
        "answers from documents": [[{"role": one.role, "content": one.text} for one in own] for own in asked],
        "free text": [[{"role": "user", "content": text}] for text in _FREE],
    }
    with ExitStack() as stack:
        options = {"without": ("--speculative-tokens", "0"), "with": ()}
        servers = {name: (stack.enter_context(served(model, *own)), dict[str, Any]()) for name, own in options.items()}
        for kind, chats in kinds.items():
            rates = race(servers, [{"messages": messages, "max_tokens": new_tokens} for messages in chats])
            print(json.dumps({"kind": kind, **rates, "gain": round(rates["with"] / rates["without"], 3)}), flush=True)


@app.command()
def schema(model: str = DEFAULT_MODEL, repeats: int = 3, new_tokens: int = 96) -> None:
    """With and without a JSON schema that the answer does not complete. Prompt lookup is off."""
    fields = {"title": {"type": "string"}, "minutes": {"type": "integer"}, "kind": {"enum": ["fact", "advice"]}}
    step = {"type": "object", "properties": fields, "required": [*fields], "additionalProperties": False}
    formatted = {"structured_outputs": {"json": {"type": "array", "items": step, "minItems": new_tokens}}}
    chats = [[{"role": "user", "content": f"{text} Answer as a list in JSON."}] for text in _FREE] * repeats
    with served(model, "--speculative-tokens", "0") as client:
        contenders: dict[str, tuple[Client, dict[str, Any]]] = {
            "without": (client, {"ignore_eos": True}),
            "with": (client, formatted),
        }
        rates = race(contenders, [{"messages": messages, "max_tokens": new_tokens} for messages in chats])
    print(json.dumps(rates | {"cost": round(1 - rates["with"] / rates["without"], 3)}))


if __name__ == "__main__":
    app()
