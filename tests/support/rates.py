"""Fixed rates in place of measured ones, so that what `auto` does in a test does not depend on the machine's load."""

from blender.method.costs import Rates, measure_rates


class SteadyRates(Rates):
    def observe_compute(self, rows, mean_position, seconds):
        pass

    def observe_load(self, size, seconds):
        pass


def steady_rates(model, disk_bytes_per_second):
    """Those of a tiny model on an idle machine."""
    return SteadyRates(5e-4, 1e-5, measure_rates(model, disk_bytes_per_second).key_share, 2e9)


def hold_rates_steady(patch):
    patch.setattr("blender.engine.runtime.measure_rates", steady_rates)
