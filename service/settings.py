"""What an operator chooses for a server."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from blender.settings import MemorySettings, ModelSettings
from storage.cluster.address import ClusterAddress

LogFormat = Literal["auto", "json", "text"]


@dataclass(frozen=True)
class Limits:
    max_body_size: int = 32 << 20
    max_json_depth: int = 64
    max_precompute_documents: int = 1000
    max_query_documents: int = 256
    max_precompute_tokens: int = 100_000
    max_waiting: int = 64
    max_running: int = 32


@dataclass(frozen=True)
class ServerSettings:
    model: ModelSettings = field(default_factory=ModelSettings)
    store: Path = Path("kvblend-store")
    max_store_size: int | None = None
    cluster: ClusterAddress | None = None
    host: str = "127.0.0.1"
    port: int = 8000
    served_model_names: tuple[str, ...] = ()
    api_keys: tuple[str, ...] = ()
    allow_no_key: bool = False
    allowed_hosts: tuple[str, ...] = ()
    learn: bool = True
    max_learned_size: int = 4 << 30
    memory_cache_size: int = 1 << 30
    gpu_cache_size: int = 2 << 30
    memory: MemorySettings = field(default_factory=MemorySettings)
    stall_seconds: float = 300
    drain_seconds: int = 25
    log_format: LogFormat = "auto"
    limits: Limits = field(default_factory=Limits)

    @property
    def model_names(self) -> list[str]:
        return list(dict.fromkeys([self.model.model, *self.served_model_names]))


Routing = Literal["segments", "random"]


@dataclass(frozen=True)
class RaySettings:
    count: int | None = None
    """Of replicas, or of a batch's workers."""
    address: str | None = None
    """None starts Ray on this machine."""
    cpus: int | None = None


@dataclass(frozen=True)
class RoutingSettings:
    routing: Routing = "segments"
    spill_at: int = 8
