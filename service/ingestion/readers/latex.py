"""LaTeX. The converter gets the text alone, with no folder, so it can open no other file.

What it would drop or run together is first written out: symbols, dashes, units, and raised or struck text.
"""

import logging
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

from docling.backend.latex_backend import LatexDocumentBackend
from docling.datamodel.backend_options import LatexBackendOptions
from pylatexenc import latex2text, latexwalker
from pylatexenc.macrospec import EnvironmentSpec, MacroSpec

from service.ingestion.readers.converter import Writer, convert
from service.ingestion.readers.decoding import decode
from service.ingestion.readers.markdown import LINE_BREAK, Converted
from service.ingestion.readers.records import UnreadableError
from service.ingestion.readers.rows import listed
from service.ingestion.readers.scripts import LOWERED, RAISED, STRUCK, spelled

MAX_BYTES = 8 << 20
_INPUT_ENCODING = re.compile(rb"(?m)^[^%\n]*?\\usepackage\[([\w-]++)\]\{inputenc\}")
_COMMENT = re.compile(r"(?<!\\)%.*+")
_INCLUDED = re.compile(r"\\(?:input|include|subfile|lstinputlisting|verbatiminput)\s*+\{([^{}]++)\}")
_DEFINED = re.compile(r"\\(?:(?:re)?newcommand|providecommand|def|let)\*?\s*+\{?\\([a-zA-Z]++)")
_SWITCHED_OFF = re.compile(r"(?m)^[ \t]*+\\iffalse\b(?:[^\\]++|\\(?!if|else|fi\b))*+\\fi\b")
_ALIAS = re.compile(r"\\(?:(?:re)?newcommand|def)\{?(\\[a-zA-Z]++)\}?\{(\\(?:begin|end)\{[\w*]++\})\}")
_PARAGRAPH_END = re.compile(r"(?<=[.!?\u3002]) *+\n\n")
_COMMAND = re.compile(r"\\(?:[a-zA-Z]++|.)")
_CODE_OR_LAYOUT = re.compile(
    r"(?s)(\\begin\{(verbatim|lstlisting|minted)\}.*?(?:\\end\{\2\}|\Z))"
    r"|\\cmidrule(?:\[[^\]]{0,20}\])?(?:\([^)]{0,20}\))?\{[\d -]++\}|(?<=\\item)<[\d,+ -]++>"
    r"|\\(?:itemsep|parskip|parsep|parindent|tabcolsep|vskip|hskip|kern) ?=? ?-?[\d.]++ ?(?:pt|em|ex|mm|cm|in)"
)
_AS_WRITTEN = re.compile(
    r"(url|href|verb|label|ref|cite|verbatim|Verbatim|lstlisting|minted|tikzpicture|equation|align|gather|multline"
    r"|eqnarray|displaymath|math)\*?"
)
_TABLE = re.compile(r"tabular.*|longtable|tabu")
_SYMBOL = re.compile(r"[^\\{}$&#%_~^\s]+")
_UNIT_PREFIX = re.compile(r"\\(pico|nano|micro|milli|centi|deci|hecto|kilo|mega|giga|tera)\\")
_AROUND: dict[str, Sequence[str]] = {
    "textsuperscript": RAISED,
    "textsubscript": LOWERED,
    "sout": STRUCK,
    "st": STRUCK,
    "footnote": (" {[}Note: ", "{]}"),
    "frametitle": ("\\section", ""),
    **dict.fromkeys(("opening", "closing", "framesubtitle"), ("\n\n", "\n\n")),
}
_LAST_IS_TEXT = {"multirow": "[{{{", "resizebox": "*{{{", "scalebox": "{[{", "rotatebox": "[{{", "raisebox": "{[[{"}
_LAST_IS_TEXT |= {"parbox": "[[[{{", "hypertarget": "{{", "hyperlink": "{{", "foreignlanguage": "[{{"}
_WITHOUT_TEXT = dict.fromkeys(("setlength", "addtolength", "setcounter", "addtocounter", "fontsize"), "{{")
_WITHOUT_TEXT |= dict.fromkeys(("rowcolor", "cellcolor", "todo", "index", "pagestyle", "thispagestyle"), "[{")
_WITHOUT_TEXT |= {"rule": "[{{", "addcontentsline": "{{{", "phantom": "{"}
_WITH_UNIT = {"SI": "[{{", "qty": "[{{", "si": "[{", "unit": "[{"}
_RANGES = {"SIrange": "[{{{", "qtyrange": "[{{{", "numrange": "[{{"}
_ARGUMENTS = dict.fromkeys(_AROUND, "[{") | _LAST_IS_TEXT | _WITHOUT_TEXT | _WITH_UNIT | _RANGES
_ARGUMENTS |= {"multicolumn": "{{{", "href": "{{"}
_BOXES = {"minipage": "[[[{", "multicols": "{", "column": "[{", "wrapfigure": "[{[{", "adjustbox": "{"}
_TITLED = {"frame": "\\section", "block": "", "alertblock": "", "exampleblock": "", "letter": ""}
_LONGEST_EXPANSION = 500  # characters
_PAUSE = "{\ufddd}"  # a noncharacter. The parser's time grows with the square of a run of plain text.
_MOST_COLUMNS = 100
_SPACE = "{} "  # a bare one would count as the end of a command before it

