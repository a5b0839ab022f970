"""Starts or joins Ray, and shares its processors out."""

import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from service.settings import RaySettings
from storage.errors import UserError

_JOINING_SECONDS = 120
# Replicas' log lines are to arrive as they were written.
_DEFAULTS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_DEDUP_LOGS": "0", "RAY_DISABLE_WORKER_LOG_PREFIX": "1"}
_DEFAULTS["RAY_worker_niceness"] = "0"  # at Ray's own 15, any other process on the machine would starve a replica

log = logging.getLogger(__name__)


@contextmanager
def connected(settings: RaySettings) -> Iterator[None]:
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)
    if settings.address and "://" in settings.address:
        raise UserError("--ray-address takes auto or HOST:PORT, on a machine of the Ray cluster.")
    if not settings.address:
        # Whoever reaches Ray's ports can run code, so one that is started here stays on loopback.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    import ray  # it reads the environment

    try:
        if settings.address:
            ray.init(settings.address, logging_level=logging.WARNING)
        else:
            _start_here()
    except (ConnectionError, ValueError) as error:
        raise UserError(f"Ray cannot be reached: {' '.join(str(error).split())}") from error
    try:
        yield
    finally:
        ray.shutdown()


def _start_here() -> None:
    """A Ray that contacts nothing outside this machine."""
    import ray

    # Without a dashboard the API server runs only the usage statistics. Even when those are off, it asks the clouds'
    # metadata addresses where it is, and Ray has no option that leaves it out.
    with patch("ray._private.node.Node.start_api_server"):
        ray.init(
            "local",
            logging_level=logging.WARNING,
            include_dashboard=False,
            resources={"TPU": 0},  # Ray would ask Google's metadata address about any that it finds
            _node_ip_address="127.0.0.1",
        )


def share_out(settings: RaySettings, device: str, *, here: bool = False) -> tuple[int, dict[str, Any]]:
    """How many actors to start, and each one's resources. By default each GPU gets one, or else each machine."""
    for second in range(_JOINING_SECONDS if settings.address and not here else 0):
        try:
            return _share_out(settings, device, here)
        except UserError as error:
            if not second:
                log.warning("%s Waiting up to %s s for that to change.", error, _JOINING_SECONDS)
            time.sleep(1)
    return _share_out(settings, device, here)


def _share_out(settings: RaySettings, device: str, here: bool) -> tuple[int, dict[str, Any]]:
    import ray

    own = ray.get_runtime_context().get_node_id()
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"] and (node["NodeID"] == own or not here)]
    gpus = 0 if device == "cpu" else int(sum(node.get("GPU", 0) for node in nodes))
    nodes = [node for node in nodes if node.get("GPU" if gpus else "CPU")]
    count = settings.count or gpus or len(nodes)
    if not nodes or count > gpus > 0:
        raise UserError(f"Ray has {gpus} GPUs, and each of {count} needs its own." if gpus else "Ray has no CPUs.")

    free = ray.available_resources() if settings.address else ray.cluster_resources()

    def fitting(cpus: float) -> int:
        room = sum(min(node.get("CPU", 0) // cpus, node["GPU"] if gpus else count) for node in nodes)
        return int(min(room, free.get("CPU", 0) // cpus, free.get("GPU", 0) if gpus else count))

    most = int(max(node.get("CPU", 0) for node in nodes))
    choices = [settings.cpus] if settings.cpus else [*range(most, 0, -1), 0.5, 0.25]
    if (cpus := next((cpus for cpus in choices if fitting(cpus) >= count), None)) is None:
        raise UserError(f"Ray has no room for {count} with {choices[-1]} CPUs{' and a GPU' if gpus else ''} each.")
    pinned = {"label_selector": {"ray.io/node-id": own}} if here else {}
    return count, {"num_cpus": cpus, "num_gpus": int(gpus > 0), **pinned}
