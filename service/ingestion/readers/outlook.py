"""An Outlook .msg file, parsed by python-oxmsg."""

from email.utils import format_datetime
from pathlib import Path

import compressed_rtf
from olefile import OleFileIO, isOleFile
from oxmsg.domain import constants as tags
from oxmsg.domain.encodings import encoding_from_codepage
from oxmsg.properties import Properties
from oxmsg.storage import Storage

from service.ingestion.readers.decoding import decode
from service.ingestion.readers.mail import Mail, best_body, html_text
from service.ingestion.readers.mime import parse_eml
from service.ingestion.readers.records import UnreadableError

# Bytes before the properties of a file's message, of a message within it, and of a recipient or an attachment.
_FILE_HEADER = 32
_EMBEDDED_HEADER = 24
_ROW_HEADER = 8

_RECIPIENT_TYPES = {"To": 1, "Cc": 2}
_PROPERTIES = "__properties_version1.0"
_EMBEDDED_MESSAGE = 5  # an attachment's method


def parse_msg(file: Path, encoding: str | None, warnings: list[str]) -> Mail:
    if not isOleFile(str(file)):  # other mail programs give MIME this extension
        return parse_eml(file, encoding, warnings)
    with OleFileIO(str(file)) as container:
        if not container.exists(_PROPERTIES):
            raise UnreadableError("is not an Outlook message; correct its extension")
        storage = Storage.from_ole(container)
    return _mail(_Item(storage, _FILE_HEADER, None, encoding, warnings))


class _Item:
    """A message, a recipient or an attachment. The library would take its code page for one of Python's codecs."""

    def __init__(
        self, storage: Storage, header: int, charset: str | None, encoding: str | None, warnings: list[str]
    ) -> None:
        self.storage = storage
        self.properties = Properties(storage, header)
        self._body_charset = self._code_page(tags.PID_INTERNET_CODEPAGE)
        self._charset = self._code_page(tags.PID_MESSAGE_CODEPAGE) or charset or self._body_charset
        self._encoding = encoding
        self._warnings = warnings

    def within(self, storage: Storage, header: int = _ROW_HEADER) -> "_Item":
        return _Item(storage, header, self._charset, self._encoding, self._warnings)

    def text(self, tag: int) -> str:
        kind = next((found.ptyp for found in self.properties if found.pid == tag), None)
        if kind not in (tags.PTYP_STRING, tags.PTYP_STRING8, tags.PTYP_BINARY):
            return ""
        content = self.storage.property_stream_bytes(tag, kind)
        if kind == tags.PTYP_STRING:
            return content.decode("utf-16-le").replace("\r\n", "\n").strip("\0").strip()
        charset = self._body_charset if kind == tags.PTYP_BINARY else self._charset
        return decode(content.rstrip(b"\0"), charset, self._encoding, self._warnings).strip()

    def address(self, name_tag: int, *address_tags: int) -> str:
        """Exchange's own kind of address is a directory path, and is left out."""
        name = self.text(name_tag)
        address = next((text for text in map(self.text, address_tags) if "@" in text), "")
        if name and address and name != address:
            return f"{name} <{address}>"
        return name or address

    def _code_page(self, tag: int) -> str | None:
        number = self.properties.int_prop_value(tag)
        return encoding_from_codepage(number) if number else None


def _mail(message: _Item) -> Mail:
    mail = Mail(message.text(tags.PID_SUBJECT), _headers(message))
    page = message.text(tags.PID_HTML)
    mail.body = best_body([message.text(tags.PID_BODY), page and html_text(page)])
    rich_text = message.properties.binary_prop_value(tags.PID_RTF_COMPRESSED)
    if rich_text and not mail.body:
        mail.attachments.append(("body.rtf", compressed_rtf.decompress(rich_text).rstrip(b"\0")))
    for attachment in map(message.within, message.storage.iter_attachment_storages()):
        properties = attachment.properties
        if properties.int_prop_value(tags.PID_ATTACH_METHOD) == _EMBEDDED_MESSAGE:
            mail.forwarded += [_mail(message.within(inner, _EMBEDDED_HEADER)) for inner in attachment.storage.storages]
        elif not _is_decoration(attachment):
            names = map(attachment.text, (tags.PID_ATTACH_LONG_FILENAME, tags.PID_ATTACH_FILENAME))
            content = properties.binary_prop_value(tags.PID_ATTACH_DATA_BINARY) or b""
            mail.attachments.append((next(filter(None, names), "unnamed"), content))
    return mail


def _is_decoration(attachment: _Item) -> bool:
    """A picture within the body, such as a logo."""
    is_hidden = attachment.properties.int_prop_value(tags.PID_ATTACHMENT_HIDDEN)
    return bool(is_hidden) and attachment.text(tags.PID_ATTACH_MIME_TAG).startswith("image/")


def _headers(message: _Item) -> dict[str, str]:
    author = message.address(tags.PID_SENT_REPRESENTING_NAME, tags.PID_SENT_REPRESENTING_EMAIL_ADDRESS)
    sender = message.address(tags.PID_SENDER_NAME, tags.PID_SENDER_SMTP_ADDRESS, tags.PID_SENDER_EMAIL_ADDRESS)
    headers = {"From": sender if sender.startswith(author) else author}
    recipients = [message.within(storage) for storage in message.storage.iter_recipient_storages()]
    for name, kind in _RECIPIENT_TYPES.items():
        headers[name] = ", ".join(
            recipient.address(tags.PID_DISPLAY_NAME, tags.PID_SMTP_ADDRESS, tags.PID_EMAIL_ADDRESS)
            for recipient in recipients
            if recipient.properties.int_prop_value(tags.PID_RECIPIENT_TYPE) == kind
        )
    times = map(message.properties.date_prop_value, (tags.PID_CLIENT_SUBMIT_TIME, tags.PID_MESSAGE_DELIVERY_TIME))
    sent = next(filter(None, times), None)
    return headers | {"Date": format_datetime(sent) if sent else ""}