_SYNTAX = latexwalker.get_default_latex_context_db()
_SYNTAX.add_context_category(
    "own",
    [MacroSpec(*spec) for spec in _ARGUMENTS.items()],
    [EnvironmentSpec(*spec) for spec in (_BOXES | dict.fromkeys(_TITLED, "[")).items()],
    prepend=True,
)
_TEXTS = latex2text.get_default_latex_context_db()
_MORE_SYMBOLS = {
    **{"pounds": "£", "euro": "€", "S": "§", "P": "¶", "copyright": "©", "checkmark": "✓", "slash": "/"},
    **{"textless": "<", "textgreater": ">", "textminus": "-", "textapprox": "≈", "textasciitilde": "\u223c"},
    **{"textdollar": "\\$", "textunderscore": "\\_", "textbar": "|", "LaTeX": "LaTeX", "TeX": "TeX"},
    **{"newline": LINE_BREAK, "linebreak": LINE_BREAK},
    **dict.fromkeys(("quad", "qquad", "hfill", " ", ";", "\n"), _SPACE),
}

# The converter leaves out what it fails on, and says so only in its log.
_FAILURES = BufferingHandler(sys.maxsize)
_converter_log = logging.getLogger(LatexDocumentBackend.__module__)
_converter_log.setLevel(logging.WARNING)
_converter_log.addHandler(_FAILURES)
_converter_log.propagate = False


def read_latex(file: Path, encoding: str | None, warnings: list[str]) -> Converted:
    if file.stat().st_size > MAX_BYTES:
        raise UnreadableError(f"is over {MAX_BYTES >> 20} MiB; split it")
    content = file.read_bytes()
    declared = _INPUT_ENCODING.search(content)
    text = decode(content, declared[1].decode() if declared else None, encoding, warnings)
    included = _INCLUDED.findall(_COMMENT.sub("", text))
    if included:
        warnings.append(f"the files that it includes are no part of its document: {listed(included)}")
    source = _Source(_prepared(text)).written_out()
    if not source.strip():
        return Converted("")
    _FAILURES.flush()
    # With a time limit, a busy machine would store another text.
    document = convert(source.encode(), "latex", LatexDocumentBackend, LatexBackendOptions(parse_timeout=None))
    if _FAILURES.buffer:
        raise UnreadableError("has LaTeX that cannot be read whole; name it .txt to store it as it is")
    written = Writer(document).text(document.body).replace(_PAUSE, "").replace(_PAUSE[1], "")
    return Converted(spelled(written))


def _prepared(text: str) -> str:
    """For the parser, which would take a short name's \\begin{equation} for the start of one."""
    aliases = dict(_ALIAS.findall(text))
    text = _COMMAND.sub(lambda found: aliases.get(found[0], found[0]), _ALIAS.sub("", text))
    text = _CODE_OR_LAYOUT.sub(r"\1", _SWITCHED_OFF.sub("", text))
    return _PARAGRAPH_END.sub(rf"{_PAUSE}\g<0>", text)


