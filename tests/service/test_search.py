"""From files to a cited answer, on a server with the real embedding model."""

import base64
import io
import random
import zipfile

import numpy as np
import pytest
import torch
import transformers
from langchain_openai import OpenAIEmbeddings
from openai import BadRequestError

from service.search.follow_ups import search_texts
from service.settings import DEFAULT_EMBEDDING_MODEL
from tests.service.test_readers import FILES
from tests.support.commands import command_json
from tests.support.pdfs import at, save_pdf
from tests.support.servers import api_of, chat, metric, serving, sources, until

FILLER = "The committee met on a Tuesday, and its minutes were filed in the usual way. "
NOTES = {
    "logging.md": ("Set LOG_LEVEL to debug to enable verbose logging.", {"year": 2023, "audience": "all"}),
    "port.md": ("The server listens on port 8000. Pass --port to pick another.", {"year": 2024, "audience": "all"}),
    "password.md": ("To change your password, open the account page.", {"year": 2025, "audience": "staff"}),
    "pets.md": ("Dogs and cats may ride on the upper deck.", {"year": 2025, "audience": "all"}),
}
RERANKING = ["--rerank-model", "cross-encoder/ms-marco-MiniLM-L6-v2"]
LIMITS = ["--max-body-size", "1MB", "--max-precompute-documents", "20"]


def fill(client):
    documents = [{"id": name, "text": text, "metadata": metadata} for name, (text, metadata) in NOTES.items()]
    client.post("/v1/documents", json={"collection": "notes", "documents": documents}).raise_for_status()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("store")


@pytest.fixture(scope="module")
def client(llama, folder):
    with serving(
        llama, folder, "--embedding-model", DEFAULT_EMBEDDING_MODEL, "--no-learn", *LIMITS, *RERANKING
    ) as client:
        fill(client)
        yield client


def search(client, query, **fields):
    answer = client.post("/v1/search", json={"query": query, "collection": "notes"} | fields)
    assert answer.status_code == 200, answer.text
    return answer.json()["data"]


def ids(hits):
    return [hit["document_id"] for hit in hits]


def upload(client, *files, **fields):
    return client.post("/v1/documents/upload", files=[("file", one) for one in files], data=fields)


def test_search_goes_by_stems_and_by_meaning(client):
    assert ids(search(client, "How do I turn on logs?", mode="keyword"))[0] == "logging.md"
    assert search(client, "puppy aboard", mode="keyword") == []
    for mode in ("vector", "hybrid"):
        hits = search(client, "puppy aboard", mode=mode, top_k=3)
        assert (ids(hits)[0], len(hits)) == ("pets.md", 3)
        assert [hit["score"] for hit in hits] == sorted((hit["score"] for hit in hits), reverse=True)


def test_a_filter_applies_before_top_k(client):
    wanted = {"audience": "all", "year": {"$lte": 2023}}
    (hit,) = search(client, "Dogs on deck", top_k=1, filter=wanted)
    assert (hit["document_id"], hit["metadata"]) == ("logging.md", NOTES["logging.md"][1])


@pytest.mark.parametrize(
    ("fields", "status"),
    [({"collection": ["notes", "typo"]}, 404), ({"filter": {"year": {"$like": 1}}}, 400), ({"mode": "x"}, 400),
     ({"top_k": 10_000}, 400), ({"query": " "}, 400), ({"collection": []}, 400), ({"fliter": {}}, 400)],
)  # fmt: skip
def test_a_bad_search_is_refused(client, fields, status):
    assert client.post("/v1/search", json={"query": "x", "collection": "notes"} | fields).status_code == status


def test_retrieved_passages_are_numbered_hits_and_come_back_as_sources(client):
    retrieve = {"top_k": 2, "cite": True, "collection": "notes", "query": "puppy aboard"}
    answer = chat(client, "May I?", retrieve=retrieve, blend={"mode": "blend", "prefix_cache": False})
    assert answer.json()["sources"] == (hits := search(client, "puppy aboard", top_k=2))
    assert "miss" not in sources(answer)
    body = {"messages": [{"role": "user", "content": "May I?"}], "retrieve": retrieve}
    prompt = client.post("/detokenize", json={"tokens": client.post("/tokenize", json=body).json()["tokens"]}).json()
    assert "[2]\n" in prompt["prompt"]
    assert f"{hits[1]['text']}\n\n[1]\npets\n{hits[0]['text']}\n\nMay I?" in prompt["prompt"]
    responded = client.post("/v1/responses", json={"input": "May I?", "retrieve": retrieve, "max_output_tokens": 1})
    assert responded.json()["sources"] == hits


