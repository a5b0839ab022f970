"""Measured load and compute rates, from which `mode: auto` predicts how long each way to the first token takes."""

import random
import time
from dataclasses import dataclass

from blender.kvcache.block_table import BlockTable
from blender.models.model import Model
from blender.profile import Profile
from blender.runner import extend
from blender.settings import BlendPlan
from blender.work import finish

_TRIAL_ROWS = 96
_GPU_TRIAL_ROWS = 2048
_STEADY_SECONDS = 0.5  # a trial that takes so long is little disturbed, and needs no second run
_NEWEST_WEIGHT = 0.3
_DECODE_KEY_COST = 4  # times a prefill's, in which many rows share the reading of a key
_DEVIATION_LAYERS = 1.2  # that selector takes all tokens through the first layer, and into the second
_LEAST_TIMED_BYTES = 1 << 20


@dataclass
class Rates:
    pass_seconds: float
    """What a pass through the layers takes however few its rows."""
    row_seconds: float
    """What each row adds in the linear layers."""
    key_share: float
    """The cost of attending to one key, as a share of a row's linear layers."""
    disk_bytes_per_second: float

    def compute_seconds(self, rows: float, mean_position: float) -> float:
        """At the exact arithmetic's rate. Taking no credit for int8 errs towards exact prefill."""
        return self.pass_seconds + self.row_seconds * rows * (1 + self.key_share * mean_position)

    @property
    def shared_rows(self) -> int:
        """Prompts share a pass up to so many rows. With more, each would wait longer than it does for its own turn."""
        return round(2 * self.pass_seconds / self.row_seconds)

    def draft_cost(self, batch: int, position: int) -> float:
        """What a drafted row adds to a decode step of so many sequences, over what each of their tokens costs."""
        row = self.row_seconds * (1 + _DECODE_KEY_COST * self.key_share * position)
        return row / (row + self.pass_seconds / batch)

    def observe_compute(self, rows: int, mean_position: float, seconds: float) -> None:
        """Moves `row_seconds` towards what an exact prefill took, unless that was too short to tell."""
        if rows >= _TRIAL_ROWS:
            overrun = seconds / self.compute_seconds(rows, mean_position) - 1
            self.row_seconds *= 1 + _NEWEST_WEIGHT * overrun

    def observe_load(self, size: int, seconds: float) -> None:
        """Averages the time per byte, so that one slow read counts for more than one from the page cache."""
        if size >= _LEAST_TIMED_BYTES:
            seconds_per_byte = (1 - _NEWEST_WEIGHT) / self.disk_bytes_per_second + _NEWEST_WEIGHT * seconds / size
            self.disk_bytes_per_second = 1 / seconds_per_byte


@dataclass(frozen=True)
class PromptSize:
    """A request's size in tokens, and the bytes of its KV that are not in memory."""

    prompt: int
    prefix: int
    stored: int
    """In segments and in moved history."""
    question: int
    disk_bytes: int
    layers: int
    history: int = 0
    """The stored tokens that were computed in their conversation. The profile's ratio is not for them."""


def exact_seconds(size: PromptSize, rates: Rates) -> float:
    """The predicted time of exact prefill behind the prefix."""
    return rates.compute_seconds(size.prompt - size.prefix, (size.prompt + size.prefix) / 2)


def blend_seconds(plan: BlendPlan, size: PromptSize, profile: Profile, rates: Rates) -> float:
    """The predicted time of a blend. Later layers load while earlier ones compute, so the slower of the two counts."""
    load = size.disk_bytes / rates.disk_bytes_per_second
    rows = size.prompt - size.prefix - size.stored + plan.ratio * size.stored
    # The chosen tokens may all lie late in the prompt, where attention costs most.
    blend = rates.compute_seconds(rows, size.prompt - rows / 2)
    # A probe's scoring goes over the keys a second time.
    probe = rates.compute_seconds(size.question, 2 * size.prompt) if plan.ratio else 0
    # The blend can start only when the probe has loaded and run its share of the layers.
    probe_in_all_layers = max(load, probe)
    match plan.selector:
        case "full-view":
            scoring = min(1, (profile.probe_layers or size.layers) / size.layers) * probe_in_all_layers
        case "digest":
            scoring = (max(profile.scoring_layers) + 1) / size.layers * probe_in_all_layers
        case "deviation":
            scoring = _DEVIATION_LAYERS * exact_seconds(size, rates) / size.layers
        case "leading":
            scoring = 0
    return max(load, scoring + blend)


def measure_rates(model: Model, disk_bytes_per_second: float) -> Rates:
    """Times a few small passes, which also warms the model up. Their tokens vary, so as to meet all experts."""

    def seconds(rows: int) -> float:
        cache = BlockTable.alone(model, rows)
        started = time.perf_counter()
        finish(extend(cache, random.Random(0).choices(range(len(model.embedding)), k=rows), 0))
        return time.perf_counter() - started

    geometry = model.geometry
    on_cpu = model.kernels.device.type == "cpu"
    rows = min(_TRIAL_ROWS if on_cpu else _GPU_TRIAL_ROWS, geometry.max_model_len)
    one_row = min(seconds(1) for _ in range(3))
    many_rows = seconds(rows)
    if many_rows < _STEADY_SECONDS or not on_cpu:  # a GPU's first pass compiles kernels
        many_rows = min(many_rows, seconds(rows))
    width = sum(geometry.specs[layer].width for layer in geometry.attending) / geometry.layers
    return Rates(
        pass_seconds=one_row,
        row_seconds=max(many_rows - one_row, many_rows / 10) / rows,
        key_share=2 * geometry.heads * width / geometry.layer_weights,
        disk_bytes_per_second=disk_bytes_per_second,
    )
