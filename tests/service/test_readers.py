"""No reader changes a fact."""

import io
import json
import zipfile
from pathlib import Path

import docx
import openpyxl
import PIL.Image
import pptx
import pytest
from docx.opc.constants import CONTENT_TYPE, RELATIONSHIP_TYPE
from docx.opc.packuri import PackURI
from docx.opc.part import Part
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls
from openpyxl.cell.rich_text import CellRichText, TextBlock
from openpyxl.cell.text import InlineFont
from openpyxl.styles import Font
from pptx.chart.data import XyChartData
from pptx.enum.chart import XL_CHART_TYPE

from service.ingestion.readers import packages
from storage.outline import own_title
from tests.service.test_corpus import scan, write
from tests.support.pdfs import at, save_pdf

FILES = Path(__file__).parent / "files"
FARES = "| Route | Adult | Child | Bicycle |\n| North | 12 | 6 | 3 |\n| South |  |  | 2 |"
FARE_ROWS = [("Route", "Adult", "Child", "Bicycle"), ("North", "12", "6", "3"), ("South", "", "", "2")]


def read(path):
    (document,), problems = scan(path)
    assert all("in doubt" in problem.message for problem in problems)
    return document


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("superscript.html", "The limit is 10^5 cells per litre."),
        ("struck.html", "The fee is ~~40~~ 25 pounds."),
        ("hidden-text.html", "The ferry leaves at noon."),
        ("empty-cells.html", FARES.replace("6", "")),
        ("sparse-table.pdf", FARES),
        ("footnote-mark.pdf", "Crates in stock: 480^1\n\n1 Counted in May."),
        ("filled-form.pdf", "Mooring permit\n\nAssigned place: Berth 47"),
        ("hyphenated.pdf", "Staff who travel may ask for reimbursement\nwithin thirty days."),
        ("strict.docx", "The ferry leaves at noon."),
        ("missing-picture.docx", "The ferry leaves at noon."),
        ("sheet-with-logo.xlsx", "# Fares\n\n| Route | Fare |\n| Skerry Sound | 14 |\n| Long Holm | 22 |"),
        ("number-formats.xlsx", "# Sheet1\n\n| Item | Value |\n| Mooring fee | CHF 750 |\n| Due | 2025-03-04 |"),
        ("arabic-lam-alef.pdf", "تغادر السفينة الميناء خلال ثلاث ساعات\n\nلا يسمح بدخول الأطفال إلى غرفة الآلات"),
        (
            "arabic-with-latin-name.pdf",
            "تحمل سفينة Petrel نحو 22 سيارة في كل رحلة\n\nوتحمل سفينة Tern نحو 15 سيارة في كل رحلة",
        ),
    ],
)
def test_a_file_gives_what_a_reader_sees(name, text):
    assert read(FILES / name).text == text


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        ("equations.docx", ["\\frac{1}{2}", "\\sqrt{49}"]),
        ("merged-cells.docx", ["| Route | Adult | Child | Bicycle |", "| 2 |"]),
        ("numbered-clauses.docx", ["1. ", "\n2. ", "\n3. "]),
        ("czech-1250.txt", ["činí"]),
        ("units-1252.txt", ["5m³h"]),
        ("centred-row-label.pdf", ["| Summer | Adult | 14 | 25 |\n| Summer | Child | 7 | 12 |\n| Winter | Adult |"]),
        ("justified-columns.pdf", ["vehicle\nmust", "crossing.\n\nRefunds are paid within ten\nworking days"]),
        ("comparison-slide.pptx", ["Basic plan\n\n- 10 trips\n- No car\n\nGold plan\n\n- Unlimited trips"]),
        ("chart-two-level-axis.pptx", ["| 2024 H1 | 310 |\n| 2024 H2 | 420 |\n| 2025 H1 | 335 |\n| 2025 H2 | 460 |"]),
    ],
)
def test_a_file_keeps_its_facts(name, parts):
    text = read(FILES / name).text
    assert [part for part in parts if part not in text] == []
    assert len({line.count("|") for line in text.splitlines() if "|" in line}) <= 1


