"""The entry point. A user's mistake is one line on standard error."""

import re
import signal
import sys
from importlib.metadata import version
from typing import Annotated, get_args

import typer

from blender.settings import SelectorName
from service.cli import ask, measure, plan, precompute, serve, store
from service.cli.options import ignore_service_links, spread_lists
from service.measure.settings import TaskName
from service.runtime import logs
from storage.allocator import keep_freed_memory, put_off_collection
from storage.errors import UserError
from storage.threads import limit_threads


def _print_version(asked: bool) -> None:
    if asked:
        print(version("kvblend"))
        raise typer.Exit


def _root(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """RAG answers that start sooner, from precomputed KV."""


def _is_number(word: str) -> bool:
    return re.fullmatch(r"-?[\d.]+", word) is not None


def main() -> None:
    ignore_service_links()
    keep_freed_memory()
    put_off_collection()
    limit_threads()
    # By default SIGTERM skips `finally` blocks, which close the catalog and stop a benchmark's servers.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    logs.configure("text")

    app = typer.Typer(callback=_root, add_completion=False, pretty_exceptions_enable=False)
    app.command("serve")(serve.serve)
    app.command("precompute")(precompute.precompute)
    app.add_typer(store.commands(), name="store")
    app.command("ask")(ask.ask)
    app.command("eval")(measure.evaluate)
    app.command("calibrate")(measure.calibrate)
    app.command("bench")(measure.bench)
    app.command("plan")(plan.plan)
    lists = {
        "--ratio": _is_number,
        "--tokens": _is_number,
        "--concurrency": _is_number,
        "--selector": get_args(SelectorName).__contains__,
        "--task": get_args(TaskName).__contains__,
    }
    try:
        sys.exit(app(spread_lists(sys.argv[1:], lists) or ["--help"], prog_name="kvblend", standalone_mode=False))
    except typer.TyperException as error:
        print(f"kvblend: {' '.join(error.format_message().split())}", file=sys.stderr)
        sys.exit(2)
    except (UserError, OSError) as error:
        sys.exit(f"kvblend: {error}")