class _Source:
    def __init__(self, text: str) -> None:
        self._text = text
        self._defined = set(_DEFINED.findall(text)) - {"sout"}  # that is redefined only for a PDF's bookmarks
        self._expansions: dict[str, str] = {}
        """Of its own commands without arguments. The converter would put their source into the text."""

    def written_out(self) -> str:
        nodes, *_ = latexwalker.LatexWalker(self._text, _SYNTAX, tolerant_parsing=True).get_latex_nodes()
        return "".join(self._run(0, len(self._text), nodes, is_in_table=False))

    def _run(self, start: int, end: int, nodes: Iterable[Any], is_in_table: bool) -> Iterator[str]:
        before = None
        is_after_command = False
        for node in filter(None, nodes):
            yield self._text[start : node.pos]
            is_group = isinstance(node, latexwalker.LatexGroupNode)
            if is_group and is_after_command and isinstance(before, latexwalker.LatexGroupNode):
                yield " "  # an unknown command's arguments, such as {3}{5}, must not run together
            if not is_group:
                is_after_command = hasattr(node, "macroname") and node.macroname not in self._defined
            before = node
            yield self._node(node, is_in_table)
            start = node.pos + node.len
        yield self._text[start:end]

    def _node(self, node: Any, is_in_table: bool) -> str:
        macro, environment = getattr(node, "macroname", ""), getattr(node, "environmentname", "")
        arguments = getattr(getattr(node, "nodeargd", None), "argnlist", [])
        if isinstance(node, latexwalker.LatexMathNode) or _AS_WRITTEN.fullmatch(macro or environment):
            return self._text[node.pos : node.pos + node.len]
        if macro == "\\" and not is_in_table:
            return LINE_BREAK
        if isinstance(node, latexwalker.LatexSpecialsNode) and node.specials_chars != "&":
            sign = node.specials_chars
            return _SPACE if sign == "~" else str(_TEXTS.get_specials_spec(sign).simplify_repl)
        if macro in self._expansions:
            return f"{self._expansions[macro]}{{}}{node.macro_post_space}"
        if macro in ("newcommand", "renewcommand", "providecommand") and arguments:
            self._define(arguments)
            return self._text[node.pos : arguments[-1].pos] + self._node(arguments[-1], is_in_table)
        if macro and macro not in self._defined:
            written = self._macro(macro, arguments, is_in_table)
            if written:
                return written
        if environment == "comment":
            return ""
        if environment in (*_BOXES, *_TITLED):
            return self._environment(environment, node.nodelist, is_in_table)
        is_in_table = is_in_table or bool(_TABLE.fullmatch(environment))
        children = [*arguments, *getattr(node, "nodelist", ())]
        return "".join(self._run(node.pos, node.pos + node.len, children, is_in_table))

    def _define(self, arguments: list[Any]) -> None:
        _, named, count, _, body = arguments
        name = named.latex_verbatim().strip("{\\ }")
        self._expansions.pop(name, None)
        expansion = self._node(body, is_in_table=False)
        is_plain = count is None and expansion.startswith("{") and not re.search(r"\\(begin|end)\b", expansion)
        if is_plain and name in self._defined and len(expansion) <= _LONGEST_EXPANSION:
            self._expansions[name] = expansion.removeprefix("{").removesuffix("}").removesuffix("\\xspace")

    def _environment(self, name: str, nodes: list[Any], is_in_table: bool) -> str:
        parts = [self._node(node, is_in_table) for node in nodes]
        if name in _TITLED and nodes and isinstance(nodes[0], latexwalker.LatexGroupNode):
            parts[0] = f"{_TITLED[name]}{parts[0]}\n\n"
        return "".join(parts) if is_in_table else f"\n\n{''.join(parts)}\n\n"

    def _macro(self, name: str, arguments: list[Any], is_in_table: bool) -> str | None:
        if name in _MORE_SYMBOLS:
            return _MORE_SYMBOLS[name]
        if not arguments and name.isalpha():
            symbol = getattr(_TEXTS.get_macro_spec(name), "simplify_repl", None)
            return f"{{{symbol}}}" if isinstance(symbol, str) and _SYMBOL.fullmatch(symbol) else None
        if not arguments:
            return None
        if name in _AROUND:
            opening, closing = _AROUND[name]
            return opening + self._node(arguments[-1], is_in_table=False) + closing
        if name in _LAST_IS_TEXT:
            return self._node(arguments[-1], is_in_table)
        if name in _WITHOUT_TEXT:
            return "{}"
        if name in _WITH_UNIT or name in _RANGES:
            parts = [argument.latex_verbatim().strip("{}") for argument in arguments[1:]]
            quantity = "\u2013".join([parts[0], " ".join(parts[1:])]) if name in _RANGES else " ".join(parts)
            return " ".join(_UNIT_PREFIX.sub(r" \1", quantity).replace("\\%", " percent").replace("\\", " ").split())
        if name == "multicolumn":
            count = arguments[0].latex_verbatim().strip("{ }")
            if count.isdecimal():
                cell = self._node(arguments[-1], is_in_table=True)
                return " & ".join([cell] * min(int(count), _MOST_COLUMNS))
        return None
