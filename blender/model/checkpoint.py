"""Reads a checkpoint with transformers, and refuses one that the runner would get wrong."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
import xxhash

from blender.errors import ModelError

ARCHITECTURES = ("llama", "mistral", "qwen2", "qwen3")
# "dynamic" and "longrope" change their frequencies with the sequence's length, so a key has no one rotation.
_ROTATIONS = ("default", "linear", "llama3", "yarn")


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Turns whatever the hub client, transformers or safetensors raise into one line."""
    try:
        yield
    except ModelError:
        raise
    except Exception as error:
        cause = " ".join(str(error).strip().splitlines()[:1]) or type(error).__name__
        raise ModelError(f"The model {name!r} cannot be loaded: {cause}") from error


def read_config(name: str) -> Any:
    if name.startswith(("/", ".", "~")) and not Path(name, "config.json").is_file():
        raise ModelError(f"The model {name!r} cannot be loaded: it is not a folder with a config.json.")
    with loading(name):
        kind = _config_file(name).get("model_type")
        if kind not in ARCHITECTURES:
            raise ModelError(
                f"The model {name!r} has the architecture {kind!r}. Supported: {', '.join(ARCHITECTURES)}."
            )
        config = transformers.AutoConfig.from_pretrained(name)
    rope = config.rope_parameters
    refused = {
        f"{rope['rope_type']!r} rotary scaling": rope["rope_type"] not in _ROTATIONS,
        "a partial rotary embedding": rope.get("partial_rotary_factor", 1) != 1,
        f"the activation {config.hidden_act!r}": config.hidden_act not in ("silu", "swish"),
        "quantised weights": getattr(config, "quantization_config", None),
    }
    for feature, used in refused.items():
        if used:
            raise ModelError(f"The model {name!r} uses {feature}, which is not supported.")
    return config


def read_weights(name: str, config: Any) -> Any:
    """The transformers model, on the CPU in the checkpoint's own dtype."""
    transformers.logging.disable_progress_bar()
    with loading(name):
        source, report = transformers.AutoModelForCausalLM.from_pretrained(
            name, config=config, dtype="auto", output_loading_info=True
        )
    if missing := sorted(report["missing_keys"]):
        raise ModelError(
            f"The model {name!r} cannot be loaded: {len(missing)} weights are missing, first {missing[0]}."
        )
    return source.requires_grad_(False)


def fingerprint(name: str, source: Any, vocabulary: dict[str, int]) -> str:
    """Identifies the weights, config and vocabulary, wherever they are kept and whatever they are called."""
    config = {k: v for k, v in _config_file(name).items() if not k.startswith("_") and k != "transformers_version"}
    digest = hashlib.sha256(json.dumps([config, vocabulary], sort_keys=True).encode())
    for _, weight in sorted(source.named_parameters(), key=lambda item: item[0]):
        digest.update(xxhash.xxh3_128_digest(weight.contiguous().view(torch.uint8).numpy().data))
    return digest.hexdigest()


def _config_file(name: str) -> dict[str, Any]:
    return dict(transformers.PreTrainedConfig.get_config_dict(name)[0])
