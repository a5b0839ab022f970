"""A calibration's share done and time left, on a clock that the test sets."""

import pytest

from blender.work import finish
from service.measure.calibration.progress import Progress


@pytest.fixture
def work(monkeypatch):
    now = [0.0]
    monkeypatch.setattr("blender.work.time", type("Clock", (), {"perf_counter": lambda: now[0]}))

    def taking(*seconds):
        for own in seconds:
            now[0] += own
            yield None

    return taking


def test_the_share_grows_within_a_step_and_a_slow_step_lengthens_the_rest(work):
    progress = Progress({"short": 1, "long": 3}, expected_seconds=600)
    step = progress.follow(work(60, 240))
    next(step)
    assert str(progress) == "step 1 of 2: short, 10% done, about 9 min left"
    next(step)
    assert progress.share < 0.25
    finish(step)
    assert str(progress) == "step 2 of 2: long, 25% done, about 15 min left"
    finish(progress.follow(work(1)))
    assert (progress.share, progress.seconds_left) == (1, 0)


def test_a_step_that_was_done_before_a_restart_does_not_shorten_the_rest(work):
    progress = Progress({"first": 1, "second": 1}, expected_seconds=600)
    finish(progress.follow(work(1)))
    assert progress.seconds_left == 300
