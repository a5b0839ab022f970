"""Ministral 3, whose queries grow with their position, and the text of Mistral's models that also see images."""

from dataclasses import replace
from functools import cached_property
from typing import Any, cast

import torch

from blender.kernels.interface import Rotation
from blender.models.families.mistral import Mistral
from blender.models.layers import DecoderLayer
from blender.models.model import Geometry
from blender.specs import CacheSpec


class Ministral3(Mistral):
    model_types = ("ministral3", "mistral3")

    @classmethod
    def unsupported(cls, config: Any) -> list[str]:
        if config.model_type not in ("ministral3", "mistral"):
            return [f"the text model {config.model_type!r}"]
        return super().unsupported(config)

    @classmethod
    def geometry(cls, decoder: Any) -> Geometry:
        return replace(super().geometry(decoder), scaled_from=_scaled_from(decoder.config))

    def layer(self, layer: Any, spec: CacheSpec) -> DecoderLayer:
        plain = cast(DecoderLayer, super().layer(layer, spec))
        return replace(plain, query_rotation=self._query_rotation)

    @cached_property
    def _query_rotation(self) -> Rotation | None:
        """The growth is in the queries' tables, so stored keys stay free of position."""
        step = _scaled_from(self.config)
        tables = self.rotary_tables()
        if step is None or len(tables.cos) <= step:
            return None
        steps = torch.arange(len(tables.cos), device=tables.cos.device) // step
        growth = 1 + self.config.rope_parameters["llama_4_scaling_beta"] * steps.log1p()[:, None]
        return Rotation(tables.cos * growth, tables.sin * growth)


def _scaled_from(config: Any) -> int | None:
    return config.rope_parameters["original_max_position_embeddings"] if config.model_type == "ministral3" else None
