"""LaTeX. The converter gets the text alone, with no folder, so it can open no other file.

What it would drop or run together is first written out: symbols, dashes, units, and raised or struck text.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from docling.backend.latex_backend import LatexDocumentBackend
from docling.datamodel.backend_options import LatexBackendOptions
from pylatexenc import latex2text, latexwalker
from pylatexenc.macrospec import MacroSpec

from service.ingestion.readers.converter import Writer, convert
from service.ingestion.readers.markdown import LINE_BREAK, Converted
from service.ingestion.readers.rows import listed
from service.ingestion.readers.scripts import LOWERED, RAISED, STRUCK, spelled

_COMMENT = re.compile(r"(?<!\\)%.*+")
_INCLUDED = re.compile(r"\\(?:input|include|subfile|lstinputlisting|verbatiminput)\s*+\{([^{}]++)\}")
_DEFINED = re.compile(r"\\(?:(?:re)?newcommand|providecommand|def|let)\*?\s*+\{?\\([a-zA-Z]++)")
_SWITCHED_OFF = re.compile(r"(?m)^[ \t]*+\\iffalse\b(?:[^\\]++|\\(?!if|else|fi\b))*+\\fi\b")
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
    "multirow": ("", ""),
}
_WITH_UNIT = {"SI": "[{{", "qty": "[{{", "si": "[{", "unit": "[{"}
_ARGUMENTS = dict.fromkeys(_AROUND, "[{") | _WITH_UNIT | {"multicolumn": "{{{", "multirow": "[{{{", "href": "{{"}
_MOST_COLUMNS = 100
_SPACE = "{} "  # a bare one would count as the end of a command before it

_SYNTAX = latexwalker.get_default_latex_context_db()
_SYNTAX.add_context_category("own", [MacroSpec(*spec) for spec in _ARGUMENTS.items()], prepend=True)
_TEXTS = latex2text.get_default_latex_context_db()
_MORE_SYMBOLS = {
    **{"pounds": "£", "euro": "€", "S": "§", "P": "¶", "copyright": "©", "checkmark": "✓", "slash": "/"},
    **{"textless": "<", "textgreater": ">", "textminus": "-", "textapprox": "≈", "textasciitilde": "\u223c"},
    **{"textdollar": "\\$", "textunderscore": "\\_", "textbar": "|", "LaTeX": "LaTeX", "TeX": "TeX"},
    **{"newline": LINE_BREAK, "linebreak": LINE_BREAK},
    **dict.fromkeys(("quad", "qquad", "hfill", " ", ";", "\n"), _SPACE),
}


def read_latex(text: str, warnings: list[str]) -> Converted:
    included = _INCLUDED.findall(_COMMENT.sub("", text))
    if included:
        warnings.append(f"the files that it includes are no part of its document: {listed(included)}")
    source = _Source(_SWITCHED_OFF.sub("", text)).written_out()
    if not source.strip():
        return Converted("")
    # With a time limit, a busy machine would store another text.
    document = convert(source.encode(), "latex", LatexDocumentBackend, LatexBackendOptions(parse_timeout=None))
    return Converted(spelled(Writer(document).text(document.body)))


class _Source:
    def __init__(self, text: str) -> None:
        self._text = text
        self._defined = set(_DEFINED.findall(text))

    def written_out(self) -> str:
        nodes, *_ = latexwalker.LatexWalker(self._text, _SYNTAX, tolerant_parsing=True).get_latex_nodes()
        return "".join(self._run(0, len(self._text), nodes, is_in_table=False))

    def _run(self, start: int, end: int, nodes: Iterable[Any], is_in_table: bool) -> Iterator[str]:
        for node in filter(None, nodes):
            yield self._text[start : node.pos]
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
        if macro and macro not in self._defined:
            written = self._macro(macro, arguments)
            if written:
                return written
        is_in_table = is_in_table or bool(_TABLE.fullmatch(environment))
        children = [*arguments, *getattr(node, "nodelist", ())]
        return "".join(self._run(node.pos, node.pos + node.len, children, is_in_table))

    def _macro(self, name: str, arguments: list[Any]) -> str | None:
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
        if name in _WITH_UNIT:
            quantity = " ".join(argument.latex_verbatim().strip("{}") for argument in arguments[1:])
            return " ".join(_UNIT_PREFIX.sub(r" \1", quantity).replace("\\%", " percent").replace("\\", " ").split())
        if name == "multicolumn":
            count = arguments[0].latex_verbatim().strip("{ }")
            if count.isdecimal():
                cell = self._node(arguments[-1], is_in_table=True)
                return " & ".join([cell] * min(int(count), _MOST_COLUMNS))
        return None
