"""The text layer of a PDF file."""

import logging
import re
import unicodedata
from pathlib import Path

from pypdf import PdfReader

from service.ingestion.readers.records import UnreadableError

# pypdf logs each flaw that it works around, without the file's name.
logging.getLogger("pypdf").setLevel(logging.CRITICAL)

_LIGATURE = re.compile("[\ufb00-\ufb06]")
_UNMAPPED_GLYPH = re.compile("[\0\ud800-\udfff]")


def read_pdf(file: Path) -> str:
    with file.open("rb") as raw:
        try:
            reader = PdfReader(raw)
            # A PDF that only restricts printing or editing opens with the empty password.
            locked = reader.is_encrypted and not reader.decrypt("")
            pages = [] if locked else [page.extract_text().strip() for page in reader.pages]
        except Exception as error:  # damage surfaces as almost any exception
            raise UnreadableError(f"is damaged or is not a PDF file ({error})") from error
    if locked:
        raise UnreadableError("is encrypted; save a copy without the password")
    if not any(pages):
        raise UnreadableError("has no text; if it is a scan, run OCR on it first")
    text = _UNMAPPED_GLYPH.sub("\ufffd", "\n\n".join(filter(None, pages)))
    return _LIGATURE.sub(lambda found: unicodedata.normalize("NFKC", found[0]), text)
