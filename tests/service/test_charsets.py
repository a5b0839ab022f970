"""Text comes out as it was written, or the message names the encoding."""

import pytest

from service.ingestion.readers import decoding
from tests.service.test_corpus import scan, write

LABELLED = [
    ("ISO-8859-1", "cp1252", "Zoë pays €45 for the œuvre."),
    ("us-ascii", "cp1252", "£4"),
    ("ISO-8859-2", "iso8859-2", "Łódź"),
    ("windows-874", "cp874", "สวัสดี €"),
    ("iso-8859-8-i", "iso8859-8", "שלום"),
    ("gb2312", "gb18030", "王喆 𠀀"),
    ("Shift_JIS", "cp932", "髙田①"),
    ("ks_c_5601-1987", "cp949", "똠방각하"),
    ("iso-2022-jp", "iso2022-jp", "会議の件"),
    ("iso-8859-1", "utf-8", "Zoë at the café"),
    ("utf-8", "cp1251", "Привет, это проверка"),
    ("utf-16", "cp1251", "Привет, это проверка!"),
    ("ibm850", "cp850", "Größe für"),
    ("latin-1", "cp1252", "€4 café"),
    ("utf-7", "utf-7", "£4"),
    ("no-such-name", "cp1251", "Привет, это проверка"),
]


@pytest.mark.parametrize(("label", "codec", "text"), LABELLED)
@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("a.eml", "From: a@example.org\nContent-Type: text/plain; charset={}\n\n{}"),
        ("a.html", "<meta charset={}><p>{}"),
        ("a.xml", '<?xml version="1.0" encoding="{}"?>\n<a>{}</a>'),
    ],
)
def test_a_declared_charset_is_read_as_browsers_do_unless_the_bytes_belie_it(tmp_path, name, form, label, codec, text):
    head, tail = form.format(label, "\0").encode().split(b"\0")
    (document,), problems = scan(write(tmp_path / name, head + text.encode(codec) + tail))
    assert text in document.text
    assert all(problem.is_warning for problem in problems)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_xml_has_its_characters_in_place_of_references(tmp_path, encoding):
    kept = "&lt;b&#62; &notmine; <![CDATA[&#252;]]></a>"
    xml = f"<a n='O&apos;Hara'>M&#252;nchen M&#xFC;ller &#55357;&#xDE80; R&amp;D &amp;#252; {kept}\r\n"
    (document,), _ = scan(write(tmp_path / "a.xml", xml.encode(encoding)))
    assert document.text == f"<a n='O'Hara'>München Müller 🚀 R&D &#252; {kept}"


@pytest.mark.parametrize("cell", ["€45", "Köln", "25 °C", "“new”", "½ cup 5 µg", "Anaïs Noël", "Noël £4", "«oui»"])
def test_a_short_table_from_excel_is_read(tmp_path, cell):
    [document], _ = scan(write(tmp_path / "a.csv", f"name,note\nAnn,{cell}\nBo,none\n".encode("cp1252")))
    assert cell in document.text


@pytest.mark.parametrize("rows", [1, 3000])
@pytest.mark.parametrize("cell", ["£{}", "¥{}", "{}¢", "{} × ¼"])
def test_signs_that_stand_alone_are_windows_1252_without_a_doubt(tmp_path, cell, rows):
    text = "\n".join(f"Kettle;{cell.format(number)}" for number in range(rows))
    [document], problems = scan(write(tmp_path / "a.txt", text.encode("cp1252")))
    assert (document.text, problems) == (text, [])


def test_letters_beyond_the_sample_count_too(tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "_SAMPLE_BYTES", 100)
    text = "Novák má dobré víno, ale malé auto.\n" * 10
    text += "Příliš žluťoučký kůň běží přes řeku, a děti se těší."
    [document], _ = scan(write(tmp_path / "a.txt", text.encode("cp1250")))
    assert document.text == text


def test_a_declared_charset_needs_no_guess(monkeypatch):
    monkeypatch.delattr("chardet.detect")
    assert [decoding.decode("Zoë".encode(codec), "latin1", None, []) for codec in ("cp1252", "utf-8")] == ["Zoë"] * 2


def test_a_stray_byte_in_declared_utf8_is_reported_and_costs_only_itself(tmp_path):
    mail = "From: a\nContent-Type: text/plain; charset=utf-8\n\nThat’s the café.".encode() + b"\xa0Footer"
    [document], [warning] = scan(write(tmp_path / "a.eml", mail))
    assert document.text.endswith("That’s the café.\ufffdFooter")
    assert warning.is_warning


def test_a_short_table_in_cp932_is_read(tmp_path):
    (document,), _ = scan(write(tmp_path / "a.csv", "担当,件数,支店\r\n髙田花子,7,福岡\r\n".encode("cp932")))
    assert document.text == "| 担当 | 件数 | 支店 |\n| 髙田花子 | 7 | 福岡 |"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
@pytest.mark.parametrize("word", ["disk", "café"])
def test_a_log_loses_its_colour_codes(tmp_path, encoding, word):
    log = "\x1b[1;32mINFO\x1b[0m started\x1b[K\n\x1b7\x1b[0 q\x1b8"
    log += f"\x1b[38;5;9mERROR\x1b(B\x1b[m \x1b]8;;a\x07{word}\x1b]8;;\x07 full\n"
    (document,), _ = scan(write(tmp_path / "a.txt", log.encode(encoding)))
    assert document.text == f"INFO started\nERROR {word} full"


@pytest.mark.parametrize(
    "content",
    [
        "Łódź".encode("cp1250"),
        "Dvořák".encode("cp1250"),
        ("The staff may ask for their money back, and that’s the rule for all of them. " * 30).encode() + b"\xe9 x",
        ("Die Größe der Bäume ändert sich. " * 30).encode() + b"\xe9 x",
        ("これは日本語の文章です。" * 30).encode() + b"\xe9 x",
    ],
    ids=["Polish", "Czech", "English", "German", "Japanese"],
)
def test_a_guess_that_would_garble_the_text_is_refused(tmp_path, content):
    documents, [problem] = scan(write(tmp_path / "a.txt", content))
    assert not documents
    assert "--encoding" in problem.message
