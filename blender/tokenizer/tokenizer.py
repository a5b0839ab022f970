"""The model's tokenizer and chat template."""

import bisect
import inspect
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import tokenizers
import transformers
from transformers.convert_slow_tokenizer import bytes_to_unicode

from blender.errors import ModelError, loading
from blender.gguf.file import GgufFile, open_gguf
from blender.hub import go_offline_if_unreachable
from blender.tokenizer.detokenizer import Detokenizer
from blender.tokenizer.gguf_tokenizer import read_tokenizer
from blender.tokenizer.probing import thinking_habits, tool_habits
from blender.tokenizer.samples import Sampler
from blender.tokenizer.tekken import mend_word_pattern
from blender.tokenizer.template_habits import CALL_TAGS, think_tags

_PART_CHARACTERS, _OVERLAP = 1 << 18, 1024


@dataclass(frozen=True)
class Encoding:
    """Token ids, and the range of characters that each came from."""

    ids: list[int]
    ranges: list[tuple[int, int]]


def _read_pretrained(name: str) -> Any:
    """The flag keeps transformers from warning of what `mend_word_pattern` mends."""
    return transformers.AutoTokenizer.from_pretrained(name, fix_mistral_regex=False)


def _undated(template: str) -> str:
    some_day = "{% macro strftime_now(format) %}15 January 2025{% endmacro %}"
    return some_day + template if "strftime_now" in template else template


