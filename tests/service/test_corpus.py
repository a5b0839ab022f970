import json
import os
import subprocess
import sys
import tracemalloc
from pathlib import Path

import docx
import pytest
from docx.oxml import OxmlElement

from service.ingestion.readers.reading import Entry, Fields, Problem, Skipped, read_corpus
from storage.document import Document
from storage.errors import UserError
from tests.support.pdfs import at, save_pdf

TABLE = 'title,text,team\nLeave,"Café staff, “all” of them",hr\nTravel,"Trains.\nNo planes.",ops\n'
ROWS = [
    {"title": "Leave", "text": "Café staff, “all” of them", "team": "hr"},
    {"title": "Travel", "text": "Trains.\nNo planes.", "team": "ops"},
]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def scan(*paths, **flags):
    items = list(read_corpus(paths, Fields(**flags)))
    return [i.document for i in items if isinstance(i, Entry)], [i for i in items if isinstance(i, Problem)]


@pytest.fixture
def read(tmp_path):
    def without_warnings(name, content, **flags):
        documents, problems = scan(write(tmp_path / name, content), **flags)
        return documents, [problem for problem in problems if not problem.is_warning]

    return without_warnings


def clean_rows(name):
    return [Document(r["text"], f"{name}#{n}", r["title"], {"team": r["team"]}) for n, r in enumerate(ROWS, 1)], []


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_encodings_and_line_ends_do_not_change_the_documents(read, encoding, ending):
    def saved(text):
        return text.replace("\n", ending).encode(encoding)

    assert read("a.csv", saved(TABLE)) == clean_rows("a.csv")
    assert read("a.jsonl", saved(JSONL)) == clean_rows("a.jsonl")
    assert read("a.MD", saved("# Größe\n\n„groß“, 5 €\n \n")) == ([Document("# Größe\n\n„groß“, 5 €", "a.MD")], [])


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1251", "Привет, это проверка"),
        ("cp1250", "Zażółć gęślą jaźń, to jest właśnie przykład"),
        ("cp1254", "Çalışanların yıllık izin hakkı değişti"),  # noqa: RUF001
        ("shift_jis", "これは日本語の文章です"),
        ("gbk", "这是一个中文句子"),
    ],
)
def test_another_code_page_is_detected_or_named(read, encoding, text):
    assert read("a.txt", text.encode(encoding)) == ([Document(text, "a.txt")], [])
    for saved_as in (encoding, "utf-8", "utf-16"):
        assert read("a.txt", text.encode(saved_as), encoding=encoding) == ([Document(text, "a.txt")], [])


def test_a_doubtful_encoding_is_reported_and_a_late_accent_still_counts(tmp_path):
    _, [warning] = scan(write(tmp_path / "a.txt", "Café".encode("cp1252")))
    assert (warning.is_warning, "--encoding" in warning.message) == (True, True)
    for encoding in ("utf-8", "cp1252"):
        text = "Plain words. " * 30_000 + "Café, 5 €"
        assert scan(write(tmp_path / "b.txt", text.encode(encoding)))[0] == [Document(text, "b.txt")]


def test_a_stray_byte_in_a_file_said_to_be_utf8_spoils_only_its_row(read):
    documents, [problem] = read("a.csv", "text\nCafé\n".encode() + b"d\xe9j\xe0 vu\nlast\n", encoding="utf-8")
    assert [(d.id, d.text) for d in documents] == [("a.csv#1", "Café"), ("a.csv#3", "last")]
    assert problem.line == 3


@pytest.mark.parametrize(
    "table",
    [
        TABLE.replace(",", ";").replace("staff;", "staff,"),
        TABLE.replace(",", "\t").replace("staff\t", "staff,"),
        "sep=:\n" + TABLE.replace(",", ":").replace("staff:", "staff,"),
        "Policies, 2024\n\n" + TABLE,
        "Contents,,\n,,\n" + TABLE,
        TABLE.replace("hr\n", "hr\n\n,,\n  \n"),
        TABLE.replace("hr\n", "hr\ntitle,text,team\n"),
        TABLE.replace("title,text,team", " Title , PAGE_CONTENT ,team ,,"),
        TABLE.replace('Leave,"Café', ' Leave , " Café').replace('",hr', '" , hr ,'),
    ],
)
def test_a_messy_table_gives_the_documents_of_a_clean_one(read, table):
    assert read("a.CSV", table) == clean_rows("a.CSV")