@pytest.mark.parametrize(("asked", "found"), [("How do I change it?", "port.md"), ("Can dogs ride along?", "pets.md")])
def test_a_follow_up_is_searched_with_the_turn_before_it_and_a_new_subject_without(client, asked, found):
    turns = [("user", "Which port does the server listen on?"), ("assistant", "8000."), ("user", asked)]
    messages = [{"role": role, "content": text} for role, text in turns]
    assert ids(chat(client, messages=messages, collection="notes", retrieve={"top_k": 1}).json()["sources"]) == [found]


def test_a_chain_of_follow_ups_goes_back_to_its_subject():
    questions = ["What is the leave policy?", "Which port does the server use?", "Why?", "How do I change it?"]
    assert search_texts(questions)[0] == ("\n".join(questions[1:]), 1)


def test_retrieval_that_finds_nothing_says_so(client):
    answer = chat(client, collection="ntoes", retrieve={}).json()
    assert (answer["sources"], len(answer["blend"]["warnings"])) == ([], 2)
    assert all("'ntoes'" in warning for warning in answer["blend"]["warnings"])


def test_embeddings_equal_those_of_stock_transformers(client):
    texts = ["A ferry.", FILLER * 3]
    tokenizer, model = (
        auto.from_pretrained(DEFAULT_EMBEDDING_MODEL) for auto in (transformers.AutoTokenizer, transformers.AutoModel)
    )
    with torch.no_grad():
        means = [model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].mean(0) for text in texts]
    expected = torch.nn.functional.normalize(torch.stack(means)).numpy()
    floats = client.post("/v1/embeddings", json={"input": texts}).json()
    np.testing.assert_allclose([one["embedding"] for one in floats["data"]], expected, atol=1e-5)
    packed = client.post("/v1/embeddings", json={"input": texts[0], "encoding_format": "base64"}).json()["data"][0]
    np.testing.assert_allclose(np.frombuffer(base64.b64decode(packed["embedding"]), "<f4"), expected[0], atol=1e-5)
    settings = {"base_url": str(client.base_url.join("/v1")), "api_key": "unused", "model": DEFAULT_EMBEDDING_MODEL}
    chained = OpenAIEmbeddings(**settings, check_embedding_ctx_length=False).embed_documents([*texts, FILLER * 60])
    np.testing.assert_allclose(chained[:2], expected, atol=1e-5)
    with api_of(client) as api, pytest.raises(BadRequestError, match="check_embedding_ctx_length=False"):
        api.embeddings.create(model="text-embedding-ada-002", input=[[32, 5]])


def test_a_passage_is_found_and_shown_under_its_title_or_its_files_name(client):
    names = ["Heron", "Curlew", "Plover", "Dunlin"]
    manual = "# {} heater\n\n{}\n\n## Service\n\n{}\n\n### Warranty\n\nIt lasts {} months. {}"
    files = [(f"m{n}.md", manual.format(name, *[FILLER * 3] * 2, 12 * n, FILLER * 3)) for n, name in enumerate(names)]
    files += [(f"{name}-contract.txt", f"Notice is {len(name)} days.") for name in ("larch", "zephyr", "elm")]
    upload(client, *files, collection="named").raise_for_status()
    for mode in ("hybrid", "keyword", "vector"):
        for number, name in enumerate(names):
            hit = search(client, f"How long is the warranty of the {name}?", collection="named", mode=mode)[0]
            assert (hit["document_id"], hit["heading"]) == (f"m{number}.md", "Warranty")
        assert search(client, "notice to larch", collection="named", mode=mode)[0]["text"] == "Notice is 5 days."
    retrieved = prompt_of(client, "The Curlew's warranty?", collection="named", retrieve={"top_k": 1})
    assert "Curlew heater > Service\n### Warranty\n\nIt lasts 12 months." in retrieved
    named = prompt_of(client, "Notice?", collection="named", documents=[{"id": "elm-contract.txt"}])
    assert "elm-contract\nNotice is 3 days.\n\nNotice?" in named
    assert "elm" not in prompt_of(client, "Notice?", documents=[{"id": "elm-contract.txt", "text": "Three days."}])


def test_a_hybrid_search_puts_a_sign_first_though_many_passages_have_it(client):
    texts = [f"Donor {n} has blood group AB{sign}." for n in range(6) for sign in "+-"]
    client.post("/v1/documents", json={"collection": "signs", "documents": texts, "kv": False}).raise_for_status()
    for sign in "+-":
        hits = search(client, f"AB{sign} donor", collection="signs", top_k=6)
        assert {hit["text"][-2] for hit in hits} == {sign}


