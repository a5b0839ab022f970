"""Which passages a question needs whole, on records of many forms, and what a prefill then recomputes."""

import json
import random

import pytest
import torch

from blender.method.meaning import Meaning
from blender.method.needs import find_needs
from blender.models.reranker import Reranker
from blender.prompt import Prompt, Span
from blender.settings import DEFAULT_RECORD_MODEL, BlendSettings
from service.measure.questions.question import sample_documents
from service.prompts.messages import Message
from storage.document import Document
from tests.support import tiny
from tests.support.conversations import Talk, always_blend
from tests.support.rig import Rig, stock_pass

TOWNS = ["Alder", "Birch", "Cedar", "Dogwood", "Elder", "Fir", "Gorse", "Hazel", "Ivy", "Juniper", "Larch", "Maple"]
PEOPLE = [f"{first} {last}" for first in ("Anna", "Per", "Eva") for last in ("Berg", "Lund", "Holm", "Dahl")]
CITIES = ["北京", "上海", "广州", "深圳", "杭州", "成都", "武汉", "西安", "重庆", "天津", "苏州", "长沙"]
LEASE = "The tenant of {} House pays {} pounds a month, and gives {} days of notice before leaving."
FORMS = {
    "prose": (LEASE, TOWNS, "What is the rent of {} House?"),
    "fields": ("Ticket: {}\nHours: {}\nQueue: {}\nOpen: yes", [f"TKT-{8360 + n}" for n in range(12)], "Status of {}?"),
    "json": (json.dumps({"name": "%s", "stock": "%s", "price": "%s"}), TOWNS, "what does {} cost"),
    "row": ("| {} | {} crowns | {} metres | all year |", [f"B{70 + n}" for n in range(12)], "The fee of berth {}?"),
    "shared names": ("{} joined in spring, sits at desk {} and has extension {}.", PEOPLE, "Where does {} sit?"),
    "letters": ("{} costs {} a year and covers {} trips.", [f"Plan {c}" for c in "ABCDEFGHIJKL"], "What is {} worth?"),
    "versions": ("Firmware {} fixes {} faults in {} modules.", [f"2.{n // 4}.{n % 4 + 3}" for n in range(12)], "{}?"),
    "German": ("Die Wohnung {} kostet {} Euro im Monat und hat {} Zimmer.", TOWNS, "Was kostet die Wohnung {}?"),
    "Chinese": ("{}分店每月的租金是{}元。合同期限为{}个月。", CITIES, "{}分店的租金是多少"),
}


ABOUT_ALL = ["Summarise these.", "Which has the highest rent?", "And the notice?", "", "Who pays more than Fir House?"]


def records(form, names):
    chance = random.Random(0)
    values = [(name, chance.randint(100, 999), chance.randint(100, 999)) for name in names]
    return [form % own if "%s" in form else form.format(*own) for own in values]


def needed(texts, question, rank=None, labels=None):
    """Which of the texts it needs, and whether they look alike. A token is a character."""
    whole, spans = "", []
    for text, label in zip(texts, labels or [""] * len(texts), strict=True):
        at = range(len(whole), len(whole) + len(text))
        whole, spans = f"{whole}{text}\n", [*spans, Span((), at, at, range(len(at)), label=label)]
    prompt = Prompt(tuple(map(ord, f"{whole}{question}\n")), tuple(spans))
    needs = find_needs(prompt, lambda tokens: "".join(map(chr, tokens)), rank)
    return [n for n, span in enumerate(spans) if set(span.positions) & set(needs.positions)], needs.alike


def test_a_passage_that_shares_a_turn_of_speech_with_each_of_many_others_is_no_record():
    turns = ["the old skipper said", "out on the deck", "not a word more", "as the tide turned", "before first light"]
    documents = sample_documents()
    story = [f"{document.text[:400]} {turn}." for document, turn in zip(documents, turns, strict=False)]
    assert not needed([*story, ", ".join(turns)], "Why did he go?")[1]


@pytest.mark.parametrize("form", FORMS)
def test_a_question_needs_the_record_that_it_names_and_few_others(form):
    text, names, question = FORMS[form]
    for number, name in enumerate(names):
        found, alike = needed(records(text, names), question.format(name))
        assert alike
        assert number in found
        assert len(found) <= 4, name


@pytest.mark.parametrize("label", ["{} heater > Service", "Manual > Heaters > {}", "manuals/{}-heater"])
def test_a_record_is_named_by_its_label_even_if_another_has_the_same_text(label):
    texts = [f"The warranty lasts {12 + 12 * (n % 3)} months from the day of purchase." for n in range(len(TOWNS))]
    labels = [label.format(name.lower() if "/" in label else name) for name in TOWNS]
    for number, name in enumerate(TOWNS):
        assert needed(texts, f"How long is the warranty of the {name}?", labels=labels) == ([number], True)
    assert needed(texts, "Which lasts longest?", labels=labels)[0] == list(range(len(TOWNS)))


