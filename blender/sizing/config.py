"""Finds a `config.json`, and reads its fields so that a bad one is named."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from storage.errors import UserError

# Weights given by mistake must not be read into memory.
_LARGEST_FILE = 16 * 2**20
_LARGEST_NUMBER = 2**31


@dataclass(frozen=True)
class Config:
    values: Mapping[str, Any]
    path: str = ""
    """Where a nested section stands, such as `text_config.`."""
    defaults: Mapping[str, int] = field(default_factory=dict)
    assumed: dict[str, int] = field(default_factory=dict)
    """The defaults that have been used."""

    def bad(self, name: str, wanted: str) -> UserError:
        """The error for a field that is missing, or is not what is `wanted`."""
        if name not in self.values:
            return UserError(f"The config has no {self.path}{name}, which must be {wanted}.")
        return UserError(f"The config's {self.path}{name} must be {wanted}, not {json.dumps(self.values[name])[:60]}.")

    def optional(self, name: str, least: int = 1, most: int = _LARGEST_NUMBER) -> int | None:
        """As in transformers, a null is not replaced by the default."""
        if name not in self.values and name in self.defaults:
            return self.assumed.setdefault(name, self.defaults[name])
        value = self.values.get(name)
        if value is None or (type(value) is int and least <= value <= most):
            return value
        raise self.bad(name, f"a whole number from {least} to {most:,}")

    def number(self, name: str, least: int = 1, most: int = _LARGEST_NUMBER) -> int:
        value = self.optional(name, least, most)
        if value is None:
            raise self.bad(name, "a whole number")
        return value

    def flag(self, name: str) -> bool:
        value = self.values.get(name)
        if not isinstance(value, bool | None):
            raise self.bad(name, "true or false")
        return bool(value)

    def per_layer(self, name: str, kind: type, layers: int) -> list[Any] | None:
        """The list may run on past `layers`, as it does where it covers MTP layers."""
        value = self.values.get(name)
        if value is None:
            return None
        if isinstance(value, list) and len(value) >= layers and all(isinstance(item, kind) for item in value):
            return value
        raise self.bad(name, f"a list of one {kind.__name__} for each of the {layers} layers")

    def section(self, name: str) -> "Config | None":
        value = self.values.get(name)
        if value is None:
            return None
        if not isinstance(value, dict):
            raise self.bad(name, "an object")
        return Config(value, f"{self.path}{name}.")


def read_config(model: str | Path) -> Config:
    """`model` is a file, a folder or a hub name."""
    path = _locate(str(model))
    with path.open("rb") as file:
        content = file.read(_LARGEST_FILE)
    try:
        values = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not a JSON config: {error}") from error
    if not isinstance(values, dict):
        raise UserError(f"{path} is not a config: it holds no JSON object.")
    return Config(values)


def _locate(model: str) -> Path:
    path = Path(model).expanduser()
    if path.is_dir():
        if not (path / "config.json").is_file():
            raise UserError(f"The folder {model!r} has no config.json.")
        return path / "config.json"
    if path.exists():
        return path
    if model.startswith(("/", ".", "~")) or model.endswith(".json") or model.count("/") > 1:
        raise UserError(f"There is no file or folder {model!r}.")
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(model, "config.json"))
    except Exception as error:  # The client's errors share no base class.
        lines = str(error).strip().splitlines()
        cause = lines[0] if lines else type(error).__name__
        raise UserError(f"{model!r} is no file or folder, and the hub gave no config.json for it: {cause}") from error
