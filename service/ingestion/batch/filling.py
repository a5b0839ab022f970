"""A batch's slow part, once its texts are stored: computing their KV."""

from collections.abc import Callable

from service.ingestion.batch.groups import KV_GROUP, Spool, fill_group, in_groups
from service.ingestion.batch.settings import Spread
from service.ingestion.batch.target import Target
from service.ingestion.readers.records import Problem
from service.progress import progress_bar

Report = Callable[[Problem], None]


def fill_kv(
    target: Target, items: Spool, spread: Spread | None, report: Report, meanwhile: Callable[[], None] = lambda: None
) -> None:
    """It calls `meanwhile` between the model's passes, or while it waits for a server."""
    count = sum(1 for _ in in_groups(items, KV_GROUP))
    if not count:
        return
    with progress_bar("Precomputing", sum(item.new_tokens for item in items), "tokens") as show:

        def advance(tokens: int) -> None:
            show(tokens)
            meanwhile()

        groups = in_groups(items, KV_GROUP)
        outcomes = spread(groups, count) if spread else (fill_group(target, group, advance) for group in groups)
        for outcome in outcomes:
            if spread:
                advance(outcome.tokens)
            for problem in outcome.problems:
                report(problem)
