"""What `eval`, `calibrate` and `bench` are asked to do."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from blender.settings import ComputeDtype, ModelSettings, SelectorName

ANSWER_TOKENS = 32

NeedleTask = Literal["multi-key", "multi-value", "variable-tracking"]
RecordTask = Literal["look-alike", "two-records", "two-versions"]
TaskName = Literal[NeedleTask, RecordTask, "open-ended", "second-turn"]


@dataclass(frozen=True)
class StoreSource:
    """Where document ids are looked up, and passages are retrieved from."""

    folder: Path
    tenant: str
    collection: str
    top_k: int
    embedding_model: str = "none"
    device: str = "auto"


@dataclass(frozen=True)
class Study:
    """The questions and the model, which `eval` and `calibrate` share."""

    files: tuple[Path, ...]
    skip: int
    limit: int | None
    system: str | None
    model: ModelSettings
    reference_dtype: ComputeDtype | None
    """None takes the model as it is loaded."""
    cache: Path
    source: StoreSource | None
    record_model: str


@dataclass(frozen=True)
class EvalSettings:
    study: Study
    tasks: tuple[TaskName, ...]
    task_tokens: int
    needles: int
    selectors: tuple[SelectorName, ...]
    ratios: tuple[float, ...]
    qcfuse: bool
    cached_prefix: bool
    timed: int
    kinds: tuple[str, ...]
    """Of the files' questions. Without any, all are asked."""
    answer_tokens: int
    stored_share: float
    alternatives: bool
    embedding_model: str
    """For the search that picks fewer passages."""
    out: Path


@dataclass(frozen=True)
class BenchSettings:
    file: Path | None
    model: ModelSettings
    tokens: tuple[int, ...]
    ratio: float | None
    selector: SelectorName | None
    repeats: int
    stock: bool
    peer_urls: tuple[str, ...]
    peer_api_key: str | None
    scratch: Path
