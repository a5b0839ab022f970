"""The ZIP file around an Office document or an EPUB, which is rewritten for the converter."""

import zipfile
from collections.abc import Callable, Collection
from io import BytesIO
from pathlib import Path

from service.ingestion.readers.records import UnreadableError

MAX_UNPACKED = 256 << 20
MAX_MEMBERS = 50_000
_OLE_SIGNATURE = b"\xd0\xcf\x11\xe0"
_MEDIA = (
    *(".png", ".jpg", ".jpeg", ".gif", ".bmp", ".tif", ".tiff", ".emf", ".wmf", ".webp", ".wdp"),
    *(".mp3", ".mp4", ".m4a", ".mov", ".wav", ".wmv", ".avi", ".ttf", ".otf", ".woff", ".odttf", ".fntdata"),
)

Rewrite = Callable[[str, bytes, Collection[str]], bytes]
"""Takes a member's name, its content, and the names of all that are kept."""


def repack(file: Path, kind: str, rewrite: Rewrite) -> bytes:
    """Without its pictures, sounds and fonts, which are never unpacked."""
    packed = BytesIO()
    with file.open("rb") as raw:
        if raw.read(len(_OLE_SIGNATURE)) == _OLE_SIGNATURE:
            raise UnreadableError(f"is encrypted or in Office's old format; save a copy as .{kind} without a password")
        try:
            with zipfile.ZipFile(raw) as source, zipfile.ZipFile(packed, "w") as copy:
                kept = {one.filename: one for one in source.infolist() if not one.filename.lower().endswith(_MEDIA)}
                # zipfile gives no more of a member than its stated size.
                if len(kept) > MAX_MEMBERS or sum(one.file_size for one in kept.values()) > MAX_UNPACKED:
                    raise UnreadableError(
                        f"unpacks to over {MAX_UNPACKED >> 20} MiB or {MAX_MEMBERS:,} parts; split it"
                    )
                for name, member in kept.items():
                    with source.open(member) as content:
                        copy.writestr(name, rewrite(name, content.read(member.file_size), kept))
        except zipfile.BadZipFile as error:
            raise UnreadableError(f"is damaged or is not a {kind.upper()} file ({error})") from error
    return packed.getvalue()
