"""The arms that `eval` sets beside a blend, and how it reads an answer."""

from contextlib import closing
from dataclasses import replace

import pytest

from blender.prompt import Prompt
from service.measure.evaluation.alternatives import FewerPassages, Ranker, in_another_order
from service.measure.evaluation.outcome import Reply
from service.measure.questions.question import Question, sample_documents
from service.measure.trials.laboratory import Laboratory
from service.measure.trials.trial import Trial, exact_seconds
from storage.document import Document
from tests.support import tiny
from tests.support.rig import DOCUMENTS, Rig


@pytest.mark.parametrize("count", [2, 3, 4])
def test_another_order_is_never_the_same_order(llama, tmp_path, count):
    given = DOCUMENTS[:count]
    other = in_another_order(Question("q", "Why?", given), Rig(llama, tmp_path).builder).documents
    assert other != given
    assert sorted(other, key=given.index) == given


def test_one_whole_document_is_shuffled_by_its_segments(llama, tmp_path):
    builder = Rig(llama, tmp_path).builder
    question = Question("q", "Why?", [Document("\n\n".join(one.text for one in sample_documents()[:4]))])
    before, after = (
        [span.segment for span in one.prompt(builder).spans] for one in (question, in_another_order(question, builder))
    )
    assert before != after
    assert sorted(before) == sorted(after)


def test_fewer_passages_are_the_best_that_fit_in_the_blends_time_and_at_least_one(llama, tmp_path):
    rig, stock = Rig(llama, tmp_path / "store"), tiny.load_stock(llama)
    laboratory = Laboratory(rig.model, tmp_path / "cache", None, timed=False)
    documents = [*DOCUMENTS, Document("A zeppelin needs a mast."), Document("The zeppelin Ottokar is painted green.")]
    question = Question("q", "How is the zeppelin Ottokar painted?", documents)
    (case,) = laboratory.cases([question])
    with closing(Ranker(tmp_path / "search", laboratory.builder, "none", "cpu")) as ranker:
        fewer = FewerPassages(laboratory, rig.runtime, ranker, 8)
        for kept, slack in ((documents[-1:], -20), (documents[-2:], 5), (documents, 5)):
            prompt = replace(question, documents=kept).prompt(laboratory.builder)
            seconds = exact_seconds(rig.runtime, prompt.prefix, len(prompt.tokens) + slack)
            (found,) = fewer.answers([(question, case, Trial(0, 1, [], seconds, 0.1, 0.1, False))], lambda _: None)
            assert (found.passages, found.answer) == (len(kept), tiny.stock_greedy(stock, prompt.tokens, 8))


@pytest.mark.parametrize(
    ("opening", "text", "reply"),
    [
        ("Why?", "It is 5.", Reply("It is 5.", "")),
        ("Why?", "<think>Perhaps 7.</think> It is 5.", Reply("It is 5.", "Perhaps 7.")),
        ("Why?<think>\n", "Perhaps 7.</think> It is 5.", Reply("It is 5.", "Perhaps 7.")),
        ("Why?", "<think>Perhaps 7", Reply("", "Perhaps 7")),
    ],
)
def test_only_what_follows_the_thinking_is_the_answer(llama, tmp_path, opening, text, reply):
    tokenizer = Rig(llama, tmp_path).model.tokenizer
    assert Reply.parse(tokenizer, Prompt(tuple(tokenizer.encode(opening).ids)), tokenizer.encode(text).ids) == reply