def test_very_long_cells_and_unquoted_tsv_are_read(read):
    documents, problems = read("a.tsv", f'id\ttext\n1\t{"x" * 300_000}\n2\t"Hello" she said\n')
    assert ([d.text for d in documents], problems) == (["x" * 300_000, '"Hello" she said'], [])


@pytest.mark.parametrize("name", ["a.json", "a.jsonl", "a.ndjson"])
@pytest.mark.parametrize(
    "content",
    [
        JSONL.replace("}\n", "}\n\n{}\n"),
        json.dumps(ROWS),
        json.dumps(ROWS, indent=2),
        json.dumps({"count": 2, "tags": ["a"], "data": ROWS}),
        json.dumps({"content": ROWS}, indent=2),
        "\n".join(json.dumps(row, indent=2) for row in ROWS),
    ],
)
def test_the_shape_of_json_is_told_from_its_content(read, name, content):
    assert read(name, content) == clean_rows(name)


def test_other_fields_become_metadata_and_numeric_ids_strings(read):
    row = {"_ID": 7.0, "Contents": "a", "metadata": {"k": [1]}, "replies": [{"text": "b"}]}
    assert read("a.json", json.dumps(row)) == ([Document("a", "7", None, {"k": [1], "replies": [{"text": "b"}]})], [])
    assert read("a.csv", 'id,text,metadata\n07,a,"{""k"": 1}"\n') == ([Document("a", "07", None, {"k": 1})], [])


def test_flags_name_other_fields(read):
    flags = {"text": "body", "id": "key", "title": "name", "delimiter": "^"}
    assert read("a.csv", "Key^Name^Body^text\nk^N^b^t\n", **flags) == ([Document("b", "k", "N", {"text": "t"})], [])


@pytest.mark.parametrize("role", ["text", "id", "title"])
@pytest.mark.parametrize(("name", "content"), [("a.csv", "text\na\n"), ("a.json", '{"text": "a"}')])
def test_a_mistyped_field_flag_is_reported(read, role, name, content):
    _, problems = read(name, content, **{role: "typo"})
    assert f"--{role}-field" in problems[0].message


@pytest.mark.parametrize(
    ("name", "bad", "cause"),
    [
        ("a.csv", "x,one,two", "this row has 3"),
        ("a.csv", "x", "this row has 1"),
        ("a.csv", 'x,"open', "quote"),
        ("a.csv", "x, ", "no text"),
        ("a.csv", "x" * 1025 + ",b", "1024"),
        ("a.jsonl", '{"text": "cut', "not valid JSON"),
        ("a.jsonl", '{"text": "a", "content": "b"}', "--text-field"),
        ("a.jsonl", '{"text": ["a"]}', "not a string"),
        ("a.jsonl", '{"text": "a", "id": true}', "--id-field"),
        ("a.jsonl", '{"text": "a", "score": NaN}', "NaN"),
        ("a.jsonl", '{"text": "a", "k": ' + "[" * 70 + "]" * 70 + "}", "nested"),
        ("a.jsonl", '{"text": "a", "k": "\\ud83d"}', "broken character"),
        ("a.jsonl", "12", "neither"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_row_is_reported_by_line_and_keeps_its_number(read, tmp_path, name, bad, cause):
    start, end = ("id,text\n,a\n", ',"z"\n') if name == "a.csv" else ('\n{"text": "a"}\n', '{"text": "z"}\n')
    documents, [problem] = read(name, f"{start}{bad}\n{end}")
    assert [d.id for d in documents] == [f"{name}#1", f"{name}#3"]
    assert str(problem).startswith(f"{tmp_path / name}:3: ")
    assert cause in str(problem).encode().decode()


def test_a_broken_first_line_does_not_lose_the_rest_of_jsonl(read):
    documents, [problem] = read("a.jsonl", '{"text":\n' + JSONL)
    assert (len(documents), problem.line) == (2, 1)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "text,content\na,b\n", "--text-field"),
        ("a.csv", "id^text\n1^a\n", "--delimiter"),
        ("a.csv", "id,text\n", "no rows"),
        ("a.json", json.dumps(ROWS, indent=1)[:-9], "not valid JSON"),
        ("a.txt", " \n", "no text"),
        ("a.txt", bytes(range(256)) * 4, "binary"),
        ("a.txt", "Café staff get 25 days.\0\n\nThey are paid.\n", "NUL"),
        ("a.txt", "{\\rtf1 hello}", "RTF"),
        ("a.txt", "some words".encode("utf-16")[:-1], "cut short"),
        ("a.pdf", "words", "not a PDF"),
        ("a.docx", "words", "not a DOCX"),
        ("a.docx", b"\xd0\xcf\x11\xe0", "encrypted"),
        ("a.xls", "words", ".csv"),
    ],
    ids=lambda value: ascii(value[:20]),
)
def test_a_file_that_cannot_be_read_for_certain_is_refused_with_the_cause(read, name, content, cause):
    documents, [problem] = read(name, content)
    assert not documents
    assert cause in problem.message


