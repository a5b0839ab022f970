"""What a chat template's text shows of how its model thinks and calls tools."""

from typing import Literal

CallForm = Literal["hermes", "llama", "mistral-list", "mistral"]

CALL_TAGS = ("<tool_call>", "</tool_call>")
THINK_TAGS = ("<think>", "</think>")
PYTHON_TAG = "<|python_tag|>"
MISTRAL_TAGS = ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]")

TAGS_OF: dict[CallForm, tuple[str, ...]] = {
    "hermes": CALL_TAGS,
    "llama": (PYTHON_TAG,),
    "mistral-list": MISTRAL_TAGS,
    "mistral": MISTRAL_TAGS,
}


def call_form(template: str) -> CallForm | None:
    """None if it takes no tools, or asks for calls in a form that is not JSON."""
    if "tools" not in template or "<function=" in template or "<arg_key>" in template:
        return None
    if CALL_TAGS[0] in template:
        return "hermes"
    if MISTRAL_TAGS[0] in template:
        return "mistral" if MISTRAL_TAGS[2] in template else "mistral-list"
    return "llama" if "ipython" in template and '"parameters"' in template else None