def test_a_rare_word_counts_in_an_ordinary_passages_label_and_a_shared_label_makes_no_look_alikes():
    texts = [document.text[:200] for document in sample_documents()[:6]]
    labels = [f"The long handbook of the company for all of its staff > {name}" for name in TOWNS[:6]]
    assert needed(texts, "And Dogwood?", labels=labels) == ([3], False)


ARTICLES = {
    "Kirton End": "A hamlet on the fen, known for its windmill. It lies within {}.",
    "Boston (town)": "The port had 35,124 people at the last census.",
    "Bost": "An old name for a city on the Helmand river.",
    "波士顿": "这座港口城市有三万多居民。",
    "Notes": "Ferries sail daily in summer, and dogs ride free.",
    "Notes (second part)": "Bring a coat, as the deck is cold.",
    "Wyberton": "A village with a church of the fifteenth century.",
}


@pytest.mark.parametrize("are_labels", [False, True])
@pytest.mark.parametrize(
    ("place", "referred"),
    [
        ("Boston", [1]),
        ("boston", []),
        ("Bostock", []),
        ("Bostock, in Boston", [1]),
        ("NewBoston", []),
        ("美国波士顿市", [3]),
        ("Notes", []),
        ("Bost and Boston", [1, 2]),
    ],
)
def test_a_needed_passage_brings_those_whose_titles_it_has(place, referred, are_labels):
    texts = [text.format(place) for text in ARTICLES.values()]
    labels = [f"Gazetteer > {title}" for title in ARTICLES] if are_labels else None
    if not are_labels:
        texts = [f"{title}\n{text}" for title, text in zip(ARTICLES, texts, strict=True)]
    assert needed(texts, "How many live around the hamlet with a windmill?", labels=labels) == ([0, *referred], False)


def test_a_title_in_the_question_goes_before_those_in_a_passage():
    texts = [f"{title}\n{text.format('Boston or Bost')}" for title, text in ARTICLES.items()]
    assert needed(texts, "Is the hamlet with a windmill on the fen near Wyberton?") == ([0, 1, 6], False)


def test_a_passages_own_label_refers_to_nothing():
    texts = [document.text[:200] for document in sample_documents()[:6]]
    labels = ["Handbook", *(f"Handbook > {name}" for name in TOWNS[1:6])]
    assert needed(texts, "And Dogwood?", labels=labels) == ([3], False)


def test_a_comparison_needs_both_records_and_a_figure_finds_its_own():
    texts = records(LEASE, TOWNS)
    assert needed(texts, "Is Birch House dearer than Larch House?") == ([1, 10], True)
    assert 11 in needed(texts, f"Who pays {texts[11].split()[6]} pounds?")[0]


@pytest.mark.parametrize("question", ABOUT_ALL)
def test_a_question_that_singles_out_no_record_needs_them_all(question, meaning):
    for rank in (None, meaning):
        assert needed(records(LEASE, TOWNS), question, rank) == (list(range(12)), True)


PASTS = [
    "was once a chapel, and still has its altar",
    "stands opposite the church",
    "was a flour mill, and still has its wheel",
    "has a view of the sea",
    "was built as a school",
    "has a large garden with apple trees",
    "lies beside the railway",
    "was a prison until the war",
    "is new, and made of glass",
    "has stables for six horses",
]
HOUSES = [
    f"Lease of {town} House. The building {past}. The tenant pays {400 + 37 * n} pounds a month, and gives due notice."
    for n, (town, past) in enumerate(zip(TOWNS, PASTS, strict=False))
]
CHURCH = "What does the tenant pay for the house that used to be a church?"


@pytest.fixture(scope="module")
def meaning():
    return Meaning(Reranker(DEFAULT_RECORD_MODEL, torch.device("cpu")))


@pytest.mark.parametrize(
    ("question", "meant"),
    [
        (CHURCH, 0),
        ("What is the rent of the house that used to be a jail?", 7),
        ("What does the tenant pay for the house by the ocean?", 3),
        ("what does the tenant of cedar house pay", 2),
    ],
)
def test_a_described_record_is_found_by_meaning_and_without_a_model_all_are_needed(meaning, question, meant):
    found, alike = needed(HOUSES, question, meaning)
    assert (meant in found, alike) == (True, True)
    assert len(found) <= 4
    assert needed(HOUSES, question) == (list(range(10)), True)


def test_a_word_does_not_name_the_record_that_is_called_by_it(meaning):
    houses = [text.replace("Ivy", "Church") for text in HOUSES]
    assert 0 in needed(houses, CHURCH)[0]
    assert 0 in needed(houses, CHURCH, meaning)[0]


