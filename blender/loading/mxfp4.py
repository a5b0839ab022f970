"""Experts in MXFP4, as gpt-oss comes. Off a GPU, transformers would widen all of them at once."""

from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers
from safetensors.torch import load_file
from torch import Tensor

from blender.errors import ModelError, loading
from blender.gguf.file import HELD_AS
from blender.kernels.blocks import Blocks, Matrix
from blender.loading.mappings import Mappings
from blender.loading.weights import Weights
from blender.settings import Quantization

_WEIGHT_FILES = "model*.safetensors"
# Twice each code's value, around the middle of five bits.
_LEVELS = torch.tensor([16 + sign * size for sign in (1, -1) for size in (0, 1, 2, 3, 4, 6, 8, 12)], dtype=torch.uint8)


def levels_and_units(codes: Tensor, exponents: Tensor) -> tuple[Tensor, Tensor]:
    """Of codes and their blocks' exponents, in the form that holds them."""
    return _LEVELS[codes.int()], (exponents.float() - 128).exp2().half()


class Mxfp4Weights(Weights):
    def __init__(self, name: str, config: Any, quantization: Quantization | None) -> None:
        with loading(name):
            folder = Path(name)
            if not folder.is_dir():
                folder = Path(huggingface_hub.snapshot_download(name, allow_patterns=["*.json", _WEIGHT_FILES]))
            self._saved = {key: one for file in folder.glob(_WEIGHT_FILES) for key, one in load_file(file).items()}
            with torch.device("meta"):
                source = transformers.AutoModelForCausalLM.from_config(config)
            source.load_state_dict(self._saved, strict=False, assign=True)
            if (folder / "generation_config.json").exists():
                source.generation_config = transformers.GenerationConfig.from_pretrained(folder)
        for own, weight in source.named_parameters():
            if weight.is_meta and not {f"{own}_blocks", f"{own}_scales"} <= self._saved.keys():
                raise ModelError(f"The model {name!r} cannot be loaded: its weight {own} is missing.")
        source.get_decoder().rotary_emb = type(source.get_decoder().rotary_emb)(config)
        super().__init__(source.to(source.lm_head.weight.dtype).requires_grad_(False).eval(), quantization)
        self.form = quantization or "MXFP4"
        self.is_quantized = True
        self._mappings = Mappings(tensor.data_ptr() for tensor in self._saved.values())

    def saved(self) -> list[tuple[str, Tensor]]:
        return list(self._saved.items())

    def _read(self, name: str, weight: Tensor, expert: int | None) -> Matrix:
        if not weight.is_meta:
            return super()._read(name, weight, expert)
        pairs, exponents = (self._saved[f"{name}_{part}"][expert] for part in ("blocks", "scales"))
        codes = torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(2)
        return Blocks(HELD_AS["MXFP4"], weight.shape[1], *levels_and_units(codes, exponents[..., None]))
