"""What a chat template's text shows of how its model thinks and calls tools."""

from typing import Literal, NamedTuple

CallForm = Literal["hermes", "qwen-xml", "gemma", "harmony", "llama", "mistral-list", "mistral"]


class ThinkTags(NamedTuple):
    opening: str
    closing: str
    label: str = ""
    """Plain text that follows the opening tag."""


CALL_TAGS = ("<tool_call>", "</tool_call>")
GEMMA_TAGS = ("<|tool_call>", "<tool_call|>", '<|"|>')
HARMONY_TAGS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>")
THINK_TAGS = ThinkTags("<think>", "</think>")
PYTHON_TAG = "<|python_tag|>"
MISTRAL_TAGS = ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]")
_OTHER_THINK_TAGS = (ThinkTags("[THINK]", "[/THINK]"), ThinkTags("<|channel>", "<channel|>", "thought"))

TAGS_OF: dict[CallForm, tuple[str, ...]] = {
    "hermes": CALL_TAGS,
    "qwen-xml": CALL_TAGS,
    "gemma": GEMMA_TAGS,
    "harmony": HARMONY_TAGS,
    "llama": (PYTHON_TAG,),
    "mistral-list": MISTRAL_TAGS,
    "mistral": MISTRAL_TAGS,
}


def think_tags(template: str) -> ThinkTags:
    return next((tags for tags in _OTHER_THINK_TAGS if tags.closing in template), THINK_TAGS)


def call_form(template: str) -> CallForm | None:
    """None if it takes no tools, or asks for calls in a form that is not known."""
    if all(tag in template for tag in ("<|channel|>", "<|message|>", "<|call|>")):
        return "harmony"
    if "tools" not in template or "<arg_key>" in template:
        return None
    if "<function=" in template:
        return "qwen-xml" if CALL_TAGS[0] in template and "<parameter=" in template else None
    if CALL_TAGS[0] in template:
        return "hermes"
    if all(tag in template for tag in GEMMA_TAGS):
        return "gemma"
    if MISTRAL_TAGS[0] in template:
        return "mistral" if MISTRAL_TAGS[2] in template else "mistral-list"
    return "llama" if "ipython" in template and '"parameters"' in template else None