@pytest.mark.parametrize(
    ("form", "pasts", "question"),
    [
        (
            "Mietvertrag für Haus {}. Das Gebäude {}. Die Miete beträgt {} Euro im Monat und ist im Voraus zu zahlen.",
            ["war eine Kapelle", "steht neben der Kirche", "war eine Mühle", "liegt am See", "hat Ställe", "ist neu"],
            "Wie hoch ist die Miete für das Haus, das früher eine Kirche war?",
        ),
        (
            "Talon {} vuokrasopimus. Rakennus {}. Vuokra on {} euroa kuukaudessa ja maksetaan aina etukäteen tilille.",
            ["oli kappeli", "on kirkko naapurinaan", "oli mylly", "sijaitsee rannalla", "oli koulu", "on uusi"],
            "Paljonko vuokra on talossa, joka oli ennen kirkko?",
        ),
        (
            "{}楼的租约。这栋建筑{}。每月的租金是{}元。合同期限为十二个月。",
            ["曾是礼拜堂", "在教堂对面", "原来是磨坊", "靠近大海", "有马厩", "刚刚建成"],
            "以前是教堂的那栋楼租金是多少",
        ),
    ],
    ids=["German", "Finnish", "Chinese"],
)
def test_a_stray_word_singles_out_nothing_in_a_language_that_the_model_cannot_read(meaning, form, pasts, question):
    texts = [form.format(town, past, 400 + n) for n, (town, past) in enumerate(zip(TOWNS, pasts, strict=False))]
    for rank in (None, meaning):
        assert needed(texts, question, rank) == (list(range(6)), True)
    assert needed(texts, f"{TOWNS[2]}?", meaning) == ([2], True)


def test_a_question_that_follows_a_reference_needs_all_records_and_one_that_stays_needs_its_own(meaning):
    firms, cities = TOWNS[:4], ["Oslo", "Lima", "Riga", "Bern"]
    ships = [
        f"The ship {name} belongs to {firms[n % 4]} Lines and carries {n + 20} cars."
        for n, name in enumerate(TOWNS[4:])
    ]
    owners = [
        f"Company file: {firm} Lines, with its seat in {city}, founded in 1950."
        for firm, city in zip(firms, cities, strict=True)
    ]
    taxes = [f"Tax office of {city}. It asks {n + 11} percent of each year's profit." for n, city in enumerate(cities)]
    texts = [*ships, *owners, *taxes]
    for question in ("Where has the owner of the Fir its seat?", "What share of its profit must the Fir's owner pay?"):
        for rank in (None, meaning):
            assert needed(texts, question, rank) == (list(range(16)), True)
    assert needed(texts, "How many cars does the ship Fir carry?", meaning) == ([1], True)
    assert needed(texts, "How many cars does the ship Fir carry?") == (list(range(16)), True)
    assert needed(texts[:12], "Which ships has Cedar Lines?") == ([2, 6, 10], True)


@pytest.mark.parametrize("question", ["Which house was not a prison?", "Which doesn't have stables?"])
def test_a_description_that_is_denied_needs_all_records(meaning, question):
    assert needed(HOUSES, question, meaning) == (list(range(10)), True)


def test_records_that_end_in_their_own_words_are_not_taken_for_a_list_that_was_cut():
    texts = [f"{lease} It {past}." for lease, past in zip(records(LEASE, TOWNS), PASTS, strict=False)]
    assert needed(texts, "What does Elder House pay?") == ([4], True)


def test_a_stray_word_in_an_ordinary_passage_does_not_hide_the_record(meaning):
    prose = [document.text for document in sample_documents()[:4]] + ["The church fair used to be held in June."]
    assert 5 in needed([*prose, HOUSES[0], *HOUSES[2:5]], CHURCH, meaning)[0]


def test_where_nothing_is_singled_out_the_ordinary_passages_are_still_spared():
    prose = [document.text for document in sample_documents()[:6]]
    assert needed([*prose, *HOUSES], "Which is the cheapest?") == (list(range(6, 16)), True)


def test_both_versions_of_a_document_are_needed_among_unrelated_ones():
    others = [document.text for document in sample_documents()[:8]]
    texts = [*others[:4], LEASE.format("Gorse", 900, 30), *others[4:], LEASE.format("Gorse", 950, 60)]
    assert needed(texts, "What does the tenant of Gorse House pay now?") == ([4, 9], True)


