"""Deals the questions of a many-question file into contexts of another length, and prints them as JSONL.

    python -m benchmarks.regroup many-xquad.jsonl --tokens 1200 --support xquad-1k.jsonl > short.jsonl

A question goes with the paragraphs that answer it. Files given with --support name these, with "supporting": true on a
question's documents. For any other question it is the paragraph that holds its answer and most of its words.
"""

import argparse
import json
import random
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from blender.settings import DEFAULT_MODEL
from blender.tokenizer.tokenizer import Tokenizer

Row = dict[str, Any]


def read(path: Path) -> list[Row]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.lower()))


def needed(question: Row, documents: list[Row], support: dict[str, set[str]]) -> list[Row]:
    if named := [one for one in documents if one["text"] in support.get(question["question"], ())]:
        return named
    asked, answer = words(question["question"]), question["answers"][0]
    return [max(documents, key=lambda one: (answer in one["text"], len(asked & words(one["text"]))))]


def shuffled(rows: list[Row]) -> list[Row]:
    return random.Random(0).sample(rows, len(rows))


def regroup(lines: list[Row], tokens: int, support: dict[str, set[str]]) -> Iterator[tuple[list[Row], list[Row]]]:
    """Each context's documents and questions. What is left at the end fills no context, and is dropped."""
    tokenizer = Tokenizer(DEFAULT_MODEL)
    documents: dict[str, Row] = {}
    questions: list[Row] = []
    for line in lines:
        own = [(needed(question, line["documents"], support), question) for question in line["questions"]]
        for paragraphs, question in sorted(own, key=lambda pair: line["documents"].index(pair[0][0])):
            grown = documents | {one["text"]: one for one in paragraphs}
            if len(grown) > len(documents) > 0 and len(tokenizer.encode("\n\n".join(grown)).ids) > tokens * 1.03:
                yield shuffled(list(documents.values())), shuffled(questions)
                grown, questions = {one["text"]: one for one in paragraphs}, []
            documents = grown
            questions.append(question)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--tokens", type=int, required=True)
    parser.add_argument("--support", type=Path, nargs="*", default=[])
    given = parser.parse_args()
    support = {
        line["question"]: {one["text"] for one in line["documents"] if one.get("supporting")}
        for path in given.support
        for line in read(path)
    }
    for documents, questions in regroup(read(given.file), given.tokens, support):
        print(json.dumps({"documents": documents, "questions": questions}))


if __name__ == "__main__":
    main()
