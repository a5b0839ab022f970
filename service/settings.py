"""What an operator chooses for a server. A field with a `setting` is an option of `kvblend serve`, by its name."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeVar

from blender.settings import DEFAULT_RECORD_MODEL, MemorySettings, ModelSettings, SchedulerSettings
from storage.cluster.address import ClusterAddress

T = TypeVar("T")

DEFAULT_TENANT = "default"
DEFAULT_EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
EMBEDDING_HELP = "The model for search by meaning: a Hugging Face name, a folder, or none."
RECORD_HELP = "The cross-encoder that finds which look-alike record a question describes: a name, a folder, or none."

LogFormat = Literal["auto", "json", "text"]
Role = Literal["read", "write"]
Routing = Literal["segments", "random"]


def setting(default: T, about: str, **details: Any) -> T:
    """`flag` overrides the option's name, `size` takes sizes such as 2GiB, and `min` and `max` bound a number."""
    return field(default=default, metadata={"about": about, **details})


def digest_of(secret: str) -> bytes:
    return hashlib.sha256(secret.strip().encode()).digest()


@dataclass(frozen=True)
class ApiKey:
    name: str
    digest: bytes = field(repr=False)
    tenant: str = DEFAULT_TENANT
    role: Role = "write"
    bounds: str = ""
    """Its collections and filter, as `spell_bounds` gives them."""
    is_named: bool = False
    """Whether it is one of a config file's `keys`."""


@dataclass(frozen=True)
class Limits:
    max_body_size: int = setting(32 << 20, "The largest request body.", size=True)
    max_parse_seconds: int = setting(120, "Time for reading the files of one upload.", min=1)
    max_json_depth: int = setting(64, "The deepest JSON nesting.", min=1, max=190)
    max_precompute_documents: int = setting(1000, "Documents in one precompute call.", min=1)
    max_query_documents: int = setting(256, "Documents in one query.", min=1)
    max_precompute_tokens: int = setting(100_000, "Tokens in one precompute call.", min=1)
    max_waiting: int = setting(64, "Requests that may wait behind the running ones.", min=0)
    max_running: int = setting(SchedulerSettings.max_running, "Answers in one decode batch.", min=1)


@dataclass(frozen=True)
class ServerSettings:
    model: ModelSettings = field(default_factory=ModelSettings)
    store: Path = Path("kvblend-store")
    max_store_size: int | None = None
    cluster: ClusterAddress | None = None
    limits: Limits = field(default_factory=Limits)
    keys: tuple[ApiKey, ...] = ()
    host: str = setting("127.0.0.1", "The address to listen on.")
    port: int = setting(8000, "0 picks a free one.", min=0, max=65535)
    api_keys: tuple[str, ...] = setting((), "KEY or TENANT:KEY. Repeatable.", flag="--api-key")
    allow_no_key: bool = setting(False, "Listen beyond loopback without an API key.")
    allowed_hosts: tuple[str, ...] = setting(
        (), "A host name that a server without a key answers to. Repeatable.", flag="--allowed-host"
    )
    served_model_names: tuple[str, ...] = setting(
        (), "Another name for the model in requests. Repeatable.", flag="--served-model-name"
    )
    embedding_model: str = setting(DEFAULT_EMBEDDING_MODEL, EMBEDDING_HELP)
    rerank_model: str = setting("none", "A cross-encoder that reorders hits: a Hugging Face name, a folder, or none.")
    record_model: str = setting(DEFAULT_RECORD_MODEL, RECORD_HELP)
    reasoning_parser: Literal["none", "auto"] = setting("none", "auto moves a thinking block to reasoning_content.")
    learn: bool = setting(True, "Store the KV of text that recurs in prompts.", flag="--learn/--no-learn")
    tune: bool = setting(True, "Measure a profile in spare time, if the model has none.", flag="--tune/--no-tune")
    audit_share: float = setting(
        0.05, "The share of blended answers that are checked against exact prefill in spare time.", min=0, max=1
    )
    max_learned_size: int = setting(
        4 << 30, "Disk for KV that is learned from prompts. 0 forgets all of it.", size=True
    )
    max_tenant_size: int | None = setting(None, "Disk for any one tenant's KV, stored and learned.", size=True)
    memory_cache_size: int = setting(1 << 30, "Memory for segments that were read lately.", size=True)
    gpu_cache_size: int = setting(2 << 30, "On a GPU, its memory for segments that were read lately.", size=True)
    prefix_cache_size: int | None = setting(
        None, "How much of the pool may keep earlier prompts and answers. The default is all that is free.", size=True
    )
    kv_pool_size: int | None = setting(
        None, "Memory for the KV of all requests. The default follows what is free.", size=True
    )
    max_model_len: int | None = setting(
        None, "The longest prompt and answer together. The default is the model's window.", min=1024
    )
    speculative_tokens: int = setting(
        SchedulerSettings.speculative_tokens, "The most that prompt lookup drafts at once. 0 is off.", min=0, max=32
    )
    int8_pool: bool = setting(False, "Keep that KV as int8. No mode is exact then.")
    background_share: float = setting(
        SchedulerSettings.background_share, "Of a busy server's time, for jobs and learning.", min=0, max=0.9
    )
    send_timeout_seconds: float = setting(30, "A stream that is not read for this long is dropped.", min=1, max=3600)
    stall_seconds: float = setting(300, "/health fails when one layer or decode step takes this long.", min=0)
    drain_seconds: int = setting(25, "How long admitted requests get to finish after SIGTERM.", min=0)
    log_format: LogFormat = setting("auto", "auto is text on a terminal, else JSON.")

    @property
    def model_names(self) -> list[str]:
        return list(dict.fromkeys([self.model.model, *self.served_model_names]))

    @property
    def tenants(self) -> int:
        given = {key.partition(":")[0] if ":" in key else DEFAULT_TENANT for key in self.api_keys}
        return len(given | {key.tenant for key in self.keys})

    @property
    def memory(self) -> MemorySettings:
        return MemorySettings(self.kv_pool_size, self.int8_pool, self.prefix_cache_size, self.max_model_len)

    @property
    def scheduler(self) -> SchedulerSettings:
        return SchedulerSettings(self.limits.max_running, self.background_share, self.speculative_tokens)


@dataclass(frozen=True)
class RaySettings:
    count: int | None = None
    """Of replicas, or of a batch's workers."""
    address: str | None = None
    """None starts Ray on this machine."""
    cpus: int | None = None


@dataclass(frozen=True)
class RoutingSettings:
    routing: Routing = setting("segments", "How a request finds its replica.")
    spill_at: int = setting(8, "A replica with this many requests passes further ones on.", min=1)
