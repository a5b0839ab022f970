"""Gives a model's matrices one at a time, in the form that is to be kept."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from blender.forms import Role, form_for
from blender.kernels.blocks import Matrix, widen
from blender.loading.mappings import Mappings
from blender.loading.rounding import Rounder
from blender.models.families import FAMILIES
from blender.settings import Quantization
from storage.allocator import release_freed_memory

_ROLES: dict[str, Role] = {"v_proj": "values", "qkv_proj": "values", "down_proj": "down", "output_linear": "down"}


class Weights:
    """`source` is transformers' model. Its parameters name the matrices, and here they also hold them."""

    def __init__(self, source: Any, quantization: Quantization | None = None) -> None:
        self.source = source
        self.quantization = quantization
        self.is_quantized = quantization is not None
        self.form: str = quantization or str(source.dtype).removeprefix("torch.")
        self.family = FAMILIES[source.config.model_type]
        self._names = {id(weight): name for name, weight in source.named_parameters() if self.is_matrix(name, weight)}
        self._mappings = Mappings(weight.data_ptr() for weight in source.parameters())
        self._ahead: dict[tuple[int, int | None], Matrix] = {}
        sizes = (weight.numel() for weight in source.parameters() if id(weight) in self._names)
        self.rounder = Rounder(sum(sizes))

    @property
    def has_tiled_heads(self) -> bool:
        return False

    def is_matrix(self, name: str, weight: Tensor) -> bool:
        return weight.ndim > 1 and not name.endswith(self.family.unquantized)

    def named(self) -> list[tuple[str, Tensor]]:
        """The source's parameters, and those of its buffers that a checkpoint has."""
        saved = self.source.state_dict().keys()
        return [*self.source.named_parameters(), *(item for item in self.source.named_buffers() if item[0] in saved)]

    def saved(self) -> list[tuple[str, Tensor]]:
        """What the checkpoint holds."""
        return self.named()

    def _read(self, name: str, weight: Tensor, expert: int | None) -> Matrix:
        found = weight if expert is None else weight[expert]
        return found.mT.contiguous() if name.endswith(self.family.transposed) else found

    def matrix(self, weight: Tensor, expert: int | None = None) -> Matrix:
        """Of one of the source's parameters. It may be a view of the checkpoint, so whoever keeps it copies it."""
        if (id(weight), expert) in self._ahead:
            return self._ahead.pop((id(weight), expert))
        name = self._names[id(weight)]
        found = self._read(name, weight, expert)
        if not self.quantization or not isinstance(found, Tensor) or name.endswith(self.family.tables):
            return found
        layers = len(self.source.get_decoder().layers)
        form = form_for(self.quantization, self._role(name, weight), found.shape[1], _layer_of(name), layers)
        return self.rounder.rounded(name if expert is None else f"{name}.{expert}", found, form)

    def _role(self, name: str, weight: Tensor) -> Role:
        if weight is self.source.lm_head.weight:
            return "head"
        module = name.removesuffix(".weight").split(".")[-1]
        return _ROLES.get(module, "other")

    def ahead(self, weight: Tensor, expert: int | None = None) -> Matrix:
        """As `matrix`, whose next call for it then need not quantise it again."""
        found = self.matrix(weight, expert)
        if self.quantization:
            self._ahead[id(weight), expert] = found
        return found

    def release(self) -> None:
        """Gives back the checkpoint's pages that have been read, and the holes that converting leaves in the heap."""
        self._mappings.release()
        # Reading leaves next to no holes, and its buffers would have to be faulted in again for each layer.
        if not self.rounder.only_reads:
            release_freed_memory()

    @contextmanager
    def in_source(self, layers: Any) -> Iterator[None]:
        """Meanwhile, each module of these layers computes on the matrices as they are kept, widened for that call."""

        def swap(module: Any, own: dict[str, Tensor]) -> None:
            def put_in(*_: object) -> None:
                module._parameters |= {name: self._widened(weight) for name, weight in own.items()}

            def put_back(*_: object) -> None:
                module._parameters |= own
                self.release()

            hooks.enter_context(module.register_forward_pre_hook(put_in))
            hooks.enter_context(module.register_forward_hook(put_back, always_call=True))

        with ExitStack() as hooks:
            for module in layers.modules():
                own = {name: one for name, one in module.named_parameters(recurse=False) if id(one) in self._names}
                if own:
                    swap(module, own)
            yield

    def _widened(self, weight: Tensor) -> Tensor:
        if not (self.quantization or weight.is_meta):
            return weight
        wide = torch.empty_like(weight, device="cpu" if weight.is_meta else None)
        is_transposed = self._names[id(weight)].endswith(self.family.transposed)
        by_expert = enumerate(wide) if weight.ndim == 3 else [(None, wide)]
        for expert, rows in by_expert:
            target = rows.mT if is_transposed else rows
            target.copy_(widen(self.ahead(weight, expert)))
        return wide


def _layer_of(name: str) -> int:
    """0 for a weight outside the layers."""
    found = re.search(r"layers\.(\d+)", name)
    return int(found[1]) if found else 0
