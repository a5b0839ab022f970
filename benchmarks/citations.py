"""Whether citations point at the sentence with the label, and what they cost.

    python -m benchmarks.citations questions.jsonl answers.jsonl --url http://127.0.0.1:8000

The first file is one for `kvblend eval`. The server's answers are added to the second, as lines with an `id` and an
`answer`. Without --url, those that it has already are scored.
"""

import argparse
import json
import re
import statistics
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from service.citations.overlap import Overlap
from service.citations.sentences import sentences_of
from service.citations.sources import Quote, Source
from service.client import Client
from service.measure.questions.files import read_questions
from service.measure.questions.question import SYSTEM, Question

_TOKENS = 32
_DASHES = re.compile("[-\u2010-\u2014]")
_NUMBER = re.compile(r"\d+(?:,\d{3})*")


def _request(question: Question, options: argparse.Namespace) -> dict[str, Any]:
    return {
        "messages": [{"role": "system", "content": options.system}, {"role": "user", "content": question.content}],
        "documents": [{"text": document.text, "title": document.title} for document in question.documents],
        "blend": {"mode": options.mode},
        "max_tokens": _TOKENS,
    }


def _answers(path: Path) -> dict[str, str]:
    lines = path.read_text().splitlines() if path.exists() else []
    return {one["id"]: one["answer"] for one in map(json.loads, lines)}


def _ask(client: Client, questions: Sequence[Question], options: argparse.Namespace) -> None:
    known = _answers(options.answers)
    for question in questions:
        if question.id not in known:
            answer = client.ask(_request(question, options))
            with options.answers.open("a") as file:
                print(json.dumps({"id": question.id, "answer": answer.text}), file=file)


def _time(client: Client, questions: Sequence[Question], options: argparse.Namespace) -> None:
    """Each is asked with citations and without, in changing order and after once to fill the caches."""
    seconds: dict[bool, list[tuple[float, float]]] = {False: [], True: []}
    for number, question in enumerate(questions):
        request = _request(question, options)
        client.ask(request | {"max_tokens": 1})
        for is_cited in (False, True) if number % 2 else (True, False):
            started = time.perf_counter()
            answer = client.ask(request | {"citations": is_cited})
            seconds[is_cited].append((answer.first_token_seconds, time.perf_counter() - started))
    for index, name in enumerate(("first token", "whole answer")):
        added = [cited[index] - plain[index] for plain, cited in zip(seconds[False], seconds[True], strict=True)]
        plain = statistics.median(one[index] for one in seconds[False])
        print(f"{name}: median {1000 * plain:.0f} ms, to which citations add {1000 * statistics.median(added):.1f} ms")


def cite(question: Question, answer: str) -> list[tuple[str, Quote | None]]:
    """As a server does."""
    overlap = Overlap([Source.of_document(document) for document in question.documents], question.content)
    sentences = [answer[start:end] for start, end in sentences_of(answer, may_be_wrapped=False)]
    return [(sentence, overlap.trace(sentence)) for sentence in sentences]


def _numbers(text: str) -> set[str]:
    return {number.replace(",", "") for number in _NUMBER.findall(text)}


def _is_right_record(question: Question, quote: Quote) -> bool:
    """It has the label, and a word with a capital from the question that no other document has."""
    names = set(re.findall(r"\b[A-Z]\w+", question.text))
    own = [name for name in names if sum(name in document.text for document in question.documents) == 1]
    return question.is_met_by(quote.source.text) and any(name in quote.source.text for name in own)


def outcomes(question: Question, answer: str, cited: Sequence[tuple[str, Quote | None]]) -> Iterator[str]:
    """A right answer is judged by its first sentence that has the label, and a wrong one by its figures."""
    if question.is_met_by(answer):
        quote = next((quote for sentence, quote in cited if question.is_met_by(sentence)), None)
        yield "right answers"
        if quote is None:
            yield "right answers: no source"
            return
        if question.is_met_by(quote.text):
            yield "right answers: the cited sentence has the label"
        if question.is_met_by(quote.text) or question.is_met_by(_DASHES.sub(" ", quote.text)):
            yield "right answers: the cited sentence has the label, if dashes part words"
        if _is_right_record(question, quote):
            yield "right answers: cited in the record that the question names"
    elif any(_numbers(label) for label in question.answers):
        yield from _wrong_figures(question, cited)


def _wrong_figures(question: Question, cited: Sequence[tuple[str, Quote | None]]) -> Iterator[str]:
    """Of the first sentence with a figure that is neither in the question nor in a label."""
    context = _numbers(" ".join(document.body for document in question.documents))
    for sentence, quote in cited:
        figures = _numbers(re.sub(r"^\d+\. ", "", sentence)) - _numbers(" ".join([question.text, *question.answers]))
        if figures:
            kind = "wrong figures from the context" if figures <= context else "wrong figures that stand nowhere"
            yield kind
            if quote is None:
                yield f"{kind}: no source"
            else:
                yield f"{kind}: cited with a sentence that {'has' if figures & _numbers(quote.text) else 'lacks'} it"
            return


def _score(questions: Sequence[Question], answers: dict[str, str]) -> None:
    counts, seconds = Counter[str](), []
    for question in questions:
        if question.id in answers:
            started = time.thread_time()
            cited = cite(question, answers[question.id])
            seconds.append(time.thread_time() - started)
            counts.update(outcomes(question, answers[question.id], cited))
    if not seconds:
        raise SystemExit("There are no answers to these questions yet. Give --url.")
    print(f"{len(seconds)} answers, each cited in a median of {1000 * statistics.median(seconds):.1f} ms of one core")
    for name, count in sorted(counts.items()):
        print(f"{count:5} {name}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("questions", type=Path)
    parser.add_argument("answers", type=Path)
    parser.add_argument("--url")
    parser.add_argument("--system", default=SYSTEM)
    parser.add_argument("--mode", default="auto", help="blend.mode")
    parser.add_argument("--limit", type=int, help="only the file's first questions")
    parser.add_argument("--timed", type=int, default=0, help="time so many with citations and without")
    options = parser.parse_args()
    if options.timed and not options.url:
        parser.error("--timed needs --url")
    questions = read_questions(options.questions)[: options.limit]
    if options.url:
        with closing(Client(options.url)) as client:
            _ask(client, questions, options)
            if options.timed:
                _time(client, questions[: options.timed], options)
    _score(questions, _answers(options.answers))


if __name__ == "__main__":
    main()
