"""JSON of every shape, notebooks' outputs, subtitles, LaTeX, RTF, OpenDocument and plain files of other names."""

import json
import zipfile

import odfdo
import pytest

from tests.service.test_corpus import ROWS, scan, write

RECORDS = [{"sku": "K-1", "price": 19.5}, {"sku": "T-2", "price": 24, "tags": ["é"]}]
RECORDS_TABLE = '| sku | price | tags |\n| K-1 | 19.5 |  |\n| T-2 | 24 | ["é"] |'


@pytest.fixture
def text_of(tmp_path):
    def only_text(name, content):
        (document,), problems = scan(write(tmp_path / name, content))
        assert (document.id, problems) == (name, [])
        return document.text

    return only_text


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    "value",
    [
        {"key": "OPS-7", "description": "The seal failed.", "comments": ROWS},
        {"description": "Leaking", "comments": ROWS},
        {"id": 1, "data": ROWS},
        {"summary": "密封失效", "data": ROWS},
        {"order": "A-7", "total": 30, "items": RECORDS},
        {"name": "tide-clock", "version": "1.4.0", "contributors": [{"name": "Al Moss"}]},
        {"openapi": "3.1.0", "servers": [{"url": "/"}], "tags": [{"name": "a"}], "paths": {}},
        {"files": ["a.ts", "b.ts"]},
        {"content": ["./src/**"], "theme": {}},
        {"train": ROWS, "test": ROWS},
        [[1, 2], [3, 4]],
        [{f"field {number}": number} for number in range(20)],
    ],
)
def test_json_that_is_not_clearly_a_list_of_documents_is_one_as_written(text_of, value, indent):
    assert text_of("a.json", json.dumps(value, indent=indent)) == json.dumps(value, indent=indent, ensure_ascii=False)


@pytest.mark.parametrize(
    "content",
    [
        '{\n  // a 5" pipe\n  "options": {\n    "strict": true, /* "on" */\n    "url": "http://a",\n  }\n}',
        '/* shared */\n{"strict": true}',
        '{"strict": true,}',
    ],
)
def test_json_may_have_comments_and_trailing_commas(text_of, content):
    assert text_of("tsconfig.json", content) == content


@pytest.mark.parametrize(
    "content",
    [
        json.dumps(RECORDS),
        json.dumps(RECORDS, indent=1)[:-1] + ",]",
        json.dumps({"total": 2, "next": None, "results": RECORDS}),
        "\n".join(map(json.dumps, RECORDS)),
    ],
)
def test_records_without_a_text_field_are_a_table(text_of, content):
    assert text_of("a.json", content) == RECORDS_TABLE


def test_records_keep_their_figures_and_their_lists_name_and_report_a_bad_line(text_of, tmp_path):
    assert text_of("a.json", '{"recalled": [{"v": 1.10}, {"v": 0}]}') == "recalled\n\n| v |\n| 1.10 |\n| 0 |"
    documents, [problem] = scan(write(tmp_path / "a.jsonl", '{"q": 1}\n{"q": \n{"q": 3}\n'))
    assert (documents, problem.line) == ([], 2)


def test_a_named_text_field_picks_the_record_or_its_list(tmp_path):
    file = write(tmp_path / "a.json", json.dumps({"description": "The seal failed.", "comments": ROWS}))
    assert [one.text for one in scan(file, text="description")[0]] == ["The seal failed."]
    assert [one.text for one in scan(file, text="text")[0]] == [row["text"] for row in ROWS]


def test_a_table_may_have_one_column(text_of):
    assert text_of("a.csv", 'port\nOrla\n"Holm, North"\nSkerry, South\nport\n') == (
        "| port |\n| Orla |\n| Holm, North |\n| Skerry, South |\n| port |"
    )


