"""Parses JSON within limits. A few bytes of it can spell an object of a hundred, so values are counted first."""

import re
from typing import Any

import numpy as np
from pydantic_core import from_json

from service.errors import RequestError

MAX_VALUES = 1_100_000
MAX_CONTAINERS = 200_000
_ESCAPES = re.compile(rb"(?i)\\\\|\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|(\\ud[89a-f][0-9a-f]{2})")
"""An escaped backslash, a whole surrogate pair, or in the group, half of one."""
_SCANNED_AT_ONCE = 1 << 20
_MOST_FIELDS = 1000


def read_json(raw: bytes) -> Any:
    """Half of a surrogate pair, which JavaScript leaves where it cuts a string, becomes U+FFFD."""
    _check_counts(raw)
    try:
        return from_json(raw, allow_inf_nan=False)
    except ValueError as error:
        if "hex escape" not in str(error) and "surrogate" not in str(error):
            raise
    raw = _mended(raw)  # which frees the first, for a caller that has let go of it
    return from_json(raw, allow_inf_nan=False)


def _mended(raw: bytes) -> bytes:
    mended = bytearray(raw)
    for found in _ESCAPES.finditer(raw):
        if found[1]:
            mended[found.start() : found.end()] = rb"\ufffd"
    return bytes(mended)


def _check_counts(raw: bytes) -> None:
    """Counts the commas, colons and opening brackets that stand outside strings."""
    if len(raw) <= MAX_CONTAINERS:
        return
    # Without these two escapes, each quote opens or closes a string.
    bare = np.frombuffer(raw.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    starts_in_string = False
    counts = np.zeros(256, np.int64)
    for start in range(0, len(bare), _SCANNED_AT_ONCE):
        part = bare[start : start + _SCANNED_AT_ONCE]
        in_string = np.logical_xor.accumulate(part == ord('"')) ^ starts_in_string
        counts += np.bincount(part[~in_string], minlength=256)
        starts_in_string = bool(in_string[-1])
        if counts[list(b",:")].sum() > MAX_VALUES or counts[list(b"[{")].sum() > MAX_CONTAINERS:
            message = f"The JSON has over {MAX_VALUES:,} values and keys, or over {MAX_CONTAINERS:,} lists and objects."
            raise RequestError(message, status=413, code="request_too_large")


def _taken(raw: bytearray) -> bytes:
    """The parser would make a copy of a bytearray, and keep both."""
    taken = bytes(raw)
    raw.clear()
    return taken


def parse_body(raw: bytearray, max_depth: int) -> Any:
    """It empties `raw`, so that the bytes are not held for as long as the request lasts."""
    too_deep = RequestError(f"The JSON is nested deeper than the limit of {max_depth} (--max-json-depth).")
    if raw.startswith(b"\xef\xbb\xbf"):
        del raw[:3]
    try:
        parsed = read_json(_taken(raw))
    except ValueError as error:
        if "recursion" in str(error):
            raise too_deep from error
        raise RequestError(f"The body is not valid JSON: {error}.") from error
    if isinstance(parsed, dict) and len(parsed) > _MOST_FIELDS:
        raise RequestError(f"The body has over {_MOST_FIELDS:,} fields.")
    level = [[parsed]]
    for _ in range(max_depth + 1):
        level = [
            item.values() if isinstance(item, dict) else item  # type: ignore[misc]
            for container in level
            for item in container
            if isinstance(item, dict | list)
        ]
        if not level:
            return parsed
    raise too_deep
