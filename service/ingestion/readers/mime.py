"""An .eml file, parsed by Python's email package."""

import base64
import codecs
import email
import mimetypes
import re
from email import errors
from email.header import decode_header
from email.message import Message
from email.policy import Compat32
from pathlib import Path

from service.ingestion.readers.decoding import decode, decode_markup
from service.ingestion.readers.mail import MAX_DEPTH, Mail, best_body, html_text
from service.ingestion.readers.records import UnreadableError

_HEADERS = ("From", "To", "Cc", "Date")
_ENCODED_WORD = r"=\?[^?\s]++\?[bBqQ]\?(?:[^?]|(?<!=)\?(?!=))*+\?="  # some programs leave a "?" in it as it is
_ENCODED_WORDS = re.compile(rf"{_ENCODED_WORD}(?:\s*+{_ENCODED_WORD})*+")
_SIGNATURES = ("application/pkcs7-signature", "application/x-pkcs7-signature", "application/pgp-signature")
_DAMAGE = (errors.MissingHeaderBodySeparatorDefect, errors.InvalidBase64LengthDefect)


class _AsWritten(Compat32):
    """The default policy drops what follows a semicolon among addresses, and takes charsets for Python's codecs."""

    def header_fetch_parse(self, name: str, value: str) -> str:
        if name.lower() == "content-transfer-encoding":  # it is not recognised with a space or a comment after it
            return re.split(r"[\s(;]", value.strip())[0]
        return re.sub(r"[\r\n]", "", value)


def parse_eml(file: Path, encoding: str | None, warnings: list[str]) -> Mail:
    mail = _Parser(encoding, warnings).mail(_message(file.read_bytes()), 0)
    if not (mail.subject or any(mail.headers.values())):
        raise UnreadableError("is not an e-mail in ASCII or UTF-8: it has no sender, recipient, date or subject")
    return mail


def _message(content: bytes) -> Message:
    return email.message_from_bytes(content.removeprefix(codecs.BOM_UTF8).lstrip(), policy=_AsWritten())


def _parts(part: Message) -> list[Message]:
    return [inner for inner in part.get_payload() if isinstance(inner, Message)]


class _Parser:
    def __init__(self, encoding: str | None, warnings: list[str]) -> None:
        self._encoding = encoding
        self._warnings = warnings

    def mail(self, message: Message, depth: int) -> Mail:
        charset = next(filter(None, message.get_charsets()), None)

        def header(name: str) -> str:
            return ", ".join(self._words(value, charset) for value in message.get_all(name, []))

        mail = Mail(header("Subject"), {name: header(name) for name in _HEADERS})
        mail.body = self._body(message, mail, charset, depth)
        return mail

    def _body(self, part: Message, mail: Mail, charset: str | None, depth: int) -> str:
        """The part's share of the body. What it forwards or attaches is added to `mail`."""
        if depth > MAX_DEPTH:
            raise UnreadableError(f"has parts that are nested more than {MAX_DEPTH} deep")
        kind = part.get_content_type()
        if kind in ("message/rfc822", "message/global"):
            mail.forwarded += [self.mail(inner, depth + 1) for inner in _enclosed(part)]
            return ""
        if part.is_multipart() and kind.startswith("multipart/"):
            texts = [self._body(inner, mail, charset, depth + 1) for inner in _parts(part)]
            return best_body(texts) if kind == "multipart/alternative" else "\n\n".join(filter(None, texts))
        content = part.get_payload(decode=True)
        content = content if isinstance(content, bytes) else b""
        if any(isinstance(defect, _DAMAGE) for defect in part.defects):
            self._warnings.append("has a part with a broken header or cut short, whose text may be garbled")
        name = self._file_name(part, charset)
        is_attached = part.get_content_disposition() == "attachment"
        lacks_its_parts = kind.startswith("multipart/")
        if (kind in ("text/plain", "text/html") or lacks_its_parts) and not (is_attached or "." in name):
            return self._text(content, part)
        is_decoration = kind.startswith("image/") and not is_attached and (not name or "Content-ID" in part)
        if not is_decoration and kind not in _SIGNATURES:
            mail.attachments.append((_with_extension(name, kind), self._attached(content, part)))
        return ""

    def _text(self, content: bytes, part: Message) -> str:
        declared = part.get_content_charset()
        is_html = part.get_content_subtype() == "html"
        if is_html and not declared:
            text = decode_markup(content, self._encoding, self._warnings, is_html=True)
        else:
            text = decode(content, declared, self._encoding, self._warnings)
        if str(part.get_param("format")).lower() == "flowed" and str(part.get_param("delsp")).lower() == "yes":
            text = re.sub(r"(?<!^--) \n>*+ ?(?=\S)", "", text, flags=re.MULTILINE)  # such a break may be within a word
        return html_text(text) if is_html and text.strip() else text.strip()

    def _attached(self, content: bytes, part: Message) -> bytes:
        """Text goes on in UTF-8, since its reader does not see the part's charset."""
        declared = part.get_content_charset()
        if part.get_content_maintype() != "text" or not declared:
            return content
        try:
            return decode(content, declared, self._encoding, self._warnings).encode()
        except (UnreadableError, UnicodeError):
            return content  # its reader reports why

    def _file_name(self, part: Message, charset: str | None) -> str:
        name = part.get_param("filename", header="Content-Disposition") or part.get_param("name") or ""
        if isinstance(name, tuple):  # RFC 2231
            return self._decode(name[2].encode("latin-1", "surrogateescape"), name[0])
        return self._words(name, charset)

    def _words(self, value: str, charset: str | None) -> str:
        """A header's text. Bytes outside its encoded words are in the message's `charset`."""
        if not value.isascii() or "\x1b" in value:
            value = self._decode(value.encode("ascii", "surrogateescape"), charset)
        return _ENCODED_WORDS.sub(self._decoded_words, value)

    def _decoded_words(self, found: re.Match[str]) -> str:
        try:
            pieces = decode_header(found[0])
        except errors.HeaderParseError:
            return found[0]
        words = []
        for piece, declared in pieces:
            piece = piece.replace(b"\x1b(B\x1b", b"\x1b")  # where two ISO-2022-JP words meet; browsers refuse it
            words.append(self._decode(piece, declared and declared.partition("*")[0]))  # a language may follow
        return "".join(words)

    def _decode(self, content: bytes, declared: str | None) -> str:
        return decode(content, declared, self._encoding, self._warnings)


def _with_extension(name: str, kind: str) -> str:
    """Text that is named without one stays so: a key or a password file is sent as plain text."""
    extension = mimetypes.guess_extension(kind)
    if not name:
        return f"unnamed{extension or f' ({kind})'}"
    if "." in name or kind in ("text/plain", "application/octet-stream"):
        return name
    return name + (extension or "")


def _enclosed(part: Message) -> list[Message]:
    """Some programs put a whole message in base64, which MIME forbids and the parser leaves as it is."""
    if part.get("Content-Transfer-Encoding", "").lower() == "base64":
        return [
            inner if inner.keys() else _message(base64.b64decode(str(inner.get_payload()))) for inner in _parts(part)
        ]
    return _parts(part)