@pytest.mark.parametrize(
    ("page", "text"),
    [
        ("H<sub>2</sub>O, 101<sub>2</sub>, x<sup>n+1</sup>, 1<sup>st</sup>", "H2O, 101_2, x^(n+1), 1st"),
        ("<sup>1</sup>2020 had 10<sup>1</sup><sup>2</sup>", "^1 2020 had 10^12"),
        ('<span style="text-decoration: line-through">40</span>25', "~~40~~ 25"),
        ("<style>.up{vertical-align:super} @media print{.a{display:none}} #b,.c{display:none}</style>"
         '<p class=a>10<span class=up>5</span><span class=c>9</span></p><p id=b>No</p>', "10^5"),
        ("<del><p>One</p><p>Two</p></del>", "~~One~~\n\n~~Two~~"),
        ("<math><mfrac><mn>1</mn><mn>2</mn></mfrac><mo>+</mo><msqrt><mn>49</mn></msqrt></math>", "(1)/(2)+√(49)"),
        ("<ol start=4><li>a<li>b<ul><li>c</ul></ol>", "4. a\n5. b\n  - c"),
        ("<table><tr><th colspan=2>x<th>y<tr><td rowspan=2>a<td>b<td><p>1<p>2<tr><td>c<td>3|4</table>",
         "| x | x | y |\n| a | b | 1 2 |\n| a | c | 3\\|4 |"),
        ("Place: <input value='Berth 47'><select><option>No<option selected>Yes</select>", "Place: Berth 47\n\nYes"),
        ("<div>1</div><div>2</div><dl><dt>3<dd>4</dl><p>re&shy;fund</p></body>5", "1\n\n2\n\n3\n\n4\n\nrefund\n\n5"),
        ("<ol type=I reversed><li>a<li value=9>b<li><li>c</ol>", "IV. a\nIX. b\nVII. c"),
        ("<style>.t,.h{display:none} .t.on{display:block}</style>"
         "<p class='t on'>1<p class=h style=display:block>2", "1\n\n2"),
        ("<table><caption>Fares</caption><tr><td>x<td style=visibility:hidden>h<td>2</table>", "Fares\n\n| x |  | 2 |"),
        ("<button>10</button><button>20</button><b style=display:block>4</b>2", "10\n\n20\n\n4\n\n2"),
        ("<table><tr><td><table><tr><td><h1>Sent</h1><p>Hello,<table><tr><th>Item<th>Qty<tr><td>Kettle<td>2</table>"
         "</table></table>", "# Sent\n\nHello,\n\n| Item | Qty |\n| Kettle | 2 |"),
        ("<table role=presentation><tbody><tr><td colspan=2><p>One<p>Two<tr><td>Tea<td>4<tr><td>Jam<td>5<tr><td>Bye",
         "One\n\nTwo\n\n| Tea | 4 |\n| Jam | 5 |\n\nBye"),
        ("<style>td.h{display:none}</style><table><tr><td class=h>No<th><table><tr><td>Menu</table><th><h2>News</h2>",
         "Menu\n\n# News"),
        ("<table><tr><th>Boat<th>Fares<tr><td>Tern<td><table><tr><td>Adult<td>4<tr><td>Child<td>2</table></table>",
         "| Boat | Fares |\n| Tern | Adult 4 ; Child 2 ; |"),
        ("<table><tr><th><h3>Basic</h3><th><h3>Pro</h3><tr><td>4<td>9</table>", "| Basic | Pro |\n| 4 | 9 |"),
        ("<table><tr><td>" * 300 + "deep", "deep"),
        ("<font>" * 5000 + "deep", "deep"),
    ],
    ids=lambda value: value[:20],
)  # fmt: skip
def test_html_keeps_its_facts(tmp_path, page, text):
    assert read(write(tmp_path / "a.html", page)).text == text


def test_word_keeps_scripts_in_cells_and_ties_footnotes_to_their_marks(tmp_path):
    word = docx.Document()
    word.add_heading("Limits", 1)
    for paragraph in (word.add_paragraph(), word.add_table(2, 2).cell(1, 1).paragraphs[0]):
        paragraph.add_run("1")
        paragraph.add_run("0").bold = True
        paragraph.add_run("5").font.superscript = True
        paragraph.add_run(" for ")
        paragraph.add_run("40").font.strike = True
        paragraph.add_run("25")
        paragraph.add_run(" secret").font.hidden = True
    word.add_paragraph("480").add_run()._r.append(parse_xml(f'<w:footnoteReference {nsdecls("w")} w:id="7"/>'))
    note = "<w:p><w:r><w:footnoteRef/></w:r><w:r><w:t xml:space='preserve'> In May.</w:t></w:r></w:p>"
    notes = f'<w:footnotes {nsdecls("w")}><w:footnote w:id="7">{note}</w:footnote></w:footnotes>'
    part = Part(PackURI("/word/footnotes.xml"), CONTENT_TYPE.WML_FOOTNOTES, notes.encode(), word.part.package)
    word.part.relate_to(part, RELATIONSHIP_TYPE.FOOTNOTES)
    word.save(tmp_path / "a.docx")
    fact = "10^5 for ~~40~~ 25"
    assert read(tmp_path / "a.docx").text == f"# Limits\n\n{fact}\n\n|  | {fact} |\n\n480[^1]\n\n[^1]: In May."


