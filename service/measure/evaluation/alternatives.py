"""What blending is up against: exact prefill of the same passages in another order, or of only the best ones."""

import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from blender.engine.runtime import Runtime
from blender.work import finish
from service.measure.questions.question import Question
from service.measure.trials.laboratory import Laboratory
from service.measure.trials.trial import Case, ExactAnswer, Trial, exact_seconds
from service.prompts.builder import PromptBuilder
from service.prompts.messages import as_line
from service.search.embeddings import PASSAGES_A_TURN, Embeddings, load_embeddings
from service.search.searcher import Search, Searcher
from storage.catalog.catalog import Catalog, SegmentRow
from storage.document import Document, Passage
from storage.kv.references import in_parts

ANOTHER_ORDER = "another order"
FEWER_PASSAGES = "fewer passages"

_TENANT = "eval"

T = TypeVar("T")


def in_another_order(question: Question, builder: PromptBuilder) -> Question:
    """The order depends on the context alone, so that one prefill serves all of its questions."""
    if len(question.documents) > 1:
        return replace(question, documents=_shuffled(question.documents))
    passages = [passage for _, parts in _cut(question, builder) for passage in parts]
    if len(passages) < 2:
        return question
    return replace(question, documents=(), retrieved=_shuffled(passages))


def _shuffled(items: Sequence[T]) -> list[T]:
    """If chance leaves them in their order, the first goes last."""
    original = list(items)
    shuffled = random.Random(0).sample(original, len(original))
    if shuffled == original:
        return original[1:] + original[:1]
    return shuffled


def _cut(question: Question, builder: PromptBuilder) -> list[tuple[Document, list[Passage]]]:
    """Each document with its passages. One that was retrieved is a document of its own."""
    found = []
    for document in question.documents:
        texts = [document.body[segment.start : segment.end] for segment in builder.cut(document)]
        found.append((document, [Passage(text, context=document.columns) for text in texts]))
    return found + [(Document(passage.text), [passage]) for passage in question.retrieved]


class Ranker:
    """Ranks a question's own passages by the hybrid search of a request's `retrieve`."""

    def __init__(self, folder: Path, builder: PromptBuilder, embedding_model: str, device: str) -> None:
        """`folder` is for a store, in which each context is a collection."""
        self._builder = builder
        self._catalog = Catalog(folder)
        self._embeddings = load_embeddings(embedding_model, device, self._catalog)
        self._collections: dict[str, str] = {}
        self.embedding_model = embedding_model if self._embeddings else None

    def close(self) -> None:
        self._catalog.close()

    def rank(self, question: Question) -> tuple[list[Passage], list[int]]:
        """Its passages, and their indices with the best first. Those that the search does not find come last."""
        documents = _cut(question, self._builder)
        places = [(str(number), passage) for number, (_, parts) in enumerate(documents) for passage in parts]
        indices = {(name, passage.text): index for index, (name, passage) in enumerate(places)}
        collection = self._collection(documents)
        search = Search(_TENANT, collections=[collection], questions=[question.content], top_k=len(places))
        hits = Searcher(self._catalog, self._embeddings).search(search, [])
        found = [indices[str(hit.passage.document_id), hit.passage.text] for hit in hits]
        return [passage for _, passage in places], list(dict.fromkeys([*found, *range(len(places))]))

    def _collection(self, documents: Sequence[tuple[Document, list[Passage]]]) -> str:
        """The name of the one that has these documents. It is stored when it is first asked for."""
        context = repr(documents)
        if context in self._collections:
            return self._collections[context]
        name = self._collections[context] = str(len(self._collections))
        entries = [
            (replace(document, id=str(number)), [SegmentRow(passage.text, 1, "") for passage in passages])
            for number, (document, passages) in enumerate(documents)
        ]
        numbers = self._catalog.put(_TENANT, name, entries)
        if isinstance(self._embeddings, Embeddings):
            vectors = self._embeddings.vectors
            for batch in in_parts(numbers, PASSAGES_A_TURN):
                vectors.add(finish(self._embeddings.of_passages(vectors.lacking(batch))))
        return name


class FewerPassages:
    """Gives exact prefill the time that a blend took to its first token, and the best passages that fit in it."""

    def __init__(self, laboratory: Laboratory, runtime: Runtime, ranker: Ranker, answer_tokens: int) -> None:
        self._laboratory = laboratory
        self._runtime = runtime
        self._ranker = ranker
        self._answer_tokens = answer_tokens

    def answers(
        self, asked: Sequence[tuple[Question, Case, Trial]], advance: Callable[[int], None]
    ) -> list[ExactAnswer]:
        """Where the blend was exact prefill, all passages fit, and its answer is this one's too."""
        blended = []
        for question, case, trial in asked:
            if not trial.exact:
                name = (self._ranker.embedding_model, case, trial.seconds)
                blended.append((name, partial(self._case, question, case, trial.seconds)))
        advance(len(asked) - len(blended))
        computed = iter(finish(self._laboratory.trials.exact(self._runtime, blended, self._answer_tokens, advance)))
        answers = []
        for _, case, trial in asked:
            if trial.exact:
                spans, tokens = case.prompt.spans, case.prompt.tokens
                answers.append(ExactAnswer(trial.answer, trial.seconds, passages=len(spans), tokens=len(tokens)))
            else:
                answers.append(next(computed))
        return answers

    def _case(self, question: Question, whole: Case, seconds: float) -> Case:
        """The passages keep their order, so that only leaving some out can change the answer."""
        passages, ranking = self._ranker.rank(question)
        tokens = len(whole.prompt.tokens)
        while len(ranking) > 1 and exact_seconds(self._runtime, whole.prompt.prefix, tokens) > seconds:
            worst = passages[ranking.pop()]
            tokens -= len(self._laboratory.builder.encode(f"{as_line(worst.context)}{worst.text}\n\n"))
        if len(ranking) == len(passages):
            return whole
        kept = [passages[index] for index in sorted(ranking)]
        (case,) = self._laboratory.cases([replace(question, documents=(), retrieved=kept)])
        return case
