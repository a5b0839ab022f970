"""An e-mail of any format, as text: its main headers, its body, the messages that it forwards and its attachments."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

from service.ingestion.readers import markdown
from service.ingestion.readers.records import UnreadableError

MAX_ATTACHMENTS = 100
MAX_DEPTH = 100  # of parts and messages within each other
_ADDRESS_OR_SIGN = re.compile(r"(?:https?|mailto|cid):\S++|[\W_]++")

ReadAttachment = Callable[[str, bytes, list[str]], str]
"""Takes a name, the content and a list for warnings. Gives the text, or raises UnreadableError."""


@dataclass
class Mail:
    subject: str
    headers: dict[str, str]
    body: str = ""
    forwarded: list["Mail"] = field(default_factory=list)
    attachments: list[tuple[str, bytes]] = field(default_factory=list)


def written(mail: Mail, read_attachment: ReadAttachment, warnings: list[str]) -> markdown.Converted:
    text = _text(mail, read_attachment, warnings, {})
    warnings[:] = dict.fromkeys(warnings)
    return markdown.Converted(text, _one_line(mail.subject) or None)


def html_text(page: str) -> str:
    from service.ingestion.readers.webpage import read_page

    return read_page(page, with_quotes=True).text


def best_body(versions: list[str]) -> str:
    """The last version, which is the richest. It may be a stub too, so one that says much else is added."""
    versions = [version for version in versions if version]
    if not versions:
        return ""
    *others, richest = versions
    said = _snippets(richest)
    return "\n\n".join([richest, *(other for other in others if 2 * len(_snippets(other) - said) > len(said))])


def _snippets(text: str) -> set[str]:
    """Its runs of five letters, which are the same however it is wrapped, and in scripts without spaces too."""
    letters = _ADDRESS_OR_SIGN.sub("", text).casefold()
    return {letters[start : start + 5] for start in range(len(letters) - 4)}


def _text(mail: Mail, read_attachment: ReadAttachment, warnings: list[str], more_headers: dict[str, str]) -> str:
    """What others wrote comes last and under headings, so that no passage of it reads as the sender's."""
    attachments = [(_one_line(name), content) for name, content in dict.fromkeys(mail.attachments)]
    headers = mail.headers | more_headers | {"Attachments": ", ".join(name for name, _ in attachments)}
    lines = [f"{name}: {_one_line(value)}" for name, value in headers.items() if value.strip()]
    blocks = ["\n".join(lines), mail.body]
    for name, content in attachments[:MAX_ATTACHMENTS]:
        blocks += _attachment(name, content, read_attachment, warnings)
    if len(attachments) > MAX_ATTACHMENTS:
        warnings.append(f"only its first {MAX_ATTACHMENTS} attachments are read; save the others as files")
    for inner in mail.forwarded:
        sender = inner.headers.get("From")
        blocks.append(markdown.heading(f"Forwarded message from {sender}" if sender else "Forwarded message", 1))
        blocks.append(_text(inner, read_attachment, warnings, {"Subject": inner.subject}))
    return "\n\n".join(filter(None, blocks))


def _attachment(name: str, content: bytes, read_attachment: ReadAttachment, warnings: list[str]) -> list[str]:
    """Its heading and text. One that cannot be read does not cost the message."""
    noted: list[str] = []
    try:
        text = read_attachment(name, content, noted)
    except UnreadableError as error:
        warnings.append(f"its attachment {name:.200} is not read: it {error}")
        return []
    warnings.extend(f"its attachment {name:.200}: {warning}" for warning in noted)
    return [markdown.heading(f"Attachment: {name}", 1), text]


def _one_line(text: str) -> str:
    return " ".join(text.split())