@pytest.mark.parametrize(
    ("data", "shown"),
    [
        ({"text/plain": ["<Styler at 0x7f>"], "text/html": ["<table><tr><td>Orla", "<td>4.7"]}, "| Orla | 4.7 |"),
        ({"text/html": "<style>p {}</style><p>10<sup>5</sup>"}, "10^5"),
        ({"text/plain": "<IPython.core.display.Math object>", "text/latex": "$x^2$"}, "```\n$x^2$\n```"),
        ({"text/plain": "<IPython.core.display.JSON object>", "application/json": {"a": 1}}, '```\n{"a": 1}\n```'),
        ({"text/plain": "a  4.7", "text/html": "<p>a"}, "```\na  4.7\n```"),
    ],
)
def test_a_notebooks_output_without_a_text_form_is_read_from_its_rich_one(text_of, data, shown):
    cell = {"cell_type": "code", "source": "", "outputs": [{"output_type": "display_data", "data": data}]}
    assert text_of("a.ipynb", json.dumps({"cells": [cell]})) == f"Output:\n{shown}"


def test_a_notebooks_output_loses_its_terminal_codes_for_links_and_the_cursor(text_of):
    printed = "\x1b[?25lSee \x1b]8;;file:///report\x07the report\x1b]8;;\x07."
    cell = {"cell_type": "code", "source": "", "outputs": [{"output_type": "stream", "text": printed}]}
    assert text_of("a.ipynb", json.dumps({"cells": [cell]})) == "Output:\n```\nSee the report.\n```"


@pytest.mark.parametrize(
    ("name", "content", "text"),
    [
        ("a.vtt", "WEBVTT\n\nNOTE draft\n\nid-1\n00:01.000 --> 00:04.000 line:0\n<v Ana>R&amp;D moves\nto</v>\n\n"
         "id-2\n00:04.000 --> 00:05.000\n<v Ana><i>12 June</i>.\n<v.loud Bo Li>Yes.\n",
         "[00:00:01] Ana: R&D moves to 12 June.\n\n[00:00:04] Bo Li: Yes."),
        ("a.vtt", "WEBVTT\nKind: captions\n\n00:00.000 --> 00:02.000\n \nwe<00:00:01.000><c> sail</c>\n\n"
         "00:02.000 --> 00:03.000\nwe sail\nat<00:00:02.500><c> six</c>\n", "[00:00:00] we sail at six"),
        ("a.srt", "1\r\n00:00:01,000 --> 00:00:02,000\r\n{\\an8}<font color=red>If a < b > c,</font>\r\n\r\npay\r\n"
         "40\r\n \r\n2\r\n01:02:03,000 --> 01:02:04,000\r\n25\r\n", "[00:00:01] If a < b > c, pay 40\n\n[01:02:03] 25"),
    ],
    ids=["voices", "rolling", "subrip"],
)  # fmt: skip
def test_subtitles_become_a_transcript(text_of, name, content, text):
    assert text_of(name, content) == text


def test_a_cue_without_valid_times_is_reported(tmp_path):
    _, [warning] = scan(write(tmp_path / "a.vtt", "WEBVTT\n\n00:01.000 --> 00:02.000\na\n\nsoon --> later\nb\n"))
    assert (warning.is_warning, "1 of its cues" in warning.message) == (True, True)


@pytest.mark.parametrize(
    ("body", "text"),
    [
        ("\\section{Result}\nThe caf\\'e lifts 40\\% of $x^2$. % or 50\n", "# Result\n\nThe café lifts 40% of $x^2$."),
        ("10\\textsuperscript{5} at \\sout{40} 25", "10^5 at ~~40~~ 25"),
        ("Stock: 480\\footnote{In May.} crates.", "Stock: 480 [Note: In May.] crates."),
        ("\\begin{tabular}{lll}a & b & c\\\\ 1 & & 3\\end{tabular}", "| a | b | c |\n| 1 |  | 3 |"),
        ("\\begin{itemize}\\item One \\item Two\\end{itemize}", "- One\n- Two"),
        ("\\SI{40}{\\milli\\litre\\per\\second} or \\qty{2}{kg}", "40 millilitre per second or 2 kg"),
        ("3--5, 3\\texttimes4, 5\\texteuro, 1\\\\2, \\verb|--a|", "3\u20135, 3\u00d74, 5€, 1\n2, --a"),
        ("\\begin{tabular}{ll}\\multicolumn{2}{c}{a}\\\\ 1 & 2\\end{tabular}", "| a | a |\n| 1 | 2 |"),
        ("\\textless{}5, \\textminus3, \\textdollar4, 1\\quad2", "<5, -3, $4, 1 2"),
        ("Pier~4\\ 12 is ``open''.", "Pier 4 12 is “open”."),
        ("Now.\n\\iffalse\nOld.\n\\fi", "Now."),
        ("\\newcommand{\\fee}{25}It is \\pounds\\fee.", "It is £25."),
        ("\\begin{verbatim}\n# a %b\n\\end{verbatim}", "```\n# a %b\n```"),
    ],
)  # fmt: skip
def test_latex_keeps_its_facts(text_of, body, text):
    assert text_of("a.tex", f"\\documentclass{{article}}\n\\begin{{document}}\n{body}\n\\end{{document}}") == text