def test_a_record_is_followed_into_its_next_passage(meaning):
    second = "The deposit is {1} pounds, held by the agent, who returns it within {2} days."
    texts = [text for pair in zip(records(LEASE, TOWNS), records(second, TOWNS), strict=True) for text in pair]
    assert needed(texts, "How much did Cedar House put down?")[0] == [4, 5]
    catalogue = " ".join(records(LEASE, TOWNS))
    cuts = [catalogue[at : at + 130] for at in range(0, len(catalogue), 130)]
    assert "Birch" in cuts[0][100:]
    for rank in (None, meaning):
        assert needed(cuts, "What notice does Birch House give?", rank)[0][:2] == [0, 1]


def test_each_record_of_a_passage_that_lists_several_has_its_name():
    leases = records(LEASE, TOWNS)
    lists = ["\n\n".join(leases[at : at + 3]) for at in range(0, 12, 3)]
    for number, town in enumerate(TOWNS):
        assert needed(lists, f"What does {town} House pay?") == ([number // 3], True)


def test_unrelated_passages_and_plain_copies_do_not_look_alike():
    documents = sample_documents() * 2
    assert needed([document.text for document in documents], "Summarise these.") == ([], False)


LEASES = [Document(text) for text in records(LEASE, TOWNS)]


@pytest.fixture
def talk(llama, tmp_path):
    rig = Rig(llama, tmp_path, ratios={"full-view": {1: 0.05}})
    rig.store(LEASES)
    always_blend(rig)
    yield (found := Talk(rig))
    found.close()


def ask(talk, question, **settings):
    return talk.chat([Message("user", question, LEASES)], BlendSettings(**settings))


def is_whole(turn, number):
    return set(turn.prompt.spans[number].matched) <= turn.recomputed


def test_the_default_recomputes_the_named_record_whole_whatever_was_asked_before(talk):
    alone = ask(talk, "What does Cedar House pay?", prefix_cache=False)
    first, again = ask(talk, "What does Hazel House pay?"), ask(talk, "What notice does Hazel House give?")
    assert (first.report.selector, is_whole(first, 7)) == ("passages", True)
    assert first.report.ratio == pytest.approx(len(first.recomputed) / first.report.context_tokens, abs=0.02)
    assert first.report.ratio < 0.25
    assert set(again.sources) == {"prefix"}
    other = ask(talk, "What does Cedar House pay?")
    assert is_whole(other, 2)
    assert other.recomputed == alone.recomputed
    torch.testing.assert_close(other.logits, alone.logits, atol=2e-4, rtol=0)


def test_a_new_question_on_a_blended_prefix_of_ordinary_text_gets_its_passage_whole(talk):
    documents = sample_documents()[:7]
    talk.rig.store(documents)
    first, second = (
        talk.chat([Message("user", f"Who said {documents[number].text[-50:]}?", documents)], BlendSettings())
        for number in (1, 3)
    )
    span = next(span for span in second.prompt.spans if documents[3].text[-40:] in talk.decode(span.segment))
    assert set(second.sources) == {"prefix"}
    assert len(set(span.matched[-100:]) - first.recomputed) > 64
    assert set(span.matched[-100:]) <= first.recomputed | second.recomputed


def test_an_explicit_ratio_is_the_share_and_a_token_selector_takes_no_passage(talk):
    given = ask(talk, "What does Hazel House pay?", mode="blend", ratio=0.12)
    assert (given.report.ratio, is_whole(given, 7)) == (0.12, True)
    scattered = ask(talk, "What does Hazel House pay?", mode="blend", ratio=0.12, selector="full-view")
    assert len(scattered.recomputed) == len(given.recomputed)
    assert (scattered.report.selector, is_whole(scattered, 7)) == ("full-view", False)


@pytest.mark.parametrize(("question", "alike_ratio"), [("Which pays most?", 0), ("What does Fir House pay?", 1)])
def test_auto_prefills_exactly_where_no_blend_is_safe_and_takes_no_blended_prefix(talk, llama, question, alike_ratio):
    ask(talk, "What does Hazel House pay?")
    planner = talk.rig.runtime.planner
    planner.profile = planner.profile.model_copy(update={"alike_ratio": alike_ratio})
    turn = ask(talk, question)
    assert (turn.report.mode, turn.report.exact) == ("full", True)
    assert "look alike" in turn.report.reason
    expected = stock_pass(tiny.load_stock(llama), turn.prompt.tokens)[0].logits[0, -1]
    torch.testing.assert_close(turn.logits, expected, atol=2e-4, rtol=0)


def test_a_table_is_needed_whole_though_no_other_passage_resembles_it(meaning):
    form, names, question = FORMS["row"]
    table, prose = "\n".join(records(form, names)), [document.text for document in sample_documents()[:6]]
    assert needed([table], question.format("B74")) == ([0], True)
    assert needed([*prose, table], question.format("B74")) == ([6], True)
    assert needed([*prose, table], "How many bicycles does the Kittiwake take?", meaning) == ([3], False)
