"""JSON of every shape, notebooks' outputs, subtitles, LaTeX, RTF, OpenDocument and plain files of other names."""

import json
import zipfile

import odfdo
import pytest

from service.ingestion.readers import json_lists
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
        {"total": 1250.5, "items": RECORDS},
        {"version": "2.0.0", "tasks": [{"label": "build"}]},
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
    assert text_of("a.json", '[{"v": 1.10, "w": [0.5, 2.50], "x": "1.0"},]').endswith('| 1.10 | [0.5, "2.50"] | 1.0 |')
    documents, [problem] = scan(write(tmp_path / "a.jsonl", '{"q": 1}\n{"q": \n{"q": 3}\n'))
    assert (documents, problem.line) == ([], 2)


def test_half_an_emoji_stays_as_it_is_written(text_of):
    assert text_of("a.json", r'{"a": "\ud83d", "b": "\u00e9"}') == r'{"a": "\ud83d", "b": "é"}'


def test_each_of_many_lists_is_looked_through_once(text_of, monkeypatch):
    seen = []
    monkeypatch.setattr(json_lists, "_has_prose", seen.append)
    text_of("a.json", json.dumps({f"list {number}": RECORDS for number in range(50)}))
    assert len(seen) == 2 * 50  # as rows, and then as a whole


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
        ("a.vtt", "WEBVTT\n\n0:0:1.0 --> 0:0:2.50\n\nOne\n\ntwo\n\nNOTE no\n\n7\n00:03.000 --> 00:04.000\nA --> B\n",
         "[00:00:01] One two A --> B"),
        ("a.srt", "1\n00:00:03 --> 00:00:04\nIf a <b and c> d,\n\n2\n00:00:05:000 --> 00:00:06:000\n3 --> 4\n",
         "[00:00:03] If a <b and c> d, 3 --> 4"),
    ],
    ids=["voices", "rolling", "subrip", "loose webvtt", "loose subrip"],
)  # fmt: skip
def test_subtitles_become_a_transcript(text_of, name, content, text):
    assert text_of(name, content) == text


def test_a_cue_without_valid_times_is_reported(tmp_path):
    _, [warning] = scan(write(tmp_path / "a.vtt", "WEBVTT\n\n00:01.000 --> 00:02.000\na\n\n00:03 --> later\nb\n"))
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
        ("\\begin{verbatim}\n# a.\n\n\\vskip 3pt %b\n\\end{verbatim}", "```\n# a.\n\n\\vskip 3pt %b\n```"),
        ("\\SIrange{3}{5}{\\metre}, \\job{2019}{2021}", "3\u20135 metre, 2019 2021"),
        ("Now.\\todo{99}\n\\begin{comment}\nOld.\n\\end{comment}", "Now."),
        ("\\begin{enumerate}\\itemsep0em\\setlength{\\parskip}{0pt}\\item One\\end{enumerate}", "1. One"),
        ("\\providecommand{\\tight}{\\setlength{\\a}{0pt}}\\begin{enumerate}\\tight\\item A\\end{enumerate}", "1. A"),
        ("\\newcommand{\\co}{\\textsc{Li} \\& Co}\\renewcommand{\\sout}{}\\co pays \\sout{4}", "Li & Co pays ~~4~~"),
        ("\\def\\bq{\\begin{quote}}\\def\\eq{\\end{quote}}\\bq 3--5\\eq", "3\u20135"),
        ("\\resizebox{5cm}{!}{\\begin{tabular}{ll}a & b\\\\ \\cmidrule(lr){1-2}\\rowcolor{red} 1 & 2\\end{tabular}}",
         "| a | b |\n| 1 | 2 |"),
        ("\\begin{minipage}{0.5\\textwidth}40 l\\end{minipage}", "40 l"),
        ("\\begin{frame}{Limits}\\begin{block}{Pier 4}12 t\\end{block}\\end{frame}", "# Limits\n\nPier 4\n\n12 t"),
    ],
)  # fmt: skip
def test_latex_keeps_its_facts(text_of, body, text):
    assert text_of("a.tex", f"\\documentclass{{article}}\n\\begin{{document}}\n{body}\n\\end{{document}}") == text


def test_latex_may_declare_its_encoding(text_of):
    source = "\\usepackage[latin2]{inputenc}\n\\begin{document}Łódź\\end{document}"
    assert text_of("a.tex", source.encode("iso8859-2")) == "Łódź"


