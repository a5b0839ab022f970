"""WebVTT and SubRip files, as a transcript: a paragraph for each speaker's turn, with the time when it starts."""

import html
import re
from collections.abc import Iterator
from dataclasses import dataclass

import webvtt

from service.ingestion.readers.markdown import Converted
from service.ingestion.readers.records import UnreadableError

_TIMING = re.compile(r"(?m)^[ \t]*+\d[\d:.,]*+[ \t]*+-->.*+")
_CUE_NUMBER = re.compile(r"(?m)^\d++\n(?=\d[\d:.,]*+[ \t]*+-->)")
_VOICE = re.compile(r"<v(?:\.[\w.-]++)?\s++([^<>]++)>")
_TAG = re.compile(r"<rt>[^<]*+|</?(?:[biusv]|c|font|lang|ruby|rt|span)\b[^<>]*+>|<\d[\d:.]*+>|\{\\[^{}]*+\}", re.I)
_WORD_TIME = re.compile(r"<\d[\d:.]*+><c>")
_SENTENCE_ENDS = (".", "?", "!", "\u3002")
_PARAGRAPH_SECONDS = 30  # or twice that, if no sentence ends


@dataclass
class _Turn:
    start: int
    speaker: str
    lines: list[str]

    def __str__(self) -> str:
        time = f"[{self.start // 3600:02}:{self.start // 60 % 60:02}:{self.start % 60:02}]"
        return " ".join([time, f"{self.speaker}:", *self.lines] if self.speaker else [time, *self.lines])

    def goes_on(self, start: int, speaker: str) -> bool:
        longest = _PARAGRAPH_SECONDS if self.lines[-1].endswith(_SENTENCE_ENDS) else 2 * _PARAGRAPH_SECONDS
        return speaker == self.speaker and start - self.start < longest


def read_subtitles(text: str, warnings: list[str]) -> Converted:
    text = text.lstrip()
    cues = webvtt.from_string(text if text.startswith("WEBVTT") else _as_webvtt(text)).captions
    if not cues and text and not text.startswith("WEBVTT"):
        raise UnreadableError("has no subtitles in WebVTT's or SubRip's form; name it .txt to store it as it is")
    lost = text.count("-->") - len(cues)
    if lost > 0:
        warnings.append(f"{lost} of its cues have no valid times, and are left out")
    rolls = bool(_WORD_TIME.search(text))  # automatic captions show each line again above the next
    turns: list[_Turn] = []
    for cue in cues:
        for speaker, line in _spoken(cue.raw_text):
            if rolls and turns and turns[-1].lines[-1] == line:
                continue
            if turns and turns[-1].goes_on(int(cue.start_in_seconds), speaker):
                turns[-1].lines.append(line)
            else:
                turns.append(_Turn(int(cue.start_in_seconds), speaker, [line]))
    return Converted("\n\n".join(map(str, turns)))


def _as_webvtt(subrip: str) -> str:
    """The library's own reader of SubRip drops a cue that has no number, and what follows a blank line in one."""
    filled = "\n".join(filter(None, map(str.strip, subrip.split("\n"))))
    return "WEBVTT\n\n" + _TIMING.sub(lambda found: "\n" + found[0].replace(",", "."), _CUE_NUMBER.sub("", filled))


def _spoken(cue: str) -> Iterator[tuple[str, str]]:
    """Each line with its speaker, who may be unnamed."""
    parts = ["", *_VOICE.split(cue)]
    for speaker, words in zip(parts[::2], parts[1::2], strict=True):
        for line in html.unescape(_TAG.sub("", words)).splitlines():
            if line.strip():
                yield html.unescape(speaker).strip(), " ".join(line.split())
