"""Folding leaves out white space and backslash escapes, so that a text is the same however a client has sent it.

Anchors are made from folded text and are stored, so a change here needs a migration.
"""

import json
import re
from dataclasses import dataclass

import numpy as np

# A whole run of backslashes goes, so text that has some of its own folds alike before and after it is escaped.
_ESCAPE = re.compile(r"\\+(?:[bfnrt]|(u[dD][89abAB][0-9a-fA-F]{2}\\+u[dD][c-fC-F][0-9a-fA-F]{2}|u[0-9a-fA-F]{4}))?")
_SPACES = [0x85, 0xA0, 0x1680, *range(0x2000, 0x200B), 0x2028, 0x2029, 0x202F, 0x205F, 0x3000]


@dataclass(frozen=True)
class Folded:
    """The characters that are left, and the run [start, end) of the text that each stands for: [characters] each."""

    codes: np.ndarray
    starts: np.ndarray
    ends: np.ndarray

    def __len__(self) -> int:
        return len(self.codes)

    def find(self, part: "Folded") -> int:
        """Where `part` first stands, or -1."""
        return _spelled(self.codes).find(_spelled(part.codes))


def fold(text: str) -> Folded:
    codes, ends = np.frombuffer(text.encode("utf-32-le"), dtype=np.uint32).copy(), np.arange(1, len(text) + 1)
    for escape in _ESCAPE.finditer(text):
        start, end = escape.span()
        codes[start:end] = 0
        if escape[1]:
            spelled = re.sub(r"\\+", r"\\", escape[1])
            codes[start], ends[start] = ord(json.loads(f'"\\{spelled}"')), end
    kept = np.flatnonzero((codes > ord(" ")) & (codes != ord("\\")) & ~np.isin(codes, _SPACES, kind="table"))
    return Folded(codes[kept], kept, ends[kept])


def _spelled(codes: np.ndarray) -> str:
    return codes.tobytes().decode("utf-32-le", "surrogatepass")