def test_uploaded_files_are_found_with_their_titles_headings_pages_and_places(client, tmp_path):
    guide = f"# Guide\n\n{FILLER * 4}\n\n## Lifeboats\n\n{FILLER * 4}Each lifeboat seats forty."
    pdf = save_pdf(tmp_path / "a.pdf", [at(72, 700, "First."), "", at(72, 700, "Anchors weigh a tonne.")], title="Ship")
    files = [("../ü/guide.md", guide), ("ship.pdf", pdf.read_bytes()), ("faq.csv", "id;text\nq;Tea is free.\n")]
    answer = upload(client, *files, ("a.docx", (FILES / "strict.docx").read_bytes()), collection="files").json()
    assert [one["id"] for one in answer["data"]] == ["../ü/guide.md", "ship.pdf", "q", "a.docx"]
    assert ["ship.pdf: has no text on page 2" in warning for warning in answer["warnings"]] == [True]
    boats, anchors = (search(client, text, collection=["files", "notes"])[0] for text in ("lifeboat seats", "anchor"))
    assert (boats["title"], boats["heading"], boats["page"]) == ("Guide", "Lifeboats", None)
    assert boats["text"] == guide[boats["start"] : boats["end"]] == guide[guide.index("## Life") :]
    assert (anchors["title"], anchors["page"], anchors["text"]) == ("Ship", 3, "Anchors weigh a tonne.")
    assert client.delete("/v1/collections/files").json() == {"id": "files", "documents": 4, "deleted": True}
    assert client.delete("/v1/collections/files").status_code == 404
    assert ids(search(client, "anchor", collection="notes")) != []


def test_an_upload_can_be_a_job(client):
    job = upload(client, ("a.txt", "Gulls follow the boat."), collection="later", wait="false")
    assert job.status_code == 202
    until(lambda: client.get(f"/v1/jobs/{job.json()['id']}").json()["status"] == "completed")
    assert ids(search(client, "seabirds", collection="later", mode="vector")) == ["a.txt"]


