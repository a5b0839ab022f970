"""Which files are source code or configuration, and where their definitions begin.

It goes by the layout that nearly all languages share, so it needs no parser. Stored texts are cut by it, so a
change needs a migration.
"""

import re
from collections.abc import Iterator
from pathlib import PurePosixPath

SUFFIXES = (
    *(".py", ".pyi", ".js", ".jsx", ".mjs", ".cjs", ".ts", ".tsx", ".vue", ".svelte", ".css", ".scss", ".java", ".kt"),
    *(".scala", ".groovy", ".gradle", ".c", ".h", ".cc", ".cpp", ".hpp", ".cu", ".cs", ".go", ".rs", ".swift", ".m"),
    *(".rb", ".php", ".pl", ".lua", ".r", ".jl", ".dart", ".ex", ".exs", ".erl", ".hs", ".clj", ".zig", ".sql"),
    *(".sh", ".bash", ".zsh", ".ps1", ".bat", ".proto", ".graphql", ".cmake", ".tf", ".hcl", ".nix"),
    *(".yaml", ".yml", ".toml", ".ini", ".cfg", ".conf", ".properties", ".xml", ".jsonc"),
)
_NAMES = ("makefile", "dockerfile", "containerfile", "jenkinsfile", "gemfile", "rakefile")
_LINE = re.compile(r"[^\n]*+\n?")
_PREAMBLE = re.compile(r"\s*+(?:#|//|/\*|\*|--|;|@|<!--|template\b)")
_KEYWORD = re.compile(
    r"""(?ix) \s{0,8}+
    (?:(?:export|default|pub(?:\(\w+\))?|async|static|abstract|final|override|unsafe|local|data)\s+){0,4}
    (?:def|defp|defmodule|class|function|func|fn|fun|sub|impl|trait|struct|enum|interface|module|namespace|message
    |public|private|protected|create|resource) \s+ [\w("<]"""
)
_OPENS = re.compile(r"[\w.\"'$][^\n]*[{(\[:]\s*$|\[.+\]\s*$")  # from the first column
_LONGEST_LINE, _LONGEST_HEADING = 512, 120


def is_source_code(name: str | None) -> bool:
    path = PurePosixPath((name or "").lower())
    return path.suffix in SUFFIXES or path.name in _NAMES


def definitions(text: str) -> Iterator[tuple[int, int, str]]:
    """Each one's start with its comments and decorators, the end of its first line, and that line."""
    start, is_after_blank = None, True
    for line in _LINE.finditer(text):
        if not (words := line[0][:_LONGEST_LINE].rstrip()):
            start, is_after_blank = None, True
        elif _PREAMBLE.match(words):
            start = line.start() if start is None else start
        else:
            is_outermost = not words[0].isspace()
            if (_KEYWORD.match(words) and (is_after_blank or is_outermost)) or _OPENS.match(words):
                heading = " ".join(words.split()).rstrip(" {:(")[:_LONGEST_HEADING]
                yield line.start() if start is None else start, line.start() + len(words), heading
            start, is_after_blank = None, False