def test_word_keeps_moved_and_wrapped_text(tmp_path):
    word, run = docx.Document(), "<w:r><w:t xml:space='preserve'>{}</w:t></w:r>".format
    content = f"<w:moveFrom>{run('Old ')}</w:moveFrom><w:moveTo>{run('Pay ')}</w:moveTo><w:sdt><w:sdtContent>{run(40)}"
    content += f"<w:r><w:tab/></w:r>{run(10)}</w:sdtContent></w:sdt>"
    content += "<w:r><w:rPr><w:position w:val='8'/></w:rPr><w:t>5</w:t></w:r>"
    word.element.body.insert(0, parse_xml(f"<w:customXml {nsdecls('w')}><w:p>{content}</w:p></w:customXml>"))
    word.save(tmp_path / "a.docx")
    assert read(tmp_path / "a.docx").text == "Pay 40\t10^5"


def test_a_pdf_table_keeps_its_header_on_the_next_page(tmp_path):
    pages = ["".join(at(*cell) for cell in cells) for cells in (CELLS[:-2], CELLS[-2:])]
    header, north, south = FARES.splitlines()
    assert read(save_pdf(tmp_path / "a.pdf", pages)).text == f"{header}\n{north}\n\n{header}\n{south}"


def test_slides_are_pages_with_their_tables_and_notes(tmp_path):
    deck = pptx.Presentation()
    first, second = (deck.slides.add_slide(deck.slide_layouts[5]) for _ in range(2))
    first.shapes.title.text, second.shapes.title.text = "Limits", "Fares"
    paragraph = first.shapes.add_textbox(0, 2_000_000, 100, 100).text_frame.paragraphs[0]
    for text, properties in [("10", {}), ("5", {"baseline": "30000"}), (" at ", {}), ("40", {"strike": "sngStrike"})]:
        (run := paragraph.add_run()).text = text
        run._r.get_or_add_rPr().attrib.update(properties)
    first.notes_slide.notes_text_frame.text = "Say it twice."
    table = second.shapes.add_table(3, 4, 0, 2_000_000, 100, 100).table
    for cell, text in zip(table.iter_cells(), sum(FARE_ROWS, ()), strict=True):
        cell.text = text
    deck.save(tmp_path / "a.pptx")
    document = read(tmp_path / "a.pptx")
    assert document.text == f"# Limits\n\n10^5 at ~~40~~\n\nSay it twice.\n\n# Fares\n\n{FARES}"
    assert document.page_starts == (0, document.text.index("# Fares"))


def test_sheets_keep_their_columns_and_show_values_as_excel_does(tmp_path):
    book = openpyxl.Workbook()
    book.active.title = "Fares"
    for row in FARE_ROWS:  # with a blank column, and blank rows
        book.active.append([int(cell) if cell.isdigit() else cell or None for cell in (*row[:3], "", row[3])])
        book.active.append([])
    other = book.create_sheet("Other")
    other.append([CellRichText("10", TextBlock(InlineFont(vertAlign="superscript"), "5")), 0.25, 40, 25])
    other.append(["a", "b", "c", "d"])
    other["B1"].number_format, other["C1"].font = "0%", Font(strike=True)
    book.create_sheet("Hidden").append(["secret"])
    book["Hidden"].sheet_state = "hidden"
    book.save(tmp_path / "a.xlsx")
    assert (
        read(tmp_path / "a.xlsx").text == f"# Fares\n\n{FARES}\n\n# Other\n\n| 10^5 | 25% |  | 25 |\n| a | b | c | d |"
    )