def test_a_text_pulls_in_no_other_file(tmp_path, monkeypatch):
    other = write(tmp_path / "other.tex", "Quokka")
    monkeypatch.chdir(tmp_path)
    latex = write(tmp_path / "a.tex", f"Own. \\input{{other}} \\include{{{other}}} \\lstinputlisting{{other.tex}}")
    documents, [warning] = scan(latex, write(tmp_path / "a.rst", f".. include:: {other}"))
    assert ["Quokka" in document.text for document in documents] == [False, False]
    assert (warning.is_warning, "'other'" in warning.message) == (True, True)


@pytest.mark.parametrize(
    ("body", "text"),
    [
        (rb"The caf\'e9 closes\line at six.\par Go \u-10179?\u-8576?\par", "The café closes\nat six.\n\nGo 🚀"),
        (b"\\ansicpg1251 \\'cf\xf0\xe8", "При"),
        (rb"10{\super 5} at \strike 40\strike0 25{\v  hidden}{\deleted 9}.", "10^5 at ~~40~~ 25."),
        (rb"{\stylesheet{\outlinelevel0 H;}}\pard\outlinelevel1 Fares\par\pard Text", "## Fares\n\nText"),
        (rb"\trowd\intbl a\par b\cell\cell 3|4\cell\row\pard End", "| a b |  | 3\\|4 |\n\nEnd"),
        (rb"480{\super\chftn{\*\footnote\pard\plain In May.}} crates", "480 [Note: In May.] crates"),
        (rb'{\field{\*\fldinst{HYPERLINK "http://a"}}{\fldrslt{Map}}} {\pict 0a1b}{\header Page}here', "Map here"),
    ],
)
def test_rtf_keeps_its_facts(text_of, body, text):
    assert text_of("a.rtf", rb"{\rtf1\ansi{\fonttbl{\f0 Arial;}}" + body + b"}") == text


def save_opendocument(path, kind, *parts):
    document = odfdo.Document(kind)
    document.body.clear()
    for name, properties in {
        "up": 'style:text-position="super 58%"',
        "out": 'style:text-line-through-style="solid"',
    }.items():
        style = (
            f'<style:style style:name="{name}" style:family="text"><style:text-properties {properties}/></style:style>'
        )
        document.insert_style(odfdo.Element.from_tag(style), automatic=True)
    for part in parts:
        document.body.append(odfdo.Element.from_tag(part))
    document.save(path)
    (read,), problems = scan(path)
    assert not problems
    return read


def table(name, *rows):
    cells = ("".join(f"<table:table-cell><text:p>{cell}</text:p></table:table-cell>" for cell in row) for row in rows)
    body = "".join(f"<table:table-row>{row}</table:table-row>" for row in cells)
    return f'<table:table table:name="{name}">{body}</table:table>'


RUNS = '10<text:span text:style-name="up">5</text:span> at <text:span text:style-name="out">40</text:span>25'
FACT = "10^5 at ~~40~~ 25"


