"""The file in which a sync leaves its marks for the next. It holds only hashes and counts, and may be lost."""

import hashlib
import json
import logging
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from pydantic_core import SchemaValidator, core_schema

from blender.cache_folder import cache_folder

Marks = dict[str, int]
"""Each file's mark, and how many warnings it gave."""

_MARKS = SchemaValidator(core_schema.dict_schema(core_schema.str_schema(), core_schema.int_schema(ge=0)))
_KEPT_SECONDS = 90 * 24 * 3600

log = logging.getLogger(__name__)


def hash_of(*parts: object) -> str:
    return hashlib.blake2b(json.dumps(parts, sort_keys=True).encode(), digest_size=16).hexdigest()


def marks_file(paths: Sequence[Path], *destination: str) -> Path | None:
    """The name only keeps syncs from overwriting each other's marks. No mark is trusted for being in this file."""
    try:
        return cache_folder() / "syncs" / hash_of([str(path.absolute()) for path in paths], destination)
    except RuntimeError:  # the user has no home folder
        return None


def load_marks(file: Path) -> Marks:
    try:
        return Marks(_MARKS.validate_json(file.read_bytes()))
    except (OSError, ValueError):
        return {}


def save_marks(file: Path, marks: Marks) -> None:
    try:
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=file.parent, delete=False) as new:
            json.dump(marks, new)
        Path(new.name).replace(file)
    except OSError as error:
        log.warning("The next sync will read these files again, since %s cannot be written: %s", file.parent, error)
        return
    with suppress(OSError):
        for other in file.parent.iterdir():
            if time.time() - other.stat().st_mtime > _KEPT_SECONDS:
                other.unlink()