def test_a_sheets_numbers_keep_their_leading_zeros_and_their_units(tmp_path):
    cases = [
        ("00000", 2134, "02134"),
        ("00000", 1234567, "1234567"),
        ("00000\\-0000", 21340001, "02134-0001"),
        ('"A0-"000', 7, "A0-007"),
        ('0.0" kg"', 3.25, "3.25 kg"),
        ('#,##0\\ "km";\\-#,##0\\ "km"', -1200, "-1200 km"),
        ('0" up";0" down"', -5, "-5"),
        ('#,##0,"k"', 1200, "1200"),
        ("00000", "none", "none"),
        ("0.00", 1.5, "1.5"),
        ("[$CHF-807]\\ #,##0.00;[Red][$CHF-807]\\ \\-#,##0.00", -7.5, "CHF -7.5"),
        ('_-* #,##0.00\\ "kr"_-;\\-* #,##0.00\\ "kr"_-;_-* "-"??\\ "kr"_-', 12, "12 kr"),
        ('"R$"\\ #,##0', 30, "R$ 30"),
        ("#,##0円", 500, "500円"),
        ("[h]:mm", 1.5625, "37:30"),
        ("[h]:mm:ss", 2.0, "48:00:00"),
        ("[mm]:ss", 0.0625, "90:00"),
    ]
    book = openpyxl.Workbook()
    for row, (code, value, _) in enumerate(cases, 1):
        book.active.append(["a", value])
        book.active.cell(row, 2).number_format = code
    book.save(tmp_path / "a.xlsx")
    assert read(tmp_path / "a.xlsx").text.splitlines()[2:] == [f"| a | {text} |" for *_, text in cases]


