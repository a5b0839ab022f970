"""Gets a matrix into the form that --quantization asks for: from the cache, or else by rounding it."""

import logging
import time

from torch import Tensor

from blender.countdown import Countdown
from blender.forms import Form
from blender.kernels.blocks import Blocks
from blender.loading.quantized_cache import QuantizedCache
from blender.loading.quantizer import quantize

_REPORT_SECONDS = 5

log = logging.getLogger(__name__)


class Rounder:
    """For one checkpoint, whose matrices have so many `weights` in all. It logs how far the rounding has come."""

    def __init__(self, weights: int) -> None:
        self.cache: QuantizedCache | None = None
        self._countdown = Countdown(weights, _REPORT_SECONDS)

    @property
    def only_reads(self) -> bool:
        """Whether it has a cache, and has found every matrix there so far."""
        return self.cache is not None and self._countdown.done == 0

    def rounded(self, name: str, matrix: Tensor, form: Form) -> Blocks:
        kept = self.cache.get(name, form, matrix.shape[1]) if self.cache else None
        if kept is not None:
            self._countdown.skip(matrix.numel())
            return kept
        started = time.monotonic()
        blocks = quantize(matrix, form)
        if self.cache:
            self.cache.put(name, blocks)
        self._report(matrix.numel(), time.monotonic() - started)
        return blocks

    def _report(self, weights: int, seconds: float) -> None:
        countdown = self._countdown
        is_due = countdown.advance(weights, seconds)
        if is_due and not countdown.is_finished:
            percent = 100 * countdown.done / countdown.total
            log.info("Quantising the weights: %d%% done, about %d s left.", percent, countdown.seconds_left)
