"""Runs `kvblend serve` as a child process."""

import os
import re
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from storage.errors import UserError

KVBLEND = (sys.executable, "-P", "-m", "service.cli")
"""Without -P, a package named `service` in the working folder would be run in place of this one."""


@dataclass(frozen=True)
class ChildServer:
    url: str
    process: subprocess.Popen[str]
    _relay: threading.Thread

    def wait(self) -> int:
        """For its exit status. A signal that comes just as an untimed wait begins is not handled until that ends."""
        while self._relay.is_alive():
            time.sleep(0.2)
        return self.process.wait()


@contextmanager
def child_server(
    arguments: Sequence[str], environment: Mapping[str, str] | None = None, log: Callable[[str], object] | None = None
) -> Iterator[ChildServer]:
    """Yields once it is ready. Its log lines go to `log`, or else to standard error."""
    command, write = [*KVBLEND, "serve", "--log-format", "text", *arguments], log or sys.stderr.write
    environment = {**(environment or os.environ), "PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        lines = process.stderr or iter(())
        relay = threading.Thread(target=lambda: [write(line) for line in lines], daemon=True)
        try:
            for line in lines:
                write(line)
                if ready := re.search(r'Serving .* at (http://[^\s"]+)', line):
                    break
            else:
                raise UserError("The server did not start.")
            relay.start()
            yield ChildServer(ready[1], process, relay)
        finally:
            process.terminate()
            process.wait()
            if relay.is_alive():
                relay.join()
