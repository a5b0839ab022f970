"""What a page's own CSS does to its text: hides, raises, lowers or strikes it, or sets it on a line of its own."""

import re
from xml.etree.ElementTree import Element

from service.ingestion.readers.scripts import LOWERED, RAISED, STRUCK

Style = dict[str, str]

_DECLARED = re.compile(r"(?<![\w-])(display|visibility|vertical-align|text-decoration)(?:-line)?\s*:\s*([^;!]*)")
_SIMPLE = re.compile(r"\w*[.#][\w-]+")
_NAMES = re.compile(r"[.#](?:[\w-]|\\.)+")


def _declarations(text: str) -> Style:
    return {name: value.strip() for name, value in _DECLARED.findall(text.lower())}


def is_hidden(style: Style) -> bool:
    return style.get("display") == "none" or style.get("visibility") in ("hidden", "collapse")


def marks_of(style: Style) -> str | None:
    if "line-through" in style.get("text-decoration", ""):
        return STRUCK
    return {"super": RAISED, "sub": LOWERED}.get(style.get("vertical-align", ""))


class StyleSheet:
    """Only rules for one class or id apply. What any other rule may show, such as a tab, is not hidden by those."""

    def __init__(self, text: str) -> None:
        self._rules: dict[str, Style] = {}
        self._shown: set[str] = set()
        """The classes and ids that some other rule may show."""
        opened: list[str] = []
        for part, brace in re.findall(r"([^{}]*+)([{}]|$)", re.sub(r"(?s)/\*.*?(\*/|$)", "", text)):
            if brace == "{":
                opened.append(part.rpartition(";")[2])
            elif opened:
                selectors = opened.pop()
                style = _declarations(part)
                if style:
                    for selector in selectors.split(","):
                        self._add(selector.strip(), style, is_nested=bool(opened))

    def _add(self, selector: str, style: Style, *, is_nested: bool) -> None:
        if not is_nested and _SIMPLE.fullmatch(selector):
            self._rules[selector] = self._rules.get(selector, {}) | style
        elif style.keys() & {"display", "visibility"} and not is_hidden(style):
            subject = selector.rpartition(" ")[2]
            self._shown.update(name.replace("\\", "") for name in _NAMES.findall(subject))

    def style_of(self, node: Element) -> Style:
        names = [*(f".{name}" for name in node.get("class", "").split()), f"#{node.get('id')}"]
        rules = [self._rules[tag + name] for name in names for tag in ("", node.tag) if tag + name in self._rules]
        may_hide = self._shown.isdisjoint(names)
        style = Style()
        for rule in sorted(rules, key=is_hidden):
            if may_hide or not is_hidden(rule):
                style |= rule
        return style | _declarations(node.get("style", ""))
