"""How turns are shared: places in the batch among sequences, and the engine's time among kinds of work."""

from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Generic, TypeVar

from blender.engine.request import Request, Sequence

T = TypeVar("T")
Lane = TypeVar("Lane", bound=Hashable)


class FairQueue:
    """All unfinished sequences. Its order takes turns among tenants, and within a tenant among requests."""

    def __init__(self) -> None:
        self._tenants: dict[str, dict[Request, list[Sequence]]] = {}

    def add(self, request: Request) -> None:
        sequences = [Sequence(request, choice) for choice in range(len(request.prompts) * request.choices)]
        self._tenants.setdefault(request.tenant, {})[request] = sequences

    def remove(self, sequence: Sequence) -> None:
        """Its tenant and its request have had a turn. Each goes to the back, unless it is halfway through an answer."""
        request = sequence.request
        requests = self._tenants[request.tenant]
        requests[request] = [other for other in requests[request] if other is not sequence]
        if not _under_way(requests[request]):
            remaining = requests.pop(request)
            if remaining:
                requests[request] = remaining
        first_in_line = next(iter(requests.values()), [])
        if not _under_way(first_in_line):
            del self._tenants[request.tenant]
            if requests:
                self._tenants[request.tenant] = requests

    def requests(self) -> list[Request]:
        return [request for requests in self._tenants.values() for request in requests]

    def of(self, request: Request) -> list[Sequence]:
        return self._tenants.get(request.tenant, {}).get(request, [])

    def in_order(self) -> Iterator[Sequence]:
        """Without those whose listeners are paused."""
        return _in_turns(
            _in_turns([sequences for request, sequences in requests.items() if not request.listener.paused])
            for requests in self._tenants.values()
        )


def _under_way(sequences: list[Sequence]) -> bool:
    """Whether the first has decoded. Every choice gets one token from the prefill, with or without a place."""
    return bool(sequences) and len(sequences[0].answer) > 1


def _in_turns(sources: Iterable[Iterable[T]]) -> Iterator[T]:
    """Round robin: an item from each source in turn, until all are used up."""
    waiting = deque(map(iter, sources))
    while waiting:
        source = waiting.popleft()
        for item in source:
            yield item
            waiting.append(source)
            break


class TimeShare(Generic[Lane]):
    """Weighted fair queueing. A lane saves up nothing while it has no work."""

    def __init__(self) -> None:
        self._used: dict[Lane, float] = {}
        self._last_turns: dict[Lane, float] = {}

    def pick(self, weights: Mapping[Lane, float]) -> Lane:
        """The lane that will have had the least time for its weight, if its turn is as long as its last one."""
        floor = min((used for lane, used in self._used.items() if lane in weights), default=0)
        self._used = {lane: self._used.get(lane, floor) - floor for lane in weights}
        return min(weights, key=lambda lane: self._used[lane] + self._last_turns.get(lane, 0) / weights[lane])

    def charge(self, lane: Lane, weight: float, seconds: float) -> None:
        self._used[lane] += seconds / weight
        self._last_turns[lane] = seconds
