from types import SimpleNamespace

import pytest

from blender.tokenizer.tokenizer import Tokenizer
from service.errors import TooLongError
from service.http.queries.fitting import PassageFitter
from service.measure.questions.question import sample_documents
from service.prompts.builder import PromptBuilder
from service.prompts.messages import Message
from storage.document import Document, Passage
from storage.keys import Scope
from tests.support import tiny

PASSAGES = [Passage(document.text[:400]) for document in sample_documents()[:5]]
FOUND = [SimpleNamespace(passage=passage, hit=number) for number, passage in enumerate(PASSAGES)]
QUESTION = Message("user", "May I bring a dog?", [Document("Dogs may ride on the upper deck.")])
ANSWER_TOKENS = 20


@pytest.fixture(scope="module", params=["byte-level", "metaspace"])
def tokenizer(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    tiny.make_tokenizer(tiny.TEMPLATE, metaspace=request.param == "metaspace").save_pretrained(folder)
    return Tokenizer(str(folder))


def fit(tokenizer, window, questions=(QUESTION,), prompts=None):
    """The numbers of the passages that were put in, the longest prompt's length, and how many builds that took."""
    builder = PromptBuilder(tokenizer, window)
    fitter = PassageFitter(builder, window, ANSWER_TOKENS, [], prompts=prompts or len(questions))
    builds = []

    def build():
        builds.append(1)
        messages = (fitter.add_passages(question, FOUND, cites=True) for question in questions)
        return max(len(builder.chat([message], Scope()).prompt.tokens) for message in messages)

    length = fitter.fit(build, lambda length: length)
    return SimpleNamespace(hits=fitter.hits, length=length, builds=len(builds))


def test_a_prompt_that_fits_is_built_once(tokenizer):
    fitted = fit(tokenizer, 4096)
    assert (fitted.hits, fitted.builds) == ([0, 1, 2, 3, 4], 1)


def test_an_overlong_prompt_is_mostly_built_twice_and_gets_the_passages_that_measuring_gives(tokenizer):
    whole = fit(tokenizer, 4096).length
    builds = []
    for window in range(whole // 2, whole + ANSWER_TOKENS, 7):
        fitted = fit(tokenizer, window)
        measured = fit(tokenizer, window, prompts=2)
        assert (fitted.hits, measured.builds) == (measured.hits, 3)
        assert fitted.length + ANSWER_TOKENS <= window
        builds.append(fitted.builds)
    assert set(builds) == {2, 3}
    assert builds.count(2) > 4 * builds.count(3)


def test_the_longest_of_several_prompts_fits_though_the_first_build_stops_before_it(tokenizer):
    window = fit(tokenizer, 4096).length - 1
    fitted = fit(tokenizer, window, [QUESTION, Message("user", PASSAGES[0].text * 2)])
    assert fitted.hits
    assert fitted.length + ANSWER_TOKENS <= window


@pytest.mark.parametrize("repeats", [3, 300])
def test_messages_that_are_too_long_without_any_passage_are_refused(tokenizer, repeats):
    with pytest.raises(TooLongError):
        fit(tokenizer, 200, [Message("user", PASSAGES[0].text * repeats)])
