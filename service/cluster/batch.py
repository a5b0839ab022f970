"""`kvblend precompute --ray`: Ray Data's workers each load the model, and compute the KV of groups of documents."""

import itertools
import logging
import pickle
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import cached_property
from typing import Any

from service.cluster.connection import connected, share_out
from service.ingestion.batch.groups import GroupResult, Item, fill_group
from service.ingestion.batch.target import Target
from service.settings import RaySettings
from storage.allocator import keep_freed_memory
from storage.errors import UserError

Opener = Callable[[ExitStack], Target]

_BLOCKS = 1000  # at least, in a large corpus


def spread(
    settings: RaySettings, device: str, opener: Opener, groups: Iterable[list[Item]], count: int, *, here: bool
) -> Iterator[GroupResult]:
    """Yields the outcome of each of the `count` groups. With `here`, the store is a folder on this machine."""
    with connected(settings):
        import pyarrow
        import ray.data

        context = ray.data.DataContext.get_current()
        context.enable_progress_bars = context.print_on_execution_start = False
        logging.getLogger("ray.data").setLevel(logging.ERROR)
        workers, resources = share_out(settings, device, here=here)
        # Blocks wait in Ray's object store, which spills to disk, so the corpus need not fit in memory.
        rows, blocks = map(pickle.dumps, groups), list[Any]()
        while block := list(itertools.islice(rows, max(1, count // _BLOCKS))):
            blocks.append(ray.put(pyarrow.table({"group": pyarrow.array(block, pyarrow.large_binary())})))
        outcomes: Any = ray.data.from_arrow_refs(blocks).map_batches(
            _Filler,
            fn_constructor_args=[opener],
            compute=ray.data.ActorPoolStrategy(size=min(workers, count)),
            batch_size=1,
            batch_format="pyarrow",
            **resources,
        )
        for batch in outcomes.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
            for outcome in map(pickle.loads, batch["outcome"].to_pylist()):
                if isinstance(outcome, UserError):
                    raise outcome
                yield outcome


class _Filler:
    def __init__(self, opener: Opener) -> None:
        keep_freed_memory()
        self._opener, self._opened = opener, ExitStack()

    @cached_property
    def _target(self) -> Target:
        return self._opener(self._opened)

    def __call__(self, batch: Any) -> Any:
        """A failure is passed on as a value, so that the user sees its one line and no traceback."""
        import pyarrow

        outcome: GroupResult | UserError
        try:
            outcome = fill_group(self._target, pickle.loads(batch["group"][0].as_py()), lambda _: None)
        except UserError as error:
            outcome = error
        return pyarrow.table({"outcome": [pickle.dumps(outcome)]})

    def __ray_shutdown__(self) -> None:
        self._opened.close()
