"""Fixed rates in place of measured ones, so that what `auto` does in a test does not depend on the machine's load."""

from blender.method.costs import Rates, measure_rates


class SteadyRates(Rates):
    def observe_compute(self, rows, mean_position, seconds):
        pass

    def observe_load(self, size, seconds):
        pass


def steady_rates(model, disk_bytes_per_second):
    """Those of an idle machine. A tiny model's time is all overhead, and a real one's follows its weights."""
    weights = model.geometry.layers * model.geometry.layer_weights
    return SteadyRates(
        pass_seconds=max(5e-4, 5e-11 * weights),
        row_seconds=max(1e-5, 5e-12 * weights),
        key_share=measure_rates(model, disk_bytes_per_second).key_share,
        disk_bytes_per_second=2e9,
    )


def hold_rates_steady(patch):
    patch.setattr("blender.engine.runtime.measure_rates", steady_rates)
