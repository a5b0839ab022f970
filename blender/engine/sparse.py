"""Sparse decoding, after HATA: a step attends to the blocks whose keys hash nearest to its query."""

import math
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from blender.errors import ModelError
from blender.kernels.interface import KERNEL_BLOCK, BlockSearch
from blender.kvcache.block_table import BlockTable
from blender.kvcache.pool import Codes
from blender.models.model import Model
from blender.profile import SparseSettings


class Sparsity:
    """A profile's settings, worked out for a model. A layer with a sliding window is always dense."""

    def __init__(self, model: Model, settings: SparseSettings) -> None:
        self._model = model
        self.settings = settings
        self.shares: dict[int, float] = {}
        """For each layer that chooses blocks, the share of the tokens that it attends to."""
        self.reusing: set[int] = set()
        """The layers that take the last such layer's choice."""
        for layer, attention in model.attending.items():
            policy = "dense" if attention.spec.sliding_window else settings.layers.get(layer, settings.share)
            if isinstance(policy, float):
                self.shares[layer] = policy
            elif policy == "reuse":
                if not self.shares:
                    raise ModelError(f"The profile has layer {layer} reuse a choice that no earlier layer makes.")
                self.reusing.add(layer)
        self.matrix = _matrix(model, settings).contiguous().to(model.kernels.device)
        self.codes = Codes(layers=tuple(self.shares), bytes=self.matrix.shape[1] // 8)

    def catch_up(self, cache: BlockTable, tokens: int) -> None:
        """Hashes the keys that the cache has no codes for. They are rotated already, so codes fit their positions."""
        if cache.coded >= tokens:
            return
        pool = cache.pool
        slots = cache.slot_mapping(torch.arange(cache.coded, tokens)).slots
        for layer in self.shares:
            group, _ = pool.config.layer_to_group[layer]
            self._model.kernels.hash_keys(pool.pages[layer], slots[group], self.matrix, pool.codes[layer])
        cache.coded = tokens

    def searches(self, lengths: Sequence[int], sparse: Sequence[bool]) -> dict[int, BlockSearch]:
        """By layer. A row that is not sparse takes all its blocks, so its codes do not matter."""
        settings = self.settings

        def count_blocks(tokens: int, share: float, is_sparse: bool) -> int:
            blocks = math.ceil(tokens / KERNEL_BLOCK)
            if not is_sparse:
                return blocks
            wanted = math.ceil(min(share * tokens, settings.max_tokens or tokens) / KERNEL_BLOCK)
            return min(blocks, max(wanted, settings.first_blocks + settings.last_blocks))

        def search(share: float) -> BlockSearch:
            counts = [count_blocks(tokens, share, is_sparse) for tokens, is_sparse in zip(lengths, sparse, strict=True)]
            return BlockSearch(
                counts=torch.tensor(counts, device=self.matrix.device),
                most=max(counts),
                first_blocks=settings.first_blocks,
                last_blocks=settings.last_blocks,
                reduction=settings.reduction,
            )

        by_share = {share: search(share) for share in set(self.shares.values())}
        return {layer: by_share[share] for layer, share in self.shares.items()}


def _matrix(model: Model, settings: SparseSettings) -> Tensor:
    """The hash's projection: [width, bits]. Under MLA the latent and the rotary key each get that many bits."""
    layers = list(model.attending.values())
    layer = next((layer for layer in layers if not layer.spec.sliding_window), layers[0])
    spec = layer.spec
    latent = layer.scoring.value_width
    widths = [latent, spec.width - latent] if spec.planes == 1 else [spec.width]
    if settings.matrix is None:
        chance = torch.Generator().manual_seed(settings.seed)

        def stacked(width: int) -> Tensor:
            squares = torch.randn(math.ceil(settings.bits / width), width, width, generator=chance)
            return torch.cat(torch.linalg.qr(squares).Q.unbind(), dim=1)[:, : settings.bits]

        return cast(Tensor, torch.block_diag(*map(stacked, widths)))
    if [len(row) for row in settings.matrix] != [settings.bits] * spec.width:
        raise ModelError(f"The profile's sparse matrix must have {spec.width} rows of {settings.bits} numbers.")
    return cast(Tensor, torch.block_diag(*torch.tensor(settings.matrix).split(widths)))
