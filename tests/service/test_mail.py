"""An e-mail gives all its words, each under the one who wrote them."""

import base64
import io
from datetime import UTC, datetime
from email.message import EmailMessage

import docx
import msgforge
import pytest
from msgforge._builder import _OleWriter, _Props

from service.ingestion.readers import mail
from tests.service.test_corpus import scan, write

NOTICE = "The door code is 4418 from Monday, and the old one works until the end of next week."


@pytest.fixture
def read(tmp_path):
    def document_and_warnings(content, name="a.eml"):
        (document,), problems = scan(write(tmp_path / name, bytes(content)))
        assert all(problem.is_warning for problem in problems)
        return document, [problem.message for problem in problems]

    return document_and_warnings


def message(text, sender="Zoë <zoe@example.org>", subject="Café hours"):
    made = EmailMessage()
    made["From"], made["Subject"] = sender, subject
    made.set_content(text, charset="latin-1", cte="quoted-printable")
    return made


def word_file(text):
    word, saved = docx.Document(), io.BytesIO()
    word.add_paragraph(text)
    word.save(saved)
    return saved.getvalue()


@pytest.mark.parametrize(
    ("plain", "page", "text"),
    [
        ("", "<p>The café has 10<sup>5</sup>.", "The café has 10^5."),
        ("This message needs an HTML mail reader.", f"<p>{NOTICE}", NOTICE),
        ("The code is 4418 now.", "<p>View this in your browser", "View this in your browser\n\nThe code is 4418"),
        ("The café is shut.", "<img src=a.png>", "The café is shut."),
        ("The café is shut on all of next week's days.", "<p>View online", "View online\n\nThe café is shut on all of"),
    ],
)
def test_a_stub_never_takes_the_place_of_the_body(read, plain, page, text):
    made = message(plain)
    made.add_alternative(page, subtype="html")
    document, warnings = read(bytes(made).replace(b"printable", b"printable ").replace(b"\n", b"\r\n"))
    assert document.body.startswith(f"Café hours\nFrom: Zoë <zoe@example.org>\n\n{text}")
    assert "HTML" not in document.text
    assert not warnings


@pytest.mark.parametrize(
    ("written", "text"),
    [
        (
            b"Bo Li <bo@example.org>; Cy Tam <cy@example.org>;\n Di",
            "Bo Li <bo@example.org>; Cy Tam <cy@example.org>; Di",
        ),
        (b"Bo\nTo: Cy", "Bo, Cy"),
        (b"=?iso-8859-1?q?Zo=EB=92s?= <z@example.org>", "Zoë’s <z@example.org>"),
        (b"=?gb2312?b?zfWGtA==?=", "王喆"),
        (b"=?iso-2022-jp?b?GyRCMnEbKEI=?=\n =?iso-2022-jp?b?GyRCNUQbKEI=?=", "会議"),
        ("Łucja; =?utf-8?q?Zo=C3=AB?=".encode(), "Łucja; Zoë"),
        (b"=?utf-8?q?Zo=C3=AB?= (corp\\users\\u0041)", "Zoë (corp\\users\\u0041)"),
        (b"=?utf-8?q?Who?_Zo=C3=AB??= <z@example.org>", "Who? Zoë? <z@example.org>"),
        ("Иван".encode("koi8-r"), "Иван"),
    ],
)
def test_recipients_are_kept_as_written(read, written, text):
    document, _ = read(b"To: " + written + b"\nContent-Type: text/plain; charset=koi8-r\n\nHello")
    assert document.text == f"To: {text}\n\nHello"


@pytest.mark.parametrize("form", ["inline", "attachment", "base64", "file"])
def test_a_forwarded_message_stands_under_its_own_sender(read, form):
    inner, outer = message("I approve.", "Omar Vik <omar@example.org>", "Van budget"), message("I do not agree.")
    inner["Date"] = "Tue, 03 Feb 2026 09:00:00 +0000"
    if form == "file":
        outer.add_attachment(bytes(inner), "application", "octet-stream", filename="Van budget.eml")
    elif form == "base64":
        outer.add_attachment(bytes(inner), "application", "forwarded")
        assert base64.encodebytes(bytes(inner)) in bytes(outer)
    else:
        outer.add_attachment(inner, disposition=form)
    text = read(bytes(outer).replace(b"application/forwarded", b"message/rfc822"))[0].text
    own, _, forwarded = text.partition("\n\n# ")
    assert own.endswith("I do not agree.")
    assert forwarded.endswith("\n\nI approve.")
    assert all(fact in forwarded for fact in ("From: Omar Vik", "03 Feb 2026", "Van budget"))


