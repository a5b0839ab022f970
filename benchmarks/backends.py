"""PostgreSQL and SeaweedFS as child processes on loopback, for the cluster's tests and benchmark."""

import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import boto3
import psycopg
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

_BUCKET = "kvblend"
_START_SECONDS = 180
# Above Ray's workers, and below the ports that the system gives to outgoing connections, which could take one of ours.
_PORTS = range(21_000, 32_000)


def program(name: str) -> str | None:
    """`.ci/run` puts SeaweedFS and PostgreSQL with pgvector in `.tools`. Debian keeps PostgreSQL's off the PATH."""
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    folders = [Path(__file__).parents[1] / ".tools/bin", os.environ.get("PATH", ""), *debian]
    return shutil.which(name, path=os.pathsep.join(map(str, folders)))


@contextmanager
def _claimed_ports(count: int) -> Iterator[range]:
    """Free ports in a row. It holds the one before them, so that another run passes them over even while unused."""
    for first in _PORTS[:: count + 1]:
        with ExitStack() as stack:
            try:
                stack.enter_context(socket.create_server(("127.0.0.1", first)))
                for port in (ports := range(first + 1, first + 1 + count)):
                    socket.create_server(("127.0.0.1", port)).close()
            except OSError:
                continue
            yield ports
            return
    raise RuntimeError(f"There are no {count} free ports in a row in {_PORTS}.")


class Backend:
    def __init__(self, command: list[str], folder: Path, probe: Callable[[], object], **options: Any) -> None:
        self._command, self._log, self._probe, self._options = command, folder / "log", probe, options

    def start(self) -> None:
        with self._log.open("a") as log:
            self._process = subprocess.Popen(self._command, stdout=log, stderr=log, **self._options)
        deadline = time.monotonic() + _START_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            with suppress(psycopg.OperationalError, BotoCoreError, ClientError):
                self._probe()
                return
            time.sleep(0.2)
        self.stop()
        raise RuntimeError(f"{self._command[0]} did not start:\n{self._log.read_text()[-3000:]}")

    def stop(self) -> None:
        self._process.send_signal(signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(3)  # SeaweedFS would linger for half a minute
        self._process.kill()
        self._process.wait()


class Backends:
    def __init__(self, folder: Path, ports: range) -> None:
        self._port, s3, *others = ports
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{s3}",
            "AWS_ACCESS_KEY_ID": secrets.token_hex(8),
            "AWS_SECRET_ACCESS_KEY": secrets.token_hex(16),
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "NO_PROXY": "127.0.0.1",
        }
        url, key, secret, region, *_ = self.environment.values()
        config = Config(region_name=region, retries={"total_max_attempts": 1}, read_timeout=20, proxies={})
        self.s3 = boto3.client(
            "s3", endpoint_url=url, aws_access_key_id=key, aws_secret_access_key=secret, config=config
        )
        self.postgres, self.objects = self._postgres(folder / "postgres"), self._seaweed(folder / "objects", s3, others)

    def _postgres(self, folder: Path) -> Backend:
        folder.mkdir()
        options: dict[str, Any] = {"cwd": folder}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root
            folder.parent.chmod(0o755)
            shutil.chown(folder, options.setdefault("user", "nobody"))
        settings = ["--pgdata=data", "--username=kvblend", "--auth=trust", "--encoding=UTF8", "--no-locale"]
        create = [str(program("initdb")), *settings, "--no-sync"]
        subprocess.run(create, check=True, stdout=subprocess.DEVNULL, **options)
        command = [str(program("postgres")), "-D", "data", "-h", "127.0.0.1", "-p", str(self._port), "-k", ""]
        return Backend(command, folder, lambda: psycopg.connect(self._url("postgres")).close(), **options)

    def _seaweed(self, folder: Path, port: int, others: list[int]) -> Backend:
        folder.mkdir()
        names = [f"{part}.port{kind}" for part in ("master", "volume", "filer") for kind in ("", ".grpc")]
        settings = {
            **dict(zip([*names, "s3.port.grpc"], others, strict=True)),
            **{"dir": folder, "ip": "127.0.0.1", "s3": "true", "s3.port": port, "s3.port.iceberg": 0},
            **{"master.telemetry": "false", "master.electionTimeout": "500ms", "master.volumeSizeLimitMB": 1000},
            **{"volume.max": 30, "volume.preStopSeconds": 0, "volume.minFreeSpace": "10MiB"},
            **{"filer.localSocket": folder / "filer.sock", "s3.localSocket": folder / "s3.sock"},
        }

        def probe() -> None:
            if not self.s3.list_buckets().get("Buckets"):
                self.s3.create_bucket(Bucket=_BUCKET)
            self.s3.put_object(Bucket=_BUCKET, Key="probe", Body=bytes(1 << 16))

        command = [str(program("weed")), "server", *(f"-{name}={value}" for name, value in settings.items())]
        return Backend(command, folder, probe, cwd=folder, env=os.environ | self.environment)

    def _url(self, database: str) -> str:
        return f"postgresql://kvblend@127.0.0.1:{self._port}/{database}"

    def new_store(self) -> tuple[str, str]:
        """An empty database's URL, and a place for its objects."""
        name = f"store_{secrets.token_hex(6)}"
        with psycopg.connect(self._url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self._url(name), f"s3://{_BUCKET}/{name}"


@contextmanager
def running() -> Iterator[Backends]:
    with ExitStack() as stack:
        folder, ports = stack.enter_context(tempfile.TemporaryDirectory()), stack.enter_context(_claimed_ports(9))
        backends = Backends(Path(folder), ports)
        for backend in (backends.postgres, backends.objects):
            backend.start()
            stack.callback(backend.stop)
        yield backends