def test_latex_that_is_too_large_or_is_read_only_in_part_is_refused(tmp_path, monkeypatch):
    file = write(tmp_path / "a.tex", "One.\n\n\\section{Two}")
    monkeypatch.setattr("docling.backend.latex.backend.LatexDocumentBackend._get_heading_level", None)
    assert "read whole" in scan(file)[1][0].message
    monkeypatch.setattr("service.ingestion.readers.latex.MAX_BYTES", 8)
    assert "split it" in scan(file)[1][0].message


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
        (rb"{\stylesheet{\s2\b Heading 2;}}\pard\s2 Fares\par\pard\s0 Text\par", "## Fares\n\nText"),
        (rb'5 {\f1 m}g {\f1\'b3} {\field{\*\fldinst SYMBOL 177 \\f "Symbol"}{\fldrslt}}\u-3920?', "5 \u03bcg ≥ ±°"),
        (rb"{\pntext 2.\tab}{\*\pn{\pntxta .}}10{\up6 5}{\dn2  in all}", "2.\t10^5 in all"),
        (rb"A{\shp{\*\shpinst{\sp{\sn a}{\sv 2}}{\shptxt\pard Box\par}}{\shprslt Box}}", "A\nBox"),
        (rb"{\mmath{\*\moMath{\mf{\mfPr{\mtype lin}}{\mnum{\mr 1}}{\mden{\mr 2}}}}{\mmathPict}} l", "(1)/(2) l"),
        (rb"{\f2\'83e\'95\\} \\'83e", "テ表 \\'83e"),
        (b"\\intbl a\\\nb\\cell c\\cell\\row", "| a b | c |"),
        (
            rb"\trowd\cellx10\cellx20\cellx30 R\cell A\cell B\cell\row\trowd\cellx10\cellx31 North\cell 9\cell\row"
            rb"\trowd\clvmrg\cellx10\cellx20\clmrg\cellx30\cell 4\cell\cell\row",
            "| R | A | B |\n| North | 9 | 9 |\n| North | 4 | 4 |",
        ),
    ],
)
def test_rtf_keeps_its_facts(text_of, body, text):
    fonts = rb"{\fonttbl{\f0\fcharset0 Arial;}{\f1\fcharset2 Symbol;}{\f2\fcharset128 Mincho;}}"
    assert text_of("a.rtf", rb"{\rtf1\ansi" + fonts + body + b"}") == text


def save_opendocument(path, kind, *parts, styles=(), members=None):
    document = odfdo.Document(kind)
    document.body.clear()
    for name, properties in {
        "up": 'style:text-position="super 58%"',
        "down": 'style:text-position="-25% 58%"',
        "out": 'style:text-line-through-style="solid"',
    }.items():
        style = (
            f'<style:style style:name="{name}" style:family="text"><style:text-properties {properties}/></style:style>'
        )
        document.insert_style(odfdo.Element.from_tag(style), automatic=True)
    for style in styles:
        document.content.get_element("//office:automatic-styles").append(odfdo.Element.from_tag(style))
    for name, content in (members or {}).items():
        document.set_part(name, content)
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


def test_an_opendocument_text_keeps_its_formulas_text_boxes_and_line_breaks(tmp_path):
    formula = b'<math xmlns="http://www.w3.org/1998/Math/MathML"><mfrac><mn>1</mn><mn>2</mn></mfrac></math>'
    box = "<draw:frame><draw:text-box><text:p>4418</text:p></draw:text-box></draw:frame>"
    document = save_opendocument(
        tmp_path / "a.odt",
        "text",
        '<text:p>Add <draw:frame><draw:object xlink:href="./Object 1"/></draw:frame> litre.</text:p>',
        f"<text:p>Pay 40{box} now.</text:p>",
        '<text:p>101<text:span text:style-name="down">2</text:span><text:line-break/>34</text:p>',
        members={"Object 1/content.xml": formula},
    )
    assert document.text == "Add (1)/(2) litre.\n\nPay 40 now.\n\n4418\n\n101_2\n34"


def test_an_opendocument_list_has_the_numbers_that_it_shows(tmp_path):
    def listed(how, *items):
        within = "".join(f"<text:list-item>{item}</text:list-item>" for item in items)
        return f"<text:list {how}>{within}</text:list>"

    level = '<text:list-level-style-number text:level="{}" style:num-format="{}" style:num-suffix=")" {}/>'.format
    levels = level(1, "1", 'text:start-value="4"') + level(2, "a", 'text:display-levels="2"')
    item, named = "<text:p>{}</text:p>".format, 'text:style-name="L"'
    document = save_opendocument(
        tmp_path / "a.odt",
        "text",
        listed(f'{named} xml:id="first"', item("Rent") + listed("", item("cash"), item("card"))),
        listed(named, listed("", item("cheque"))),
        item("Then:"),
        listed(f'{named} text:continue-list="first"', item("Pets")),
        item("Anew:"),
        listed(named, item("Keys")),
        styles=[f'<text:list-style style:name="L">{levels}</text:list-style>'],
    )
    assert document.text == "4) Rent\n  4.a) cash\n  4.b) card\n  4.c) cheque\n\nThen:\n\n5) Pets\n\nAnew:\n\n4) Keys"


def test_opendocument_headings_have_their_outlines_numbers(tmp_path):
    heading = '<text:h text:style-name="Heading_20_1" text:outline-level="1">{}</text:h>'.format
    document = save_opendocument(tmp_path / "a.odt", "text", heading("Rent"), heading("Pets"))
    assert document.text == "# 1. Rent\n\n# 2. Pets"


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