def test_attachments_are_read_or_reported_also_within_an_alternative(read):
    made = message("See these.")
    made.add_alternative("<p>See these.", subtype="html")
    page = made.get_payload(1)
    page.add_related(b"PNG", "image", "png", cid="<logo>", filename="logo.png", disposition="inline")
    page.add_attachment(b"%PDF", "application", "pdf", filename="roof.pdf", disposition="inline")
    made.add_attachment(word_file("It costs 900."), "application", "octet-stream", filename="Größe.docx")
    made.add_attachment("text,city\nTea,Łódź\n", "csv", charset="iso-8859-2", filename="../rows.csv")
    made.add_attachment("key: hunter2", filename="secrets.yaml")
    made.add_attachment(b"PK", "application", "zip", filename="all.zip")
    document, warnings = read(made)
    assert document.text == (
        "From: Zoë <zoe@example.org>\nAttachments: roof.pdf, Größe.docx, ../rows.csv, secrets.yaml, all.zip\n\n"
        "See these.\n\n# Attachment: Größe.docx\n\nIt costs 900.\n\n"
        "# Attachment: ../rows.csv\n\n| text | city |\n| Tea | Łódź |"
    )
    assert [warning.split()[2] for warning in warnings] == ["roof.pdf", "secrets.yaml", "all.zip"]


@pytest.mark.parametrize("text", [NOTICE, "会議は来週の月曜日に変更になりました。場所は第三会議室です。"])
def test_two_versions_that_say_the_same_give_it_once(read, text):
    made = EmailMessage()
    made["From"] = "Bo"
    made.set_content(f"*{text[:9]}*\n{text[9:]} <https://example.org/{'track/' * 20}>")
    made.add_alternative(f"<p>{text}", subtype="html")
    assert read(made)[0].text == f"From: Bo\n\n{text}"


def test_what_a_reply_quotes_does_not_read_as_the_senders(read):
    page = "No.<blockquote><p>I approve.<br>Pay.<blockquote><ul><li>May I?</ul></blockquote></blockquote>Mine."
    document, _ = read(f"From: Bo\nContent-Type: text/html\n\n{page}".encode())
    assert document.text == "From: Bo\n\nNo.\n\n> I approve.\n> Pay.\n\n> > - May I?\n\nMine."


def test_a_named_text_is_an_attachment_even_if_it_is_shown_inline(read):
    made = message("See these.")
    made.add_attachment("key: hunter2", filename="secrets.yaml", disposition="inline")
    made.add_attachment("Omar agrees.", filename="notes.txt", disposition="inline")
    made.add_attachment(b"<p>It costs 900.", "text", "html", filename="Invoice")
    made.add_attachment(b"0", "application", "pkcs7-signature", filename="smime.p7s")
    document, [warning] = read(made)
    assert document.text.endswith(
        "See these.\n\n# Attachment: notes.txt\n\nOmar agrees.\n\n# Attachment: Invoice.html\n\nIt costs 900."
    )
    assert "secrets.yaml" in warning


@pytest.mark.parametrize(
    ("rest", "text"),
    [
        ("Content-Type: multipart/mixed; boundary=b\n\nIt is 4418.", "It is 4418."),
        ("Content-Type: text/plain; format=flowed; delsp=yes\n\nIt  \nis 44 \n18.\n-- \nBo", "It is 4418.\n-- \nBo"),
    ],
)
def test_a_body_is_read_without_its_boundary_and_with_its_wrapped_words_whole(read, rest, text):
    document, warnings = read(f"From: Bo\n{rest}".encode())
    assert (document.text, warnings) == (f"From: Bo\n\n{text}", [])


