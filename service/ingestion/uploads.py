"""Has uploaded files read by a process of their own, so that no file can stall the server or use up its memory."""

import asyncio
import json
import logging
import os
import sys
from asyncio.subprocess import DEVNULL, PIPE
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from pydantic_core import from_json

from service.errors import RequestError
from service.ingestion.readers.records import Fields
from service.settings import Limits
from storage.document import Document

SCRATCH = "kvblend-upload-"
MEMORY_BYTES = 2 << 30
_AT_ONCE = 2

log = logging.getLogger(__name__)


class UploadReader:
    """Use it on the event loop."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._turns = asyncio.Semaphore(_AT_ONCE)

    async def read(self, folder: Path, names: Sequence[str], fields: Fields) -> tuple[list[Document], list[str]]:
        """The documents and the warnings. Each file lies in `folder` under its index. Any bad one refuses them all."""
        limits = self._limits
        result = folder / "result"
        task = {
            "folder": str(folder),
            "names": names,
            "fields": asdict(fields),
            "result": str(result),
            "documents": limits.max_precompute_documents,
            "bytes": limits.max_body_size,
            "memory": MEMORY_BYTES,
            "seconds": limits.max_parse_seconds,
        }
        async with self._turns:
            await self._run(json.dumps(task).encode())
        return await asyncio.to_thread(_read_result, result)

    async def _run(self, task: bytes) -> None:
        # It gets none of the server's keys, and one thread, since each reserves memory.
        environment = {
            name: value for name, value in os.environ.items() if name.startswith(("PYTHON", "LD_", "LC_", "LANG"))
        }
        environment |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
        seconds = self._limits.max_parse_seconds
        command = (sys.executable, "-P", "-m", "service.ingestion.readers.confined")
        child = await asyncio.create_subprocess_exec(
            *command, stdin=PIPE, stdout=DEVNULL, stderr=DEVNULL, env=environment
        )
        try:
            async with asyncio.timeout(seconds):
                await child.communicate(task)
        except TimeoutError:
            message = f"Reading took over {seconds} s (--max-parse-seconds). Send less, or use `kvblend precompute`."
            raise RequestError(message, param="file", code="invalid_file") from None
        finally:
            with suppress(ProcessLookupError):
                child.kill()
        if child.returncode:
            log.warning("The reader of an upload ended with status %s.", child.returncode)
            message = f"The files could not be read. One is damaged, or needs over {MEMORY_BYTES >> 30} GiB of memory."
            raise RequestError(message, param="file", code="invalid_file")


def _read_result(file: Path) -> tuple[list[Document], list[str]]:
    documents, warnings = [], []
    # `json.loads` would first make a whole line a string, and reading by lines would leave the heap full of its parts.
    for kind, content in map(from_json, file.read_bytes().splitlines()):
        if kind == "error":
            raise RequestError(content, param="file", code="invalid_file")
        if kind == "warning":
            warnings.append(content)
        else:
            documents.append(Document.from_json(content))
    return documents, warnings
