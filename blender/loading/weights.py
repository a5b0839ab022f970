"""Gives a model's matrices one at a time, in the form that is to be kept."""

import logging
import re
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from blender.forms import Form, Role, form_for
from blender.kernels.blocks import Blocks, Matrix, widen
from blender.loading.mappings import Mappings
from blender.loading.quantized_cache import QuantizedCache
from blender.loading.quantizer import quantize
from blender.models.families import FAMILIES
from blender.settings import Quantization
from storage.allocator import release_freed_memory

_ROLES: dict[str, Role] = {"v_proj": "values", "qkv_proj": "values", "down_proj": "down", "output_linear": "down"}
_REPORT_SECONDS = 5

log = logging.getLogger(__name__)


class _Progress:
    """Logs how far the rounding has come."""

    def __init__(self, weights: int) -> None:
        self._total = weights
        self._done = 0
        self._seconds = self._reported = 0.0

    def skip(self, weights: int) -> None:
        self._total -= weights

    def advance(self, weights: int, seconds: float) -> None:
        self._done += weights
        self._seconds += seconds
        if self._seconds - self._reported < _REPORT_SECONDS or self._done >= self._total:
            return
        self._reported = self._seconds
        left = self._seconds * (self._total - self._done) / self._done
        log.info("Quantising the weights: %d%% done, about %d s left.", 100 * self._done / self._total, left)


class Weights:
    """`source` is transformers' model. Its parameters name the matrices, and here they also hold them."""

    def __init__(self, source: Any, quantization: Quantization | None = None) -> None:
        self.source, self.quantization, self.is_quantized = source, quantization, quantization is not None
        self.form: str = quantization or str(source.dtype).removeprefix("torch.")
        self.family = FAMILIES[source.config.model_type]
        self._names = {id(weight): name for name, weight in source.named_parameters() if self.is_matrix(name, weight)}
        self._mappings = Mappings(weight.data_ptr() for weight in source.parameters())
        self._ahead: dict[tuple[int, int | None], Matrix] = {}
        self.cache: QuantizedCache | None = None
        self._is_from_cache = False  # of the latest matrix
        sizes = (weight.numel() for weight in source.parameters() if id(weight) in self._names)
        self._progress = _Progress(sum(sizes))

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
        if (found := self._ahead.pop((id(weight), expert), None)) is not None:
            return found
        found = self._read(name := self._names[id(weight)], weight, expert)
        if not self.quantization or not isinstance(found, Tensor) or name.endswith(self.family.tables):
            return found
        role: Role = _ROLES.get(name.removesuffix(".weight").split(".")[-1], "other")
        if weight is self.source.lm_head.weight:
            role = "head"
        layer = re.search(r"layers\.(\d+)", name)
        layers = len(self.source.get_decoder().layers)
        form = form_for(self.quantization, role, found.shape[1], int(layer[1]) if layer else 0, layers)
        return self._quantized(name if expert is None else f"{name}.{expert}", found, form)

    def _quantized(self, name: str, matrix: Tensor, form: Form) -> Blocks:
        kept = self.cache.get(name, form, matrix.shape[1]) if self.cache else None
        self._is_from_cache = kept is not None
        if kept is not None:
            self._progress.skip(matrix.numel())
            return kept
        started = time.monotonic()
        blocks = quantize(matrix, form)
        if self.cache:
            self.cache.put(name, blocks)
        self._progress.advance(matrix.numel(), time.monotonic() - started)
        return blocks

    def ahead(self, weight: Tensor, expert: int | None = None) -> Matrix:
        """As `matrix`, whose next call for it then need not quantise it again."""
        found = self.matrix(weight, expert)
        if self.quantization:
            self._ahead[id(weight), expert] = found
        return found

    def release(self) -> None:
        """Of the pages that have been read, and of the holes that packing leaves, which are too small to use again."""
        self._mappings.release()
        # Kept matrices leave few holes, and faulting the rest in again for each layer would double their time to load.
        if not self._is_from_cache:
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
                if own := {name: one for name, one in module.named_parameters(recurse=False) if id(one) in self._names}:
                    swap(module, own)
            yield

    def _widened(self, weight: Tensor) -> Tensor:
        if not (self.quantization or weight.is_meta):
            return weight
        wide = torch.empty_like(weight, device="cpu" if weight.is_meta else None)
        for expert, rows in enumerate(wide) if weight.ndim == 3 else [(None, wide)]:
            (rows.mT if self._names[id(weight)].endswith(self.family.transposed) else rows).copy_(
                widen(self.ahead(weight, expert))
            )
        return wide
