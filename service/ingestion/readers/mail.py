"""An e-mail: its main headers and its text. Attachments are named, and not read."""

import email.policy
from email.message import EmailMessage
from pathlib import Path

from service.ingestion.readers.decoding import encoding_of
from service.ingestion.readers.markdown import Converted
from service.ingestion.readers.records import UnreadableError

_HEADERS = ("From", "To", "Cc", "Date")


def read_mail(file: Path, encoding: str | None, warnings: list[str]) -> Converted:
    content = file.read_bytes().removeprefix(b"\xef\xbb\xbf").lstrip()
    message = email.message_from_bytes(content, EmailMessage, policy=email.policy.default)
    headers = [f"{name}: {message[name]}" for name in _HEADERS if name in message]
    if not (headers or "Subject" in message):
        raise UnreadableError("is not an e-mail: it has no sender, recipient, date or subject")
    texts, unread = [], []
    for part in _parts(message):
        if part.get_content_type() in ("text/plain", "text/html") and not part.is_attachment():
            texts.append(_text(part, encoding, warnings))
        elif part.get_content_maintype() != "image" or part.is_attachment():
            unread.append(part.get_filename() or part.get_content_type())
    if unread:
        headers.append(f"Attachments: {', '.join(unread)}")
        warnings.append(f"its attachments are not read: {', '.join(unread):.300}; save them as files of their own")
    text = "\n\n".join(filter(None, ["\n".join(headers), *texts]))
    return Converted(text, " ".join(str(message["Subject"] or "").split()) or None)


def _parts(part: EmailMessage) -> list[EmailMessage]:
    """In order. Of alternatives it takes the plain one, unless that is empty."""
    if part.is_attachment() or not part.is_multipart():
        return [part]
    inner = [_parts(own) for own in part.iter_parts() if isinstance(own, EmailMessage)]
    if part.get_content_subtype() == "alternative":
        return next((own for own in inner if any(str(one.get_payload()).strip() for one in own)), [])
    return [one for own in inner for one in own]


def _text(part: EmailMessage, encoding: str | None, warnings: list[str]) -> str:
    if transfer := part["Content-Transfer-Encoding"]:  # it is not recognised with a space or a comment after it
        part.replace_header("Content-Transfer-Encoding", transfer.cte)
    raw = part.get_payload(decode=True)
    if not isinstance(raw, bytes) or not raw.strip():
        return ""
    text = raw.decode(encoding_of(raw, encoding or part.get_content_charset(), warnings)).replace("\r\n", "\n")
    if part.get_content_subtype() == "html":
        from service.ingestion.readers.webpage import read_page

        return read_page(text).text
    return text.strip()
