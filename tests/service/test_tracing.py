"""Which sentence of a context an answer's sentence is traced to."""

import asyncio
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from service.answers.answering import Delta
from service.answers.citing import with_citations
from service.answers.reasoning import ReasoningParser
from service.citations import overlap
from service.citations.overlap import Overlap
from service.citations.sentences import LONGEST, sentences_of
from service.citations.sources import Citation, Source
from storage.document import Document

THAI = ["เรือข้ามฟากลำนี้บรรทุกรถยนต์ได้สี่สิบคันในแต่ละเที่ยว", "ตั๋วโดยสารสำหรับผู้ใหญ่ราคาห้าสิบบาทต่อเที่ยว"]


def split(text, **options):
    return [text[start:end] for start, end in sentences_of(text, **options)]


def traced(texts, question, sentence):
    quote = Overlap([one if isinstance(one, Source) else Source(one) for one in texts], question).trace(sentence)
    return quote and quote.text


@pytest.mark.parametrize(
    ("between", "sentences"),
    [
        (" ", ["Dr. J. R. Vik paid 3.50 euros, e.g. in the U.S. Navy.", "See fig. 4.", '"Why?"', "It is 48.", "Go!"]),
        (" ", ["It is red [1].", "It is big. [2]", "It is new."]),
        (" ", ["Sie kam am 3. März an.", "Er blieb."]),
        (" ", ["Паром вмещает 40 машин.", "Билет стоит 5 рублей."]),
        (" ", ["नाव में 40 गाड़ियाँ आती हैं।", "टिकट सस्ता है।"]),
        (" ", ["كم السعر؟", "السعر خمسة.", "شكرا"]),
        (" ", THAI),
        ("", ["渡轮可载40辆车。", "票价是3.5元\uff01", "「そうですか。」", "はい"]),
        ("\n", ["# Parts", "1. Open the lid.", "2. Pour", "- a seal", "- a hose", "Weight: 3 kg", "Colour: red"]),
        ("\n", ["| Name | A note on it, which makes the row long |", "| Tern | Slow. Old. |"]),
        ("\n", ["The ferry to the northern islands leaves at noon from\nPier Four on weekdays.", "Next"]),
    ],
)
def test_a_text_is_parted_into_its_sentences_rows_and_items(between, sentences):
    assert split(between.join(sentences)) == sentences


@given(st.text("aB1 .!\n|-。字", max_size=60) | st.text("a ", min_size=1, max_size=3).map(lambda part: part * 900))
def test_sentences_are_in_order_and_bounded_and_leave_out_no_word(text):
    runs = list(sentences_of(text))
    assert all(0 < end - start <= LONGEST for start, end in runs)
    assert all(one[1] <= other[0] for one, other in pairwise(runs))
    assert list(filter(str.isalnum, "".join(split(text)))) == list(filter(str.isalnum, text))


TABLE = "| Ferry | Cars | Crew |\n| --- | --- | --- |\n| Petrel | 40 | 12 |\n| Tern | 12 | 6 |\n| Skua | 40 | 9 |"
RECORDS = "# Petrel\n\nShe is old.\n\nThe warranty is 24 months.\n\n# Tern\n\nShe is new.\n\nIts warranty is 24 months."
BUILT = ["The harbour wall was built long ago.", "The wall is the work of Vik."]
LEAVE = ["A child table inherits from its parent. A policy limits the rows that leave a table. There are 12 kinds."]


@pytest.mark.parametrize(
    ("texts", "question", "sentence", "source"),
    [
        ([TABLE], "How many cars fit on the Skua?", "40", "| Skua | 40 | 9 |"),
        ([TABLE], "How many cars fit on the Tern?", "The Tern carries twelve cars.", "| Tern | 12 | 6 |"),
        ([TABLE], "How many cars fit on the Tern?", "The Tern carries 75 cars.", None),
        ([TABLE], "How many cars fit on the Tern?", "The Tern carries seventy-five cars.", None),
        ([TABLE], "Does the Tern carry 75 cars?", "Yes, the Tern can carry 75 cars.", None),
        ([TABLE], "How big was the Tern's crew in 2020?", "In 2020 the Tern had a crew of 6.", "| Tern | 12 | 6 |"),
        ([TABLE], "How big is the Tern's crew?", "The Tern has a crew of 9.", "| Skua | 40 | 9 |"),
        ([RECORDS], "How long is the Tern's warranty?", "24 months", "Its warranty is 24 months."),
        (["Bring:\n- a warm coat\n- two ropes"], "What do I bring?", "7. A warm coat [3]", "- a warm coat"),
        (["It cost 1.250,50 euros. It is red."], "What did it cost?", "1,250.5 euros", "It cost 1.250,50 euros."),
        (["It cost 12,34,567 rupees."], "What did it cost?", "1,234,567 rupees", "It cost 12,34,567 rupees."),
        (["It cost 125 euros."], "What did it cost?", "It cost 12.5 euros.", None),
        (["It opened on 04.03.2026."], "When did it open?", "It opened on 4 March 2026.", "It opened on 04.03.2026."),
        (["海燕号可载40辆车。燕鸥号可载40辆车。票价是5元。"], "燕鸥号可载多少辆车", "40辆", "燕鸥号可载40辆车。"),
        (["海燕号可载40辆车。票价是5元。"], "票价是多少", "票价是\uff15元。", "票价是5元。"),
        (["海燕号可载40辆车。票价是5元。"], "有产假吗", "员工可以休带薪产假。", None),
        ([" ".join(THAI)], "ตั๋วราคาเท่าไร", "ราคาห้าสิบบาท", THAI[1]),
        (LEAVE, "What is our parental leave policy?", "Our parental leave policy gives employees paid time off.", None),
        (LEAVE, "What is our parental leave policy?", "Employees get 12 weeks of paid leave after a birth.", None),
        (["A policy on the parent is kept."], "Our parental leave policy?", "Our parental leave policy is this:", None),
        (BUILT, "Who built the harbour wall?", "Vik built the harbour wall.", BUILT[1]),
        (LEAVE, "Is it so?", "Yes.", None),
        ([], "Why?", "Because of rain.", None),
    ],
)
def test_a_sentence_is_traced_to_its_source_or_to_none(texts, question, sentence, source):
    assert traced(texts, question, sentence) == source


