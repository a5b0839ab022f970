"""An XML file, as written but for its references to characters, which search would not find."""

import html
import re
from html.entities import html5
from pathlib import Path

from service.ingestion.readers.decoding import decode_markup
from service.ingestion.readers.markdown import Converted

_CDATA_OR_REFERENCE = re.compile(r"(?s)<!\[CDATA\[.*?(?:\]\]>|\Z)|&(?:#[0-9]{1,8}|#x[0-9A-Fa-f]{1,8}|(\w+));")


def read_xml(file: Path, encoding: str | None, warnings: list[str]) -> Converted:
    text = decode_markup(file.read_bytes(), encoding, warnings, is_html=False)
    text = _CDATA_OR_REFERENCE.sub(_resolved, text)
    text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")  # Java may write an emoji as two halves
    return Converted(text.rstrip().lstrip("\n"))


def _resolved(found: re.Match[str]) -> str:
    """Angle brackets stay escaped, so that text never reads as a tag."""
    written, name = found[0], found[1]
    if written.startswith("<"):
        return written
    if not name:
        code = int(written[3:-1], 16) if written[2] == "x" else int(written[2:-1])
        if 0xD800 <= code < 0xE000:
            return chr(code)
    character = html5.get(f"{name};", written) if name else html.unescape(written)
    return written if character in ("<", ">") else character.replace("\r", "")
