"""Mends the pattern by which some of Mistral's tokenizer files cut text into words."""

from typing import Any

from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS


def mend_word_pattern(definition: dict[str, Any]) -> None:
    """Mistral Small 3.1's file has Llama 3's pattern, where the model was trained with Tekken's.

    transformers' `fix_mistral_regex` goes by the hub's tags or the model's type. So it differs with and without a
    network, and would also change a Mistral with another vocabulary. This goes by the vocabulary.
    Stored KV is addressed by its tokens, so a passage whose tokens change is a miss, and no other.
    """
    added = {token["content"]: token["id"] for token in definition["added_tokens"]}
    if added.get("[INST]") != 3 or added.get("<SPECIAL_999>") != 999:
        return
    for step in (definition["pre_tokenizer"] or {}).get("pretokenizers", ()):
        if step["type"] == "Split" and r"\p{L}+" in step["pattern"].get("Regex", ""):
            step["pattern"]["Regex"] = GGUF_PRE_TOKENIZER_SPLITS["tekken"]