def test_html_keeps_its_paragraphs_and_drops_what_is_not_shown(read):
    page = (
        '<meta charset="windows-1251"><title> Привет </title><style>p {}</style><script>go()</script><!-- note -->'
        "<h1>Leave</h1><p>Un<b>paid</b>\n <i>days</i> &amp; more<br>next<p>Second<ul><li>a<li>b</ul>"
        "<table><tr><th>k<th>v<tr><td>1<td>2</table><pre>if x:\n  y</pre>" + "<div>" * 2000 + "deep"
    )
    text = "# Leave\n\nUnpaid days & more\nnext\n\nSecond\n\n- a\n- b"
    text += "\n\n| k | v |\n| 1 | 2 |\n\n```\nif x:\n  y\n```\n\ndeep"
    assert read("a.htm", page.encode("cp1251")) == ([Document(text, "a.htm", "Привет")], [])


def test_docx_keeps_tables_in_order_and_accepts_tracked_changes(tmp_path):
    word = docx.Document()
    word.add_paragraph("Before\tit\nall")
    for cell, text in zip(word.add_table(2, 2)._cells, "abcd", strict=True):
        cell.text = text
    last = word.add_paragraph("After")
    for tag, text in [("w:ins", " new"), ("w:del", " old")]:
        change = OxmlElement(tag)
        change.append(last.add_run(text)._r)
        last._p.append(change)
    word.save(tmp_path / "a.docx")
    assert scan(tmp_path) == ([Document("Before\tit\nall\n\n| a | b |\n| c | d |\n\nAfter new", "a.docx")], [])


@pytest.mark.parametrize("password", [None, ""])
def test_a_pdf_that_opens_without_a_password_gives_its_pages(tmp_path, password):
    file = save_pdf(tmp_path / "a.pdf", [at(10, 100, "One"), at(10, 100, "Two")], password)
    assert scan(file) == ([Document("One\n\nTwo", "a.pdf", page_starts=(0, 5))], [])


def test_a_locked_or_scanned_pdf_is_refused(tmp_path):
    _, [locked, scanned] = scan(
        save_pdf(tmp_path / "a.pdf", [at(10, 100, "One")], "secret"), save_pdf(tmp_path / "b.pdf", [""])
    )
    assert "encrypted" in locked.message
    assert "OCR" in scanned.message


def test_a_folder_is_read_in_order_without_what_is_not_a_document(tmp_path, monkeypatch):
    root = tmp_path / "docs"
    for name in ["z.txt", "a/b.rst", "c.png", ".d.txt", ".git/e.txt", "~$f.docx", "s/catalog.sqlite", "s/g.txt"]:
        write(root / name, name)
    write(tmp_path / "outside.txt", "outside")
    os.mkfifo(root / "pipe.txt")
    (root / "a/loop").symlink_to(root)
    (root / "a/up").symlink_to(tmp_path)
    (root / "gone.txt").symlink_to("nowhere")
    monkeypatch.chdir(tmp_path)
    assert list(read_corpus([Path("docs")], Fields())) == [
        Entry(root / "a/b.rst", None, Document("a/b.rst", "a/b.rst")),
        Skipped(root / "c.png"),
        Problem(root / "gone.txt", None, "cannot be read: No such file or directory"),
        Entry(root / "z.txt", None, Document("z.txt", "z.txt")),
    ]
    assert [p.file for p in scan(root / "s", root / "pipe.txt")[1]] == [root / "s", root / "pipe.txt"]


def test_a_folder_that_cannot_be_listed_is_reported(tmp_path, monkeypatch):
    def refuse(folder):
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr(os, "listdir", refuse)
    assert scan(tmp_path) == ([], [Problem(tmp_path, None, "the folder cannot be listed: Permission denied")])


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_a_file_name_that_is_not_utf8_is_escaped(tmp_path):
    write(tmp_path / os.fsdecode(b"caf\xe9.txt"), "a")
    write(tmp_path / os.fsdecode(b"vid\xe9.txt"), "")
    [document], [problem] = scan(tmp_path)
    assert document.id == "caf\\xe9.txt"
    assert str(problem).endswith("vid\\xe9.txt: has no text")


