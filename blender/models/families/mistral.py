"""Mistral and Mixtral."""

from typing import Any

from blender.models.families.llama import Llama


class Mistral(Llama):
    model_types: tuple[str, ...] = ("mistral", "mixtral")

    @classmethod
    def sliding_window(cls, attention: Any) -> int | None:
        """All layers have the same."""
        return getattr(attention.config, "sliding_window", None)
