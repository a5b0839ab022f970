"""How far some long work has come, for a progress bar or a log."""


class Countdown:
    """Of `total` units of work. It reads no clock: the caller says how long each part took."""

    def __init__(self, total: int, report_seconds: float) -> None:
        self.total = total
        self.done = 0
        self._report_seconds = report_seconds
        self._seconds = 0.0
        self._reported_at = 0.0

    def skip(self, count: int) -> None:
        """For units that turn out to need no work, and so say nothing about the rate."""
        self.total -= count

    def advance(self, count: int, seconds: float) -> bool:
        """Returns whether a report is due, which it is once in `report_seconds`, and at the end."""
        before = self.done
        self.done = min(self.done + count, self.total)
        self._seconds += seconds
        if self.done == before:
            return False
        if not self.is_finished and self._seconds - self._reported_at < self._report_seconds:
            return False
        self._reported_at = self._seconds
        return True

    @property
    def is_finished(self) -> bool:
        return self.done == self.total

    @property
    def per_second(self) -> float:
        return self.done / max(self._seconds, 1e-6)

    @property
    def seconds_left(self) -> float:
        """At the rate so far. Some work must have been done."""
        return (self.total - self.done) / self.per_second