def test_a_repeat_is_given_once_and_a_clash_names_the_first_place(tmp_path):
    first = write(tmp_path / "a.csv", "id,text\n1,same\n")
    write(tmp_path / "b.jsonl", '{"id": 1, "text": "same"}\n{"id": "1", "text": "other"}\n')
    documents, [problem] = scan(tmp_path)
    assert (documents, problem.line) == ([Document("same", "1")], 2)
    assert f"{first}:2" in problem.message


@pytest.mark.parametrize(
    ("name", "flags", "cause"),
    [
        ("missing", {}, "does not exist"),
        (".", {"encoding": "utf-9"}, "--encoding"),
        (".", {"encoding": "base64"}, "--encoding"),
        (".", {"delimiter": "::"}, "--delimiter"),
    ],
)
def test_a_bad_path_or_option_is_refused_before_any_reading(tmp_path, name, flags, cause):
    with pytest.raises(UserError, match=cause):
        read_corpus([write(tmp_path / "a.txt", "a"), tmp_path / name], Fields(**flags))


@pytest.mark.parametrize(("name", "head", "row"), [("a.csv", "text\n", "%s\n"), ("a.json", "", '{"text": "%s"}\n')])
def test_rows_are_streamed(tmp_path, name, head, row):
    path = write(tmp_path / name, head + row % ("x" * 10_000) * 1600)
    tracemalloc.start()
    try:
        count = sum(isinstance(item, Entry) for item in read_corpus([path], Fields()))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert count == 1600
    assert peak < path.stat().st_size / 4


def test_format_libraries_wait_for_their_first_file():
    code = "import sys, service.ingestion.readers.reading\n"
    code += "print({'bs4', 'docx', 'docling', 'pypdfium2', 'chardet'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize("delimiter", ",;\t")
def test_a_table_without_a_text_column_is_one_document(read, delimiter):
    content = 'Fees of 2025\n\nberth,fee,note\nB1,511,"wide, deep"\nB2,522\nTotal,1033,\n'.replace(",", delimiter)
    (document,), problems = read("fees.csv", content)
    rows = f"| berth | fee | note |\n| B1 | 511 | {' '.join(f'wide{delimiter} deep'.split())} |\n| B2 | 522 |  |"
    assert (document.id, document.text, problems) == ("fees.csv", f"Fees of 2025\n\n{rows}\n| Total | 1033 |  |", [])


@pytest.mark.parametrize("last", ["Total,,30", "Grand total,30", ",,€30.50", "Summe:,,30"])
def test_a_row_of_totals_is_left_out_with_a_warning(tmp_path, last):
    documents, (problem,) = scan(write(tmp_path / "a.csv", f"id,text,cost\na,Paint,10\nb,Rope,20\n{last}\n"))
    assert ([one.id for one in documents], problem.is_warning, problem.line) == (["a", "b"], True, 4)


def test_a_folder_gives_code_and_settings_but_no_secret_and_nothing_that_git_ignores(tmp_path):
    key = "-----BEGIN PRIVATE KEY-----\n" + "MIIEvQIBADANBgkqhkiG9w0BAQEFAASC" * 2
    kept = {"Makefile": "all:", "app/keep.log.md": "a", "app/main.py": "# a\nb = 1", "package.json": '{"name": "é"}'}
    kept |= {"tls.md": "It begins with -----BEGIN PRIVATE KEY-----\n...", "tokenizer.py": "a"}
    others = {"build/a.md": "a", "app/a.log.md": "a", "app/local.py": "a", "app/__init__.py": "", ".env": "A=1"}
    others |= {"prod.env": "A=1", "secrets.yaml": "a: 1", "id_rsa": key, "account.json": json.dumps({"key": key})}
    others |= {"../.git/HEAD": "", "../.gitignore": "build/\n*.log.md", "app/.gitignore": "\ufeff/local.py\r\n!keep*"}
    for name, content in (kept | others | {"package.json": json.dumps({"name": "é"})}).items():
        write(tmp_path / "repository" / "src" / name, content)
    documents, problems = scan(folder := tmp_path / "repository" / "src")
    assert ({one.id: one.text for one in documents}, problems) == (kept, [])
    assert [one.id for one in scan(folder / "build")[0]] == ["a.md"]
    assert sum(isinstance(one, Entry) for one in read_corpus([folder], Fields(), gitignore=False)) == len(kept) + 3
