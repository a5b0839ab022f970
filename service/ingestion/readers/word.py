"""The body of a DOCX file: paragraphs and tables in order, with tracked changes accepted."""

from pathlib import Path
from typing import Any

import docx

from service.ingestion.readers.records import UnreadableError

_OLE_SIGNATURE = b"\xd0\xcf\x11\xe0"
_NOT_SHOWN = frozenset({"del", "moveFrom", "Fallback", "pPr"})  # a Fallback repeats its text box


def read_docx(file: Path) -> str:
    with file.open("rb") as raw:
        if raw.read(len(_OLE_SIGNATURE)) == _OLE_SIGNATURE:
            raise UnreadableError("is encrypted or in Word's old format; save a copy as .docx without a password")
        try:
            return _text(docx.Document(raw).element.body).strip("\n")
        except Exception as error:  # damage surfaces as almost any exception
            raise UnreadableError(f"is damaged or is not a DOCX file ({error})") from error


def _text(element: Any) -> str:
    """Walks the XML, as python-docx's paragraphs leave out insertions, content controls and text boxes."""
    name = str(element.tag).rpartition("}")[2]
    if name in _NOT_SHOWN:
        return ""
    if name in ("t", "tab", "br", "cr", "noBreakHyphen"):
        return (element.text or "") if name == "t" else str(element)
    inner = "".join(map(_text, element))
    match name:
        case "p" | "tbl":
            return inner.strip("\n") + "\n\n" if inner.strip() else ""
        case "tr":
            return inner.removesuffix(" | ") + "\n"
        case "tc":
            return " ".join(inner.split()) + " | "
        case "txbxContent":
            return "\n" + inner
    return inner
