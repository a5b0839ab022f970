"""WebVTT and SubRip files, as a transcript: a paragraph for each speaker's turn, with the time when it starts."""

import html
import re
from collections.abc import Iterator
from dataclasses import dataclass

import webvtt

from service.ingestion.readers.markdown import Converted
from service.ingestion.readers.records import UnreadableError

_TIMING = re.compile(r"(?m)^[ \t]*+\d++:[\d:.,]*+[ \t]*+-->.*+")
_TIME = re.compile(r"((?:\d++:)?\d++:\d++)(?:[.,:](\d{1,3})\d*+)?")
_BLANK_WITHIN_A_CUE = re.compile(r"(?<=\S)[ \t]*+\n(?:[ \t]*+\n)++(?!(?:NOTE|STYLE|REGION)\b|(?:.*+\n)?.*-->)")
_CUE_NUMBER = re.compile(r"(?m)^\d++\n(?=\d[\d:.,]*+[ \t]*+-->)")
_VOICE = re.compile(r"<v(?:\.[\w.-]++)?\s++([^<>]++)>")
_TAG = re.compile(
    r"(?i)<rt>[^<]*+|</?(?:[bciusv](?:\.[^\s<>]*+)?|(?:font|lang|ruby|rt|span)\b[^<>]*+)>|<\d[\d:.]*+>|\{\\[^{}]*+\}"
)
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
    cues = webvtt.from_string(_as_webvtt(text)).captions
    if not cues and text and not text.startswith("WEBVTT"):
        raise UnreadableError("has no subtitles in WebVTT's or SubRip's form; name it .txt to store it as it is")
    lost = len(_TIMING.findall(text)) - len(cues)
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


def _as_webvtt(text: str) -> str:
    """By the letter. The library drops what follows a blank line in a cue, and a cue with an arrow or loose times."""
    lines = map(_by_the_letter, text.split("\n"))
    if text.startswith("WEBVTT"):
        return _BLANK_WITHIN_A_CUE.sub("\n", "\n".join(lines))
    filled = _CUE_NUMBER.sub("", "\n".join(filter(None, map(str.strip, lines))))
    return "WEBVTT\n\n" + _TIMING.sub(r"\n\g<0>", filled)


def _by_the_letter(line: str) -> str:
    if _TIMING.match(line):
        return _TIME.sub(lambda time: f"{time[1]}.{time[2] or 0}", line)
    return line.replace("-->", "--&gt;")


def _spoken(cue: str) -> Iterator[tuple[str, str]]:
    """Each line with its speaker, who may be unnamed."""
    parts = ["", *_VOICE.split(cue)]
    for speaker, words in zip(parts[::2], parts[1::2], strict=True):
        for line in html.unescape(_TAG.sub("", words)).splitlines():
            if line.strip():
                yield html.unescape(speaker).strip(), " ".join(line.split())