def test_a_bad_upload_names_its_cause_and_stores_nothing(client):
    with zipfile.ZipFile(bomb := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as package:
        package.writestr("word/document.xml", b"")
        package.infolist()[0].file_size = 1 << 30
    good = ("good.txt", "Fine.")
    for files, fields, status, cause in [
        ([good, ("bad.pdf", "words")], {}, 400, "bad.pdf: is damaged"),
        ([("a.exe", "words")], {}, 400, "not of a kind"),
        ([("a.docx", bomb.getvalue())], {}, 400, "unpacks to over"),
        ([("a.csv", "text\n" + "row\n" * 21)], {}, 400, "20 documents"),
        ([good] * 21, {}, 400, "20 files"),
        ([good, ("good.txt", "Other.")], {}, 400, "two different texts"),
        ([("a.txt", "x" * 2_000_000)], {}, 413, "--max-body-size"),
        ([good], {"wait": "perhaps"}, 400, "wait"),
        ([good], {"colection": "x"}, 400, "colection"),
    ]:
        answer = upload(client, *files, collection="refused", **fields)
        assert (answer.status_code, cause in answer.json()["error"]["message"]) == (status, True), answer.text
    for content, kind in [(b"{}", "application/json"), (b"--b\r\nContent-Dis", "multipart/form-data; boundary=b")]:
        assert client.post("/v1/documents/upload", content=content, headers={"Content-Type": kind}).status_code == 400
    assert "refused" not in client.get("/v1/collections").text


def test_what_was_stored_without_vectors_is_embedded_in_the_background(client, llama, folder, tmp_path):
    (tmp_path / "a.txt").write_text(f"{FILLER * 12}Our puppies, hounds and terriers bark at the kennels all night.")
    (tmp_path / "b.txt").write_text("Invoices are due in thirty days.")
    command_json("precompute", tmp_path, "--store", folder, "--model", llama, "--collection", "old")
    body = {"query": "dogs", "collection": "old", "mode": "vector"}
    until(lambda: not client.post("/v1/search", json=body).json()["warnings"])
    assert "terriers" in search(client, "dogs", collection="old", mode="vector")[0]["text"]


def test_an_edited_document_stays_in_vector_search_while_its_backlog_drains(client):
    def store(ending):
        text = f"Our puppies, hounds and terriers bark at the kennels. {FILLER * 40}\n\n{FILLER * 8}{ending}"
        body = {"collection": "edited", "documents": [{"id": "a", "text": text}], "wait": False, "kv": False}
        client.post("/v1/documents", json=body).raise_for_status()

    store("That is all.")
    until(lambda: metric(client, "embedding_backlog") == 0)
    store("Invoices are due in thirty days.")
    assert "terriers" in search(client, "dogs", collection="edited", mode="vector")[0]["text"]
    until(lambda: metric(client, "embedding_backlog") == 0)
    assert "Invoices" in search(client, "paying bills", collection="edited", mode="vector")[0]["text"]


def prompt_of(client, question, **fields):
    body = {"messages": [{"role": "user", "content": question}], **fields}
    return client.post("/detokenize", json=client.post("/tokenize", json=body).json()).json()["prompt"]


def test_an_exact_identifier_or_name_comes_first(client):
    chance = random.Random(0)
    names = {f"TKT-{chance.randrange(1000, 9999)}": f"{one}{other}ell" for one in "BKMZ" for other in "aeiou"}
    texts = [
        {"id": n, "text": f"Ticket {n}: {who} had the {chance.choice(['ramp', 'radar'])} mended."}
        for n, who in names.items()
    ]
    client.post("/v1/documents", json={"collection": "tickets", "documents": texts, "kv": False}).raise_for_status()
    for question in ("What is the status of ticket {0}?", "Was the ramp of {1} mended?"):
        found = [
            ids(search(client, question.format(*pair), collection="tickets", top_k=1))[0] for pair in names.items()
        ]
        assert found == list(names)
    assert (first := next(iter(names))) not in ids(search(client, first, collection="tickets", exclude_ids=[first]))


def test_keywords_decide_in_a_language_that_the_embedding_model_does_not_read(client):
    texts = ["Паром уходит в полдень.", "Собаки едут на палубе.", "Билеты продают в кассе.", "Кафе закрыто зимой."]
    client.post("/v1/documents", json={"collection": "ru", "documents": texts}).raise_for_status()
    asked = [
        "Когда уходят паромы?",
        "Можно ли взять с собой собаку?",
        "Сколько стоит билет?",
        "Работает ли зимой буфет?",
    ]
    assert [search(client, question, collection="ru")[0]["text"] for question in asked] == texts


@pytest.mark.parametrize(
    ("first", "following", "other"),
    [
        ("Welchen Port nutzt der Server?", "Wie kann ich ihn später ändern?", "Gibt es auf dem Schiff ein Café?"),
        ("Quel port utilise le serveur ?", "Comment est-ce que je change cela ?", "Où est le café du bateau ?"),
        ("Какой порт использует сервер?", "Как мне потом его изменить?", "Можно ли взять собаку на паром?"),
        ("服务器使用哪个端口", "我怎样才能修改它的值", "渡轮上可以带狗吗"),
    ],
)
def test_follow_ups_are_told_from_new_subjects_in_other_languages(first, following, other):
    assert [search_texts([first, last])[0][0] for last in (following, other)] == [f"{first}\n{following}", other]


def test_a_passage_comes_with_its_tables_header_or_its_rows_columns(client):
    header = "| Berth | Winter fee | Summer fee |\n|---|---|---|"
    table = f"---\nteam: ops\n---\n# Berths\n\n{header}\n" + "".join(f"| B{n} | {n}0 | {n}1 |\n" for n in range(90))
    rows = "id,text,vessel\nINC-4471,The ramp jammed.,Petrel\nINC-4472,The radar failed.,Tern\nTotal,,2\n"
    upload(client, ("berths.md", table), ("log.csv", rows), collection="tables").raise_for_status()
    (hit,) = search(
        client, question := "What is the summer fee of B80?", collection="tables", top_k=1, filter={"team": "ops"}
    )
    assert (hit["context"], "| B80 |" in hit["text"], "Summer" in hit["text"]) == (header, True, False)
    given = {"collection": "tables", "retrieve": {"top_k": 1}}
    assert f"{header}\n{hit['text']}" in prompt_of(client, question, **given)
    row, named = (
        "id: INC-4472\nvessel: Tern\nThe radar failed.",
        {"collection": "tables", "documents": [{"id": "INC-4472"}]},
    )
    for question, fields in (("INC-4472", given), ("What happened on the Tern?", given), ("So?", named)):
        assert row in prompt_of(client, question, **fields)
        assert sources(chat(client, question, **fields, blend={"mode": "blend", "prefix_cache": False}))[0] != "miss"


def test_source_code_is_cut_at_its_definitions(client):
    steps = "".join(f"    # step {n}\n    total += {n}\n\n" for n in range(9))
    parts = [
        f"# The {name} fare.\n@cached\ndef {name}_fare(total):\n{steps}    return total" for name in ("child", "dog")
    ]
    upload(client, ("fares.py", "\n\n\n".join(parts)), collection="code").raise_for_status()
    hits = search(client, "dog_fare", collection="code")
    assert [(hit["text"], hit["heading"], hit["title"]) for hit in hits] == [
        (parts[1], "def dog_fare(total)", None),
        (parts[0], "def child_fare(total)", None),
    ]


@pytest.mark.parametrize("retrieve", [{}, {"mode": "keyword"}, {"rerank": True}])
def test_an_unrelated_question_gets_no_sources(client, retrieve):
    unrelated, related = (
        chat(client, question, collection="notes", retrieve=retrieve).json()
        for question in ("Who was the first emperor of Rome?", "Can I bring my dog?")
    )
    assert (unrelated["sources"], "suits the question" in unrelated["blend"]["warnings"][0]) == ([], True)
    assert ids(related["sources"])[0] == "pets.md"


def test_retrieval_takes_only_the_passages_that_fit_and_says_so(client):
    documents = [f"Meeting {number}. {FILLER * 6}" for number in range(20)]
    client.post("/v1/documents", json={"collection": "long", "documents": documents, "kv": False}).raise_for_status()
    given = {"collection": "long", "retrieve": {"top_k": 20, "cite": True}, "max_tokens": 3}
    given["blend"] = {"explain": True}
    for answer in (
        chat(client, "committee", **given),
        client.post("/v1/completions", json={"prompt": "minutes"} | given),
    ):
        count, tokens = len(answer.json()["sources"]), answer.json()["usage"]["prompt_tokens"]
        assert tokens + 3 <= 2048 < tokens + 2 * tokens / count
        assert f"Only {count} of the 20 passages" in answer.json()["blend"]["warnings"][-1]
        assert [one["document_id"] for one in answer.json()["blend"]["segments"]] == ids(answer.json()["sources"])[::-1]


def test_reranking_gives_stock_transformers_scores_and_reads_a_long_text_to_its_end(client):
    query, texts, name = "Can I bring my dog?", [text for text, _ in NOTES.values()], RERANKING[1]
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name).requires_grad_(False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    pairs = tokenizer([query] * 5, [*texts, f"pets\n{texts[3]}"], padding=True, return_tensors="pt")
    *expected, with_files_name = model(**pairs).logits[:, 0].sigmoid().tolist()
    for path, documents in (("/v1/rerank", texts), ("/v2/rerank", [{"text": text} for text in texts])):
        results = client.post(path, json={"model": name, "query": query, "documents": documents, "top_n": 3}).json()[
            "results"
        ]
        assert [one["relevance_score"] for one in results] == pytest.approx(sorted(expected)[:0:-1], rel=1e-3)
        assert (results[0]["index"], results[0]["document"]) == (3, {"text": texts[3]})
    (hit,) = search(client, query, rerank=True, top_k=1)
    assert (hit["document_id"], hit["score"]) == ("pets.md", pytest.approx(with_files_name, abs=1e-5))
    long = {
        "query": "Where may dogs ride?",
        "documents": [FILLER * 60, FILLER * 60 + texts[3]],
        "return_documents": False,
    }
    first, second = client.post("/v1/rerank", json=long).json()["results"]
    assert (first["index"], "document" in first, first["relevance_score"] > 5 * second["relevance_score"]) == (
        1,
        False,
        True,
    )
    assert client.post("/v1/rerank", json=long | {"model": "other"}).status_code == 404


def test_reranking_without_its_model_is_refused(llama, tmp_path):
    with serving(llama, tmp_path) as plain:
        answers = [
            chat(plain, retrieve={"rerank": True}),
            plain.post("/v1/rerank", json={"query": "a", "documents": ["b"]}),
        ]
    assert [(one.status_code, one.json()["error"]["code"]) for one in answers] == [(400, "no_rerank_model")] * 2


def test_the_examples_in_the_openapi_description_work_in_their_order(client):
    """They are tried here, since this server has the models that some of them need."""
    for path, operations in client.get("/openapi.json").json()["paths"].items():
        for method, operation in operations.items():
            body = operation.get("requestBody", {}).get("content", {}).get("application/json")
            values = {one["name"]: one["example"] for one in operation.get("parameters", []) if "example" in one}
            if not body and not values:
                continue
            address = path.format(id=values.pop("id", None))
            answer = client.request(method, address, params=values, json=body and body["example"])
            assert answer.is_success, (method, path, answer.text)
    client.delete("/v1/collections/example").raise_for_status()