@pytest.mark.parametrize("rest", [b"Content-Transfer-Encoding: base64\n\nSXQga", b"no colon\nTo: Cy\n\nHello"])
def test_a_damaged_part_is_reported(read, rest):
    _, [warning] = read(b"From: Bo\n" + rest)
    assert "garbled" in warning


@pytest.mark.parametrize(
    ("kind", "depth", "cause"),
    [
        ("message/rfc822", mail.MAX_DEPTH + 1, "nested more than"),
        ("message/rfc822", 2000, "nested too deeply"),
        ("application/octet-stream; name=a.eml", 11, "within more than 10"),
    ],
)
def test_messages_that_are_nested_too_deeply_are_reported(tmp_path, kind, depth, cause):
    _, [problem] = scan(write(tmp_path / "a.eml", f"From: Bo\nContent-Type: {kind}\n\n" * depth + "From: Cy\n\nHi"))
    assert cause in problem.message


def test_attachments_over_the_limit_are_reported(read, monkeypatch):
    monkeypatch.setattr(mail, "MAX_ATTACHMENTS", 1)
    made = message("See these.")
    for word in ("first", "second"):
        made.add_attachment(f"The {word}.", filename=f"{word}.txt")
    document, [warning] = read(made)
    assert document.text.endswith("The first.")
    assert "first 1 attachments" in warning


def test_an_outlook_message_reads_as_an_eml_does(read):
    made = msgforge.Message(
        subject="Café hours",
        html_body="<p>Zoë has 10<sup>5</sup>.",
        sender=("ana@example.org", "Ana Ruiz"),
        to=[("bo@example.org", "Bo Li"), ("cy@example.org", "王喆")],
        cc=[("di@example.org", "Di Orr")],
        sent=datetime(2026, 3, 9, 9, tzinfo=UTC),
    )
    made.attach_bytes("quote.docx", word_file("It costs 900."))
    made.attach_bytes("logo.png", b"PNG", content_id="logo")
    document, warnings = read(made.as_bytes(), "a.MSG")
    assert document.body == (
        "Café hours\nFrom: Ana Ruiz <ana@example.org>\nTo: Bo Li <bo@example.org>, 王喆 <cy@example.org>\n"
        "Cc: Di Orr <di@example.org>\nDate: Mon, 09 Mar 2026 09:00:00 +0000\nAttachments: quote.docx\n\n"
        "Zoë has 10^5.\n\n# Attachment: quote.docx\n\nIt costs 900."
    )
    assert not warnings


def test_an_outlook_message_in_a_code_page_with_another_within_it(read):
    container = _OleWriter()

    def fill(storage, header, texts, numbers):
        properties = _Props()
        for tag, number in numbers.items():
            properties.add_long(tag, number)
        rows = properties.build_sub_stream()[8:]
        for tag, text in texts.items():
            container.add_stream(storage, f"__substg1.0_{tag:04X}001E", text.encode("cp932") + b"\0")
            rows += (tag << 16 | 0x1E).to_bytes(16, "little")
        container.add_stream(storage, "__properties_version1.0", bytes(header) + rows)
        return storage

    sender, address, subject, body, code_page, attach_method = 0x0C1A, 0x0C1F, 0x37, 0x1000, 0x3FFD, 0x3705
    fill(container.root, 32, {sender: "髙田", address: "/O=EXCHANGE/CN=TAKADA", body: "①"}, {code_page: 932})
    attachment = fill(container.add_storage(container.root, "__attach_version1.0_#00000000"), 8, {}, {attach_method: 5})
    fill(
        container.add_storage(attachment, "__substg1.0_3701000D"), 24, {sender: "Omar", subject: "車", body: "Yes"}, {}
    )
    text = read(container.build(), "a.msg")[0].text
    assert text == "From: 髙田\n\n①\n\n# Forwarded message from Omar\n\nFrom: Omar\nSubject: 車\n\nYes"


def test_a_msg_file_may_hold_mime_and_is_refused_if_it_is_no_mail(read, tmp_path):
    assert read(message("Hello"), "a.msg")[0].text.endswith("Hello")
    _, [problem] = scan(write(tmp_path / "b.msg", "float64 x\n"))
    assert "not an e-mail" in problem.message