@pytest.mark.parametrize(
    ("one", "other", "is_same"),
    [
        ("version 3.10", "version 3.1", False),
        ("clause 4.20 in all", "clause 4.2 in all", False),
        ("0,10", "0,1", False),
        ("3.10 $5", "3.1 $5", False),
        ("$3.10", "$3.01", False),
        ("3.10 kg", "3.10.2", False),
        ("version 3.10", "v3.10", True),
        ("version 3.0", "version 3", True),
        ("$3.10", "$3.1", True),
        ("$3.10", "3.10", True),
        ("$3.10", "3.1", True),
        ("3,10 €", "EUR 3.1", True),
        ("3.10", "3.1 kg", True),
        ("3.10%", "3.1 percent", True),
        ("1,200", "1200", True),
        ("1,200.50", "1200.5", True),
    ],
)
def test_zeros_at_a_figures_end_count_unless_it_is_plainly_an_amount(one, other, is_same):
    for written, said in [(one, other), (other, one)]:
        source = f"The plugin needs {written}."
        assert traced([source], "What does it need?", f"The plugin needs {said}.") == (source if is_same else None)


def test_a_version_in_the_question_tells_like_sentences_apart():
    releases = ["Release 3.1 needs a restart.", "Release 3.10 needs a restart."]
    assert traced(releases, "What does 3.10 need?", "A restart.") == releases[1]


def test_a_title_tells_like_sentences_apart_and_a_citation_has_its_page():
    text = "Welcome.\nThe warranty is 48 months."
    manuals = [Source.of_document(Document(text, name, name, page_starts=(0, 9))) for name in ("Avocet", "Curlew")]
    quote = Overlap(manuals, "How long is the warranty of the Curlew?").trace("48 months.")
    cited = Citation((0, 10), quote).as_json()
    assert (cited["document_id"], cited["page"], cited["start"], cited["end"]) == ("Curlew", 2, 9, len(text))
    named = Overlap(manuals, "Which has a warranty of 48 months?").trace("The Curlew.")
    assert named == quote


def test_tracing_looks_at_each_sentence_once_at_most(monkeypatch):
    scored, score = [], overlap._score
    monkeypatch.setattr(overlap, "_score", lambda sentence, *rest: scored.append(sentence) or score(sentence, *rest))
    assert traced(["The pump is red. " * 500], "Which colour?", "The pump is red.")
    assert len(scored) == 500


@pytest.mark.parametrize("thought", ["", "<think>\nIs it 6? Yes.\n</think>\n\n"])
@pytest.mark.parametrize("size", [1, 3, 1000])
def test_a_stream_is_cited_as_its_whole_text_is_and_its_first_delta_waits_for_nothing(size, thought):
    own = "Dr. Vik says so.\n\n1. The Tern has a crew of 6. [1] It is 3.5 m wide.\n2. 可载40辆车。Yes"
    answer, read = thought + own, []

    async def pieces():
        for at in range(0, len(answer), size):
            yield Delta(0, answer[at : at + size])
        yield Delta(0, finish="stop")

    async def collect():
        cited = with_citations(
            pieces(), lambda: read.append(1) or Overlap([Source(TABLE)], ""), ReasoningParser("possible")
        )
        return [(delta, len(read)) async for delta in cited]

    deltas, reads = zip(*asyncio.run(collect()), strict=True)
    assert "".join(delta.text for delta in deltas) == answer
    runs = [citation.sentence for delta in deltas for citation in delta.citations]
    assert [answer[start:end] for start, end in runs] == split(own, may_be_wrapped=False)
    assert (reads[0], reads[-1]) == (0 if size < len(answer) else 1, 1)
