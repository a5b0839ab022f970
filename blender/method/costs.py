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


@dataclass
class Rates:
    pass_seconds: float
    """What a pass through the layers takes however few its rows."""
    row_seconds: float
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
        if rows >= _TRIAL_ROWS:
            self.row_seconds *= 1 + _NEWEST_WEIGHT * (seconds / self.compute_seconds(rows, mean_position) - 1)

    def observe_load(self, size: int, seconds: float) -> None:
        """Averages the time per byte, so that one slow read counts for more than one from the page cache."""
        if size >= 1 << 20:
            self.disk_bytes_per_second = 1 / (
                (1 - _NEWEST_WEIGHT) / self.disk_bytes_per_second + _NEWEST_WEIGHT * seconds / size
            )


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
    edges: int = 0
    """The stored tokens that any ratio above 0 recomputes."""
    history: int = 0
    """The stored tokens that were computed in their conversation. The profile's ratio is not for them."""


def blend_seconds(plan: BlendPlan, work: PromptSize, profile: Profile, rates: Rates) -> float:
    rows = work.prompt - work.prefix
    load = work.disk_bytes / rates.disk_bytes_per_second
    # Scoring goes over the keys a second time.
    probe = rates.compute_seconds(work.question, 2 * work.prompt) if plan.ratio else 0
    one_full_layer = rates.compute_seconds(rows, (work.prompt + work.prefix) / 2) / work.layers
    # The chosen tokens may all lie late in the prompt, where attention costs most.
    chosen = rows - work.stored + max(plan.ratio * work.stored, work.edges if plan.ratio else 0)
    blend = rates.compute_seconds(chosen, work.prompt - chosen / 2) + profile.full_layers * one_full_layer
    match plan.selector:
        case "full-view":  # the blend can start only when the probe has had its layers
            depth = min(1, (profile.probe_layers or work.layers) / work.layers)
            return max(depth * max(load, probe) + blend, load)
        case "digest":
            depth = (max(profile.scoring_layers) + 1) / work.layers
            return max(depth * max(load, probe) + blend, load)
        case "deviation":
            return max(load, 1.2 * one_full_layer + blend)
        case "leading":
            return max(load, blend)


def measure_rates(model: Model, disk_bytes_per_second: float) -> Rates:
    """Times a few small passes, which also warms the model up. Their tokens vary, so as to meet all experts."""

    def seconds(rows: int) -> float:
        cache, started = BlockTable.alone(model, rows), time.perf_counter()
        finish(extend(cache, random.Random(0).choices(range(len(model.embedding)), k=rows), 0))
        return time.perf_counter() - started

    geometry = model.geometry
    rows = min(_TRIAL_ROWS if model.kernels.device.type == "cpu" else _GPU_TRIAL_ROWS, geometry.max_model_len)
    one = min(seconds(1) for _ in range(3))
    many = seconds(rows)
    if many < _STEADY_SECONDS or model.kernels.device.type != "cpu":  # a GPU's first pass compiles kernels
        many = min(many, seconds(rows))
    width = sum(geometry.specs[layer].width for layer in geometry.attending) / geometry.layers
    key_share = 2 * geometry.heads * width / geometry.layer_weights
    return Rates(one, max(many - one, many / 10) / rows, key_share, disk_bytes_per_second)
