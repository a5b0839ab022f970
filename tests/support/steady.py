"""Keeps what a test sees from depending on the machine's load or on chance."""

import itertools
from dataclasses import replace

from blender.engine.sampling import Sampler
from blender.method.costs import Rates, measure_rates

_DISK_BYTES_PER_SECOND = 2e9
_KEY_SHARES = {}


class SteadyRates(Rates):
    def observe_compute(self, rows, mean_position, seconds):
        pass

    def observe_load(self, size, seconds):
        pass


def steady_rates(model, disk_bytes_per_second):
    """Those of an idle machine. A tiny model's time is all overhead, and a real one's follows its weights."""
    geometry = model.geometry
    if geometry not in _KEY_SHARES:
        _KEY_SHARES[geometry] = measure_rates(model, disk_bytes_per_second).key_share
    weights = geometry.layers * geometry.layer_weights
    return SteadyRates(
        pass_seconds=max(5e-4, 5e-11 * weights),
        row_seconds=max(1e-5, 5e-12 * weights),
        key_share=_KEY_SHARES[geometry],
        disk_bytes_per_second=disk_bytes_per_second,
    )


def hold_rates_steady(patch):
    patch.setattr("blender.engine.runtime.measure_rates", steady_rates)
    for module in ("blender.engine.runtime", "blender.method.planner"):
        patch.setattr(f"{module}.read_rate", lambda _: _DISK_BYTES_PER_SECOND)


def wait_for_the_hub(patch):
    """One slow reply would put the process offline, and fail each later test whose model is not yet cached."""
    patch.setattr("blender.hub._PATIENCE_SECONDS", 120)


def seed_answers(patch):
    """For requests without a seed. A random model would otherwise end an answer at its first token now and then."""
    seeds = itertools.count()
    make_sampler = Sampler.__init__

    def make_seeded(sampler, sampling, *arguments, **options):
        if sampling.seed is None:
            sampling = replace(sampling, seed=next(seeds))
        make_sampler(sampler, sampling, *arguments, **options)

    patch.setattr(Sampler, "__init__", make_seeded)