class Tokenizer:
    """Safe to use from several threads.

    A control token is a special one, or an added one that the chat template writes, such as Qwen's <tool_call>.
    """

    def __init__(self, name: str, file: GgufFile | None = None, chat_template: str | None = None) -> None:
        """`file` is for a GGUF file that is open already."""
        go_offline_if_unreachable(name)
        with loading(name):
            file = file or open_gguf(name)
            self._source = read_tokenizer(file) if file else _read_pretrained(name)
            definition = json.loads(self._source.backend_tokenizer.to_str())
        mend_word_pattern(definition)
        self._source.chat_template = chat_template or self._source.chat_template
        if not self._source.chat_template:
            raise ModelError(f"The model {name!r} has no chat template. Give one with --chat-template.")
        template = str(self._source.get_chat_template(tools=[]))
        self.template_words = frozenset(re.findall(r"\w+", template))
        options = inspect.signature(self._source.apply_chat_template).parameters.keys() - {"documents"}
        self.reserved_variables = {*options, *self._source.special_tokens_map, "messages", "conversations", "self"}
        """Those that `render` sets, or that transformers would take for its own options."""

        added = definition["added_tokens"]
        self.added: dict[str, int] = {token["content"]: token["id"] for token in added}
        self.think_tags = opening, closing, _ = think_tags(template)
        self._added, spoken = set(self.added.values()), (*CALL_TAGS, opening, closing)
        self._unspoken = {token["id"] for token in added if token["special"] and token["content"] not in spoken}
        for token in added:
            token["special"] |= bool(re.fullmatch(r"<.+>|\[.+\]", token["content"])) and token["content"] in template
        controls = [token["content"] for token in added if token["special"]]
        self.control_pattern = re.compile("|".join(map(re.escape, sorted(controls, key=len, reverse=True))) or "(?!)")
        self._marked, self._plain = (tokenizers.Tokenizer.from_str(json.dumps(definition)) for _ in range(2))
        for backend in (self._marked, self._plain):
            backend.no_truncation()
            backend.no_padding()
        self._plain.encode_special_tokens = True

        self.size: int = self._marked.get_vocab_size()
        self.end_token: int | None = self._source.eos_token_id
        sample = self._marked.encode("a")
        self.start_tokens: list[int] = sample.ids[: sample.special_tokens_mask.index(0)] if sample.ids else []
        """What the tokenizer puts before a text that has no chat template."""
        # llama.cpp adds it to a chat too, so a GGUF file's template may count on that.
        self._opening = "".join(map(self.piece, self.start_tokens)) if file else ""
        is_added = self._opening not in template and "bos_token" not in template
        self.has_unusual_start = file is not None and (is_added or not str(self._source.eos_token).isascii())
        """Whether it is a GGUF file's whose template lacks the start token, or whose control tokens are not ASCII."""
        byte_level = "ByteLevel" in json.dumps(definition["decoder"])
        self._bytes = {character: byte for byte, character in bytes_to_unicode().items()} if byte_level else None

        sampler = Sampler(partial(self._apply_template, chat_template=_undated(template)), template)
        self.tool_habits = tool_habits(sampler, self.added)
        self.thinking_habits = thinking_habits(sampler, self.tool_habits.variable)
        self.call_form = self.tool_habits.form
        self.has_thinking_switch = self.thinking_habits.switch is not None
        self.may_think = self.has_thinking_switch or closing in template or closing in self.added

    def definition(self) -> str:
        """As in a tokenizer.json."""
        return str(self._marked.to_str())

    def vocabulary(self) -> dict[str, int]:
        return dict(self._marked.get_vocab())

    def encode(self, text: str, *, controls: bool = False) -> Encoding:
        """A control token's spelling is ordinary text unless `controls` is set."""
        backend = self._marked if controls else self._plain
        (encoding,) = backend.encode_batch([text], add_special_tokens=False)  # unlike `encode`, it releases the GIL
        return Encoding(encoding.ids, encoding.offsets)

    def count(self, text: str) -> int:
        return len(self.encode(text).ids)

    def encode_in_parts(self, text: str, *, controls: bool = False) -> Iterator[Encoding]:
        """For a long text, as tokenising takes hundreds of bytes for each token. Parts overlap, and join at a token."""
        start = 0
        while start < len(text):
            end = start + _PART_CHARACTERS
            for low in (max(0, start - _OVERLAP), start):
                part = self.encode(text[low : end + _OVERLAP], controls=controls)
                starts = [low + at for at, _ in part.ranges]
                if low == start or start in starts:
                    break
            first = bisect.bisect_left(starts, start)
            last = len(starts) if end + _OVERLAP >= len(text) else bisect.bisect_left(starts, end)
            yield Encoding(part.ids[first:last], [(low + a, low + b) for a, b in part.ranges[first:last]])
            start = starts[last] if last < len(starts) else end + _OVERLAP

    def decode(self, ids: Sequence[int], *, controls: bool = False) -> str:
        """Unless `controls` is set, it leaves out special tokens other than the tags of calls and thinking."""
        spoken = [token for token in ids if controls or token not in self._unspoken]
        return str(self._marked.decode(spoken, skip_special_tokens=False))

    def detokenizer(self, before: Sequence[int] = (), tags: Sequence[str] = ()) -> Detokenizer:
        """As `decode`, a token at a time. `before` has the last tokens of a text that they continue.

        It spells out these further `tags`.
        """
        return Detokenizer(self._marked, self._unspoken.difference(map(self.added.get, tags)), before)

    def piece(self, token: int) -> str:
        """As the vocabulary writes it."""
        return self._marked.id_to_token(token) or ""

    def spelling(self, token: int) -> bytes:
        """A token's bytes in mid-text. They may be a part of a character."""
        piece = self.piece(token)
        if token in self._added:
            return piece.encode()
        if self._bytes:
            return b"".join(bytes([self._bytes[c]]) if c in self._bytes else c.encode() for c in piece)
        if re.fullmatch("<0x[0-9A-F]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        return piece.replace("\u2581", " ").encode()

    def render(
        self, messages: Sequence[Mapping[str, Any]], tools: Sequence[Mapping[str, Any]] = (), **variables: Any
    ) -> str:
        """The chat template's text, up to where the assistant's answer starts."""
        if tools:
            variables = {self.tool_habits.variable or "tools": list(tools)} | variables
        return self._apply_template(messages, **variables)

    def _apply_template(self, messages: Sequence[Mapping[str, Any]], **variables: Any) -> str:
        conversation = [dict(message) for message in messages]
        variables = {"add_generation_prompt": True} | variables
        text = str(self._source.apply_chat_template(conversation, tokenize=False, **variables))
        return self._opening + text.removeprefix(self._opening)

    def render_undated(self, messages: Sequence[Mapping[str, Any]]) -> str:
        """The same on every day, even if the template asks for today's date."""
        return self.render(messages, chat_template=_undated(self._source.get_chat_template()))
