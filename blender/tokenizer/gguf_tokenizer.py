"""The tokenizer and chat template in a GGUF file."""

import json
import logging
import re
from typing import Any

import transformers
from gguf import TokenType
from tokenizers import Tokenizer, pre_tokenizers
from transformers.integrations.gguf import convert_gguf_tokenizer, get_gguf_tokenizer
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS

from blender.gguf.dialects import lacks_pre_tokenizer, usual_vocabulary
from blender.gguf.file import GgufFile

_WITH_START_TOKEN = ("llama3", "llama-v3", "llama-bpe", "falcon3", "pixtral", "tekken")  # unless the file says not
_WHOLE_WORDS_FIRST = (*_WITH_START_TOKEN, "smaug-bpe")
_SINGLE_DIGITS = ("smollm", "refact")
_UNSTRIPPED_IN_PHI3 = ("<unk>", "<s>", "<|endoftext|>")

log = logging.getLogger(__name__)


def read_tokenizer(file: GgufFile) -> Any:
    architecture, vocabulary, config = get_gguf_tokenizer(str(file.paths[0]))
    vocabulary = usual_vocabulary(vocabulary, file.values, file.tensors)
    if lacks_pre_tokenizer(vocabulary):
        log.warning(
            "%s does not name its pre-tokenizer (tokenizer.ggml.pre), so text is split as for GPT-2. "
            "If the model was trained on another splitting, it will answer worse: take a newer file.",
            file.paths[0].name,
        )
    splitting = vocabulary.get("pre_tokenizer_type") or "default"
    if splitting not in ("default", "gpt-2", "granite-docling", *_SINGLE_DIGITS, *GGUF_PRE_TOKENIZER_SPLITS):
        raise file.refusal(f"its pre-tokenizer {splitting!r} is not supported. Use the model's 16-bit checkpoint")
    definition = json.loads(convert_gguf_tokenizer(architecture, vocabulary)[0].to_str())
    # transformers adds its classes' usual special tokens, even those that the model has no embedding for.
    definition["added_tokens"] = [one for one in definition["added_tokens"] if one["id"] < len(vocabulary["tokens"])]
    if vocabulary.get("tokenizer_type") == "gpt2":
        _keep_whole(definition, vocabulary)
    spacing = definition["pre_tokenizer"] or {}
    if spacing.get("prepend_scheme") == "first":
        spacing["prepend_scheme"] = "always"  # llama.cpp puts a space after each control token too
    if re.search("phi-?3", str(file.values.get("general.name")), re.IGNORECASE):  # as llama.cpp knows it
        for token in definition["added_tokens"]:
            token["rstrip"] = token["content"] not in _UNSTRIPPED_IN_PHI3
    backend = Tokenizer.from_str(json.dumps(definition))
    if splitting in _SINGLE_DIGITS:
        digits = pre_tokenizers.Digits(individual_digits=True)
        backend.pre_tokenizer = pre_tokenizers.Sequence([digits, backend.pre_tokenizer])
    backend.model.ignore_merges = splitting in _WHOLE_WORDS_FIRST
    config.setdefault("add_bos_token", splitting in _WITH_START_TOKEN)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **config)


def _keep_whole(definition: dict[str, Any], vocabulary: dict[str, Any]) -> None:
    """transformers leaves out the added tokens that have characters outside the byte alphabet, as DeepSeek's do."""
    known, pieces = {token["id"] for token in definition["added_tokens"]}, definition["model"]["vocab"]
    respelled = {number: piece for piece, number in pieces.items()}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    for number, (text, kind) in enumerate(zip(vocabulary["tokens"], vocabulary.get("token_type") or (), strict=False)):
        if kind in (TokenType.CONTROL, TokenType.USER_DEFINED) and number not in known and number in respelled:
            pieces[text] = pieces.pop(respelled[number])
            token = {"id": number, "content": text, "special": kind == TokenType.CONTROL}
            definition["added_tokens"].append(token | flags)
