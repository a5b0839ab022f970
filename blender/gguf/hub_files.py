"""GGUF files on the model hub, named OWNER/NAME:FORM as in llama.cpp, and files in several parts."""

import re
from pathlib import Path

import huggingface_hub

from blender.errors import ModelError, loading

_ON_HUB = re.compile(r"([\w.-]+/[\w.-]+):([\w.-]+)")
_PART = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")
_NO_MODEL = re.compile(r"mmproj|imatrix|(^|/)mtp[-/]", re.IGNORECASE)


def is_on_hub(name: str) -> bool:
    return bool(_ON_HUB.fullmatch(name)) and not Path(name).exists()


def parts_of(name: str) -> list[str]:
    """The names of all parts of a file, from that of any."""
    if not (found := _PART.search(name)):
        return [name]
    return [f"{name[: found.start()]}-{number:05}-of-{found[1]}.gguf" for number in range(1, int(found[1]) + 1)] or [
        name
    ]


def download(name: str) -> Path:
    """Returns the first part. The hub is asked only if the cache lacks one."""
    repository, form = name.rsplit(":", 1)
    with loading(name):
        cached = _cached(repository)
        if (parts := _choose(list(cached), form)) and cached.keys() >= set(parts):
            return cached[parts[0]]
        files = huggingface_hub.list_repo_files(repository)
        if not (parts := _choose(files, form)):
            others = ", ".join(file for file in files if file.endswith(".gguf")) or "none"
            raise ModelError(f"The model {repository!r} has no GGUF file in {form}. It has: {others:.600}.")
        first, *_ = (huggingface_hub.hf_hub_download(repository, part) for part in parts)
        return Path(first)


def _cached(repository: str) -> dict[str, Path]:
    try:
        folder = Path(huggingface_hub.snapshot_download(repository, allow_patterns=[], local_files_only=True))
    except FileNotFoundError:
        return {}
    return {path.relative_to(folder).as_posix(): path for path in folder.rglob("*.gguf")}


def _choose(files: list[str], form: str) -> list[str]:
    """The parts of the file with the shortest name that ends in the form."""
    ending = re.compile(rf"(^|[-._/]){re.escape(form)}(-\d{{5}}-of-\d{{5}})?\.gguf$", re.IGNORECASE)
    fitting = sorted(file for file in files if ending.search(file) and not _NO_MODEL.search(file))
    return parts_of(min(fitting, key=len)) if fitting else []
