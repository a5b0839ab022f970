"""How far a calibration has come, and how long the rest should take."""

import math
from collections.abc import Mapping

from blender.work import Stopwatch, Work

_MOST_OF_A_STEP = 0.95  # a step that runs over stays here until it ends


class Progress:
    """It counts only the time in which the calibration works, so a server's requests come on top of what is left."""

    def __init__(self, weights: Mapping[str, float], expected_seconds: float) -> None:
        """`weights` has each step's name in order, with how long it usually takes beside the others."""
        total = sum(weights.values())
        self._shares = {name: weight / total for name, weight in weights.items()}
        self._expected_seconds = expected_seconds
        self._ended: dict[str, float] = {}  # the seconds that each took
        self._watch = Stopwatch()

    @property
    def step(self) -> str:
        """The one under way, or at the end the last."""
        names = list(self._shares)
        return names[min(len(self._ended), len(names) - 1)]

    def follow(self, work: Work[None]) -> Work[None]:
        """Runs the next step."""
        yield from self._watch.timed(work)
        seconds = self._seconds_in_step
        self._watch = Stopwatch()
        self._ended = {**self._ended, self.step: seconds}  # a new dict, since another thread reads it

    @property
    def share(self) -> float:
        ended = self._ended
        share = sum(self._shares[name] for name in ended)
        if len(ended) < len(self._shares):
            usual = self._shares[self.step]
            share += min(self._seconds_in_step / self._total_seconds, _MOST_OF_A_STEP * usual)
        return min(share, 1)

    @property
    def seconds_left(self) -> float:
        return (1 - self.share) * self._total_seconds

    @property
    def _seconds_in_step(self) -> float:
        return self._watch.running + self._watch.waiting

    @property
    def _total_seconds(self) -> float:
        """A slow pace so far raises it. A quick one says nothing, as the results may be from before a restart."""
        ended = self._ended
        if not ended:
            return self._expected_seconds
        at_this_pace = sum(ended.values()) / sum(self._shares[name] for name in ended)
        return max(self._expected_seconds, at_this_pace)

    def __str__(self) -> str:
        number = list(self._shares).index(self.step) + 1
        minutes = math.ceil(self.seconds_left / 60)
        return f"step {number} of {len(self._shares)}: {self.step}, {self.share:.0%} done, about {minutes} min left"