def test_an_opendocument_text_keeps_its_facts(tmp_path):
    note = "<text:note><text:note-citation>1</text:note-citation><text:note-body><text:p>In May.</text:p>"
    document = save_opendocument(
        tmp_path / "a.odt",
        "text",
        "<text:tracked-changes><text:changed-region><text:deletion><text:p>Old</text:p></text:deletion>"
        "</text:changed-region></text:tracked-changes>",
        '<text:h text:outline-level="1">Limits</text:h>',
        f"<text:p>{RUNS}<office:annotation><text:p>Sure?</text:p></office:annotation></text:p>",
        f"<text:p>480{note}</text:note-body></text:note><text:s/>crates</text:p>",
        f"<text:list><text:list-item><text:p>{RUNS}</text:p></text:list-item></text:list>",
        table("t", ("a", "b"), ("", RUNS)),
    )
    assert (
        document.text
        == f"# Limits\n\n{FACT}\n\n480[^1] crates\n\n- {FACT}\n\n| a | b |\n|  | {FACT} |\n\n[^1]: In May."
    )


def test_an_opendocument_sheet_is_one_table(tmp_path):
    sheet = table("Fares", ("Route", "", "Fare"), ("", "", ""), ("North", "", RUNS))
    document = save_opendocument(tmp_path / "a.ods", "spreadsheet", sheet)
    assert document.text == f"# Fares\n\n| Route | Fare |\n| North | {FACT} |"


def test_opendocument_slides_are_pages_with_their_notes(tmp_path):
    frame = '<draw:frame presentation:class="{}"><draw:text-box><text:p>{}</text:p></draw:text-box></draw:frame>'.format
    notes = f"<presentation:notes>{frame('notes', 'Say it twice.')}</presentation:notes>"
    slides = [frame("title", "Limits") + frame("outline", RUNS) + notes, table("t", ("a", "b"))]
    slides[1] = f"<draw:frame>{slides[1]}</draw:frame>"
    pages = (f'<draw:page draw:name="page{number}">{slide}</draw:page>' for number, slide in enumerate(slides))
    document = save_opendocument(tmp_path / "a.odp", "presentation", *pages)
    assert document.text == f"# Limits\n\n{FACT}\n\nSay it twice.\n\n| a | b |"
    assert document.page_starts == (0, document.text.index("|"))


@pytest.mark.parametrize(
    ("member", "content", "cause"),
    [
        ("META-INF/manifest.xml", "<manifest><encryption-data/></manifest>", "encrypted"),
        ("content.xml", '<table-row number-rows-repeated="999999999"><c><p/></c></table-row>', "repeats over"),
    ],
)
def test_an_opendocument_file_that_cannot_be_read_whole_is_refused(tmp_path, member, content, cause):
    with zipfile.ZipFile(tmp_path / "a.ods", "w") as package:
        package.writestr(member, content)
    assert cause in scan(tmp_path)[1][0].message


def test_a_folder_gives_logs_and_readmes_but_no_lock_file_and_no_secret(tmp_path):
    records = json.dumps(RECORDS)
    kept = {"README": "Run make.", "LICENSE-MIT": "Free.", "import.log": "disk full", "stock.json": records}
    kept |= {"api.json": '{"openapi": "3.1.0", "example": {"password": "hunter22"}}', "password-rules.csv": "a\nb"}
    kept |= {"en.json": '{"password": "Password", "apiKey": "${KEY_1}", "next-auth-token": "1.0.0-rc1"}'}
    names = ["npm-shrinkwrap.json", "packages.lock.json", "credentials.json", "accessTokens.json", "secrets.jsonl"]
    names += ["cookies.json", "dev.postman_environment.json", "token.log", "history", "credentials", "yarn.lock"]
    others = dict.fromkeys(names, records) | {"passwords.csv": "a\nb", "Passwords.rtf": "{\\rtf1 a}"}
    others |= {"users.json": '[{"name": "al", "password": "hunter22"}]', "app.json": '// a\n{"ApiKey": "sk-12ab34"}'}
    for name, content in (kept | others).items():
        write(tmp_path / name, content)
    documents, problems = scan(tmp_path)
    assert ({document.id for document in documents}, problems) == (set(kept), [])
    assert len(scan(tmp_path / "users.json")[0]) == 1