def test_a_formula_without_a_saved_result_is_reported(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Sum", "=1+1"])
    book.save(tmp_path / "a.xlsx")
    _, (problem,) = scan(tmp_path / "a.xlsx")
    assert (problem.is_warning, "formulas without saved results" in problem.message) == (True, True)


def test_a_book_is_read_in_its_spines_order(tmp_path):
    page = '<html xmlns="http://www.w3.org/1999/xhtml"><head><title/></head><body><h1>{}</h1><p>{}</p></body></html>'
    items = "".join(f'<item id="{n}" href="{n}.xhtml" media-type="application/xhtml+xml"/>' for n in "ab")
    members = {
        "mimetype": "application/epub+zip",
        "META-INF/container.xml": '<container xmlns="urn:oasis:names:tc:opendocument:xmlns:container"><rootfiles>'
        '<rootfile full-path="book.opf"/></rootfiles></container>',
        "book.opf": '<package xmlns="http://www.idpf.org/2007/opf" xmlns:dc="http://purl.org/dc/elements/1.1/">'
        f"<metadata><dc:title>Tides</dc:title></metadata><manifest>{items}</manifest>"
        '<spine><itemref idref="b"/><itemref idref="a"/></spine></package>',
        "style.css": ".up { vertical-align: super }",
        "a.xhtml": page.format("Two", "Café"),
        "b.xhtml": page.format("One", '10<span class="up">5</span>'),
    }
    with zipfile.ZipFile(tmp_path / "a.epub", "w") as book:
        for member in members.items():
            book.writestr(*member)
    document = read(tmp_path / "a.epub")
    assert (document.title, document.text) == ("Tides", "# One\n\n10^5\n\n# Two\n\nCafé")


CELLS = [(72 + 100 * c, 700 - 18 * r, text) for r, row in enumerate(FARE_ROWS) for c, text in enumerate(row) if text]
FIGURES = [(x, 700 - 18 * row, row) for row in range(6) for x in (172, 272)]
PROSE = [f"line {n} of a column that runs on for a while" for n in range(24)]


@pytest.mark.parametrize(
    ("content", "text"),
    [
        ("".join(at(*cell) for cell in sorted(CELLS)), FARES),
        ("".join(at(x + 60 * t.isdigit(), y, t) for x, y, t in CELLS), FARES),
        ("0 1 -1 0 842 0 cm " + "".join(at(x, y - 300 + 400, t) for x, y, t in CELLS), FARES),
        ("".join(at(40 + 280 * (n // 12), 700 - 14 * (n % 12), line) for n, line in enumerate(PROSE)),
         "\n".join(PROSE[:12]) + "\n\n" + "\n".join(PROSE[12:])),
        ("".join(at(x, 3 * y - 1400, t) for x, y, t in CELLS), FARES),
        ("".join(at(*cell) for cell in CELLS[1:]), FARES.replace("Route", "")),
        ("".join(at(x, y, t.replace("North", "-")) for x, y, t in CELLS), FARES.replace("North", "-")),
        (at(72, 686, "T", 36) + at(96, 700, "he ferry leaves") + at(96, 686, "at noon."), "The ferry leaves\nat noon."),
        (at(72, 700, "4025 pounds") + "72 704 m 85.3 704 l S", "~~40~~ 25 pounds"),
        (at(72, 700, "1.") + at(110, 700, "Pay") + at(72, 686, "2.") + at(110, 686, "Go"), "1. Pay\n2. Go"),
        ("".join(at(40, 700 - 14 * n, PROSE[n]) + at(320, 700 - 14 * n, PROSE[12 + n]) for n in range(12)),
         "\n".join(PROSE[:12]) + "\n\n" + "\n".join(PROSE[12:])),
        ("".join(at(*cell) for cell in [(72, 700, "Season"), *FIGURES[:2], (72, 664, "Summer"), *FIGURES[2:8],
                                        (72, 619, "Winter"), *FIGURES[8:]]),
         "\n".join(f"| {label} | {n} | {n} |" for n, label in enumerate(["Season", *["Summer"] * 3, *["Winter"] * 2]))),
        (at(72, 700, "It is well known, a well-") + at(72, 686, "known fact"), "It is well known, a well-known\nfact"),
    ],
    ids=["by columns", "set right", "turned", "prose in columns",
         "far rows", "no corner", "dash", "drop cap", "struck", "list", "prose by lines", "centred labels", "compound"],
)  # fmt: skip
def test_a_pdf_page_keeps_its_facts(tmp_path, content, text):
    assert read(save_pdf(tmp_path / "a.pdf", [content])).text == text


def test_a_pdf_has_a_title_headings_and_pages_and_a_page_without_text_is_reported(tmp_path):
    pages = [at(72, 760, "Ferries", 24) + at(72, 700, "They leave at noon."), "", at(72, 700, "And come back.")]
    (document,), (warning,) = scan(save_pdf(tmp_path / "a.pdf", pages, title="Microsoft Word - a.doc"))
    assert document.text == "# Ferries\n\nThey leave at noon.\n\nAnd come back."
    assert (document.title, own_title(document), document.page_starts) == (None, "Ferries", (0, 32, 32))
    assert (warning.is_warning, "page 2;" in warning.message) == (True, True)
    assert read(save_pdf(tmp_path / "b.pdf", pages[:1], title="Timetable")).title == "Timetable"


def test_a_package_that_unpacks_to_too_much_is_refused(monkeypatch):
    monkeypatch.setattr(packages, "MAX_UNPACKED", 10_000)
    assert "unpacks to over" in scan(FILES / "strict.docx")[1][0].message


@pytest.mark.parametrize(
    ("name", "text", "warning"),
    [
        ("minus-sign.pdf", "at \ufffd18 degrees", "page 1 that its fonts"),
        ("scan-with-page-number.pdf", "2 of 2", "page 2;"),
    ],
)
def test_what_a_pdf_does_not_say_in_text_is_reported(name, text, warning, monkeypatch):
    monkeypatch.setattr("service.ingestion.readers.ocr.is_installed", lambda: False)
    (document,), (problem,) = scan(FILES / name)
    assert (text in document.text, problem.is_warning, warning in problem.message) == (True, True, True)


def test_a_workbook_with_a_picture_is_read(tmp_path):
    PIL.Image.new("RGB", (2, 2)).save(picture := io.BytesIO(), "jpeg")
    (book := openpyxl.Workbook()).active.append(["Fare", 14])
    book.active.add_image(openpyxl.drawing.image.Image(picture), "D2")
    book.save(tmp_path / "a.xlsx")
    assert read(tmp_path / "a.xlsx").text == "# Sheet\n\n| Fare | 14 |"


def test_a_scatter_charts_series_keep_their_own_x_values_and_a_grid_of_labels_its_rows(tmp_path):
    deck, data = pptx.Presentation(), XyChartData()
    for name, points in {"Tern": [(10, 1), (20, 2)], "Skua": [(20, 7), (35, 8)]}.items():
        series = data.add_series(name)
        for point in points:
            series.add_data_point(*point)
    chart, grid = (deck.slides.add_slide(deck.slide_layouts[6]).shapes for _ in range(2))
    chart.add_chart(XL_CHART_TYPE.XY_SCATTER, 0, 0, 900_000, 900_000, data)
    for number, text in enumerate(["Fare", "14", "Cars", "22"]):
        grid.add_textbox(number % 2 * 2_000_000, number // 2 * 500_000, 1_000_000, 400_000).text = text
    deck.save(tmp_path / "a.pptx")
    table = "|  | Tern | Skua |\n| 10 | 1 |  |\n| 20 | 2 | 7 |\n| 35 |  | 8 |"
    assert read(tmp_path / "a.pptx").text == f"{table}\n\nFare\n\n14\n\nCars\n\n22"


def test_words_automatic_numbers_count_on_through_a_table(tmp_path):
    word = docx.Document()
    word.add_paragraph("Before", "List Number")
    for row, text in zip(word.add_table(2, 2).rows, ("", "Pay"), strict=True):
        row.cells[0].text, row.cells[1].text = text, "x"
        row.cells[0].paragraphs[0].style = "List Number"
    word.add_paragraph("After", "List Number")
    word.save(tmp_path / "a.docx")
    assert read(tmp_path / "a.docx").text == "1. Before\n\n| 2. | x |\n| 3. Pay | x |\n\n4. After"


def test_a_notebook_gives_its_cells_and_what_they_put_out(tmp_path):
    outputs = [
        {"output_type": "stream", "text": ["\x1b[1m1560\x1b[0m\n"]},
        {"output_type": "display_data", "data": {"image/png": "AAAA"}},
        {"output_type": "error", "ename": "KeyError", "evalue": "'a'"},
    ]
    cells = [
        {"cell_type": "markdown", "source": "# Fuel"},
        {"cell_type": "code", "source": ["f()"], "outputs": outputs},
    ]
    text = read(write(tmp_path / "a.ipynb", json.dumps({"cells": cells}))).text
    assert text == "# Fuel\n\n```\nf()\n```\n\nOutput:\n```\n1560\nKeyError: 'a'\n```"


@pytest.mark.parametrize(
    ("front", "metadata"),
    [
        ("---\nteam: ops\nv: 1.10\nn: 3\ncountry: no\nday: 2025-03-04\ntags: [a, '7']\nold: false\n---",
         {"team": "ops", "v": "1.10", "n": 3, "country": "no", "day": "2025-03-04", "tags": ["a", "7"], "old": False}),
        ('+++\nteam = "ops"\nday = 2025-03-04\n+++', {"team": "ops", "day": "2025-03-04"}),
        ("---\nJust a line between rules.\n---", {}),
        ("---\na: &a [1]\nb: [*a, *a]\n---", None),
        ("---\ntitle: a: b\n---", None),
    ],
)  # fmt: skip
def test_front_matter_becomes_metadata_as_it_is_written(tmp_path, front, metadata):
    (document,), problems = scan(write(tmp_path / "a.md", f"{front}\nText.".replace("\n", "\r\n")))
    assert (document.text, document.metadata) == (f"{front}\nText.", metadata or {})
    assert [problem.is_warning for problem in problems] == [True] * (metadata is None)


def test_a_page_keeps_the_joiners_of_persian_and_emoji(tmp_path):
    text = "\u0645\u06cc\u200c\u0631\u0648\u0645 \U0001f468\u200d\U0001f3a8"
    assert scan(write(tmp_path / "a.html", f"<p>{text}</p>"))[0][0].text == text


def test_terms_with_long_definitions_become_headings_and_others_stay_lines(tmp_path):
    long = "It is how long a pump may take. " * 7
    inner = f"<dl><dt>on</dt><dd>{long}</dd></dl>"
    terms = f"<dl><dt><code>pump</code> (integer)</dt><dd>{inner}</dd></dl><dl><dt>valve</dt><dd>{long}</dd></dl>"
    (tmp_path / "a.html").write_text(f"<h1>All</h1><h2>Settings</h2>{terms}<dl><dt>Weight</dt><dd>4 kg</dd></dl>")
    lines = [line for line in read(tmp_path / "a.html").text.split("\n\n") if len(line) < 99]
    assert lines == ["# All", "## Settings", "### pump (integer)", "#### on", "### valve", "Weight", "4 kg"]
