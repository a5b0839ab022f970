"""The process that reads one upload. Its task is on standard input, and its result is a file of JSON lines."""

import json
import os
import resource
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from service.ingestion.readers.reading import Entry, Fields, Problem, checked_options, read_file
from storage.errors import UserError

_MOST_WARNINGS = 100


def _results(task: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    fields = checked_options(Fields(**task["fields"]))
    documents = 0
    warnings = 0
    for index, name in enumerate(task["names"]):
        for found in read_file(Path(task["folder"], str(index)), name, fields):
            if isinstance(found, Entry):
                documents += 1
                if documents > task["documents"]:
                    raise UserError(f"An upload may hold {task['documents']} documents (--max-precompute-documents).")
                yield "document", vars(replace(found.document, source=name.lstrip("/")))
            elif isinstance(found, Problem) and not found.is_warning:
                raise UserError(f"{replace(found, file=Path(name[:1024]))}.")
            elif warnings < _MOST_WARNINGS:
                warnings += 1
                yield "warning", f"{replace(found, file=Path(name))}."


def main() -> None:
    task = json.load(sys.stdin)
    os.nice(10)
    tempfile.tempdir = task["folder"]  # the server removes it, also if this process is killed
    sys.modules["torch"] = None  # type: ignore[assignment]  # docling imports it if it can, and has no need of it
    # The time limit holds even if the server is killed meanwhile.
    for limit, most in ((resource.RLIMIT_AS, task["memory"]), (resource.RLIMIT_CPU, task["seconds"] + 1)):
        with suppress(ValueError):  # it is lower already
            resource.setrlimit(limit, (most, most))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    size = 0
    with open(task["result"], "wb") as result:
        try:
            for found in _results(task):
                line = json.dumps(found, ensure_ascii=False).encode()
                size += len(line)
                if size > task["bytes"]:
                    raise UserError(f"The files' text is over the limit of {task['bytes']} bytes (--max-body-size).")
                result.write(line + b"\n")
        except UserError as error:
            result.write(json.dumps(["error", str(error)]).encode() + b"\n")


if __name__ == "__main__":
    main()
