"""Reads a checkpoint with transformers, and refuses one that the runner would get wrong."""

import hashlib
import json
from pathlib import Path
from typing import Any

import torch
import transformers

from blender.errors import ModelError, loading
from blender.gguf.config import config_of
from blender.gguf.file import GgufFile, is_gguf
from blender.hub import go_offline_if_unreachable
from blender.loading.weight_digests import weight_digests
from blender.loading.weights import Weights
from blender.models.families import FAMILIES
from blender.settings import Sampling

_METHODS = {name: name.upper() for name in ("awq", "gptq", "fp8")}


def read_config(name: str, file: GgufFile | None = None) -> Any:
    """`file` is for a GGUF file that is open already."""
    if is_gguf(name):
        with loading(name):
            return _supported(name, transformers.AutoConfig.for_model(**config_of(file or GgufFile(name))))
    if name.startswith(("/", ".", "~")) and not (Path(name, "config.json").is_file() or Path(name).is_file()):
        raise ModelError(f"The model {name!r} cannot be loaded: it is no .gguf file and no folder with a config.json.")
    go_offline_if_unreachable(name)
    with loading(name):
        kind = str(_config_file(name).get("model_type"))
        if kind not in FAMILIES:
            raise ModelError(f"The model {name!r} has the architecture {kind!r}. Supported: {', '.join(FAMILIES)}.")
        return _supported(name, transformers.AutoConfig.from_pretrained(name))


def _supported(name: str, config: Any) -> Any:
    for feature in FAMILIES[config.model_type].unsupported(config.get_text_config()):
        raise ModelError(f"The model {name!r} uses {feature}, which is not supported.")
    return config


def is_mxfp4(config: Any) -> bool:
    scheme = getattr(config, "quantization_config", None)
    return config.model_type == "gpt_oss" and isinstance(scheme, dict) and scheme.get("quant_method") == "mxfp4"


def refuse_quantized(name: str, config: Any) -> None:
    if is_mxfp4(config):
        return
    scheme = getattr(config, "quantization_config", None) or getattr(config, "quantization", None)
    if scheme:
        method = str(scheme.get("quant_method", "quantised")) if isinstance(scheme, dict) else "quantised"
        raise ModelError(
            f"The model {name!r} has {_METHODS.get(method, method)} weights, which are not supported. "
            "Use its 16-bit checkpoint with --quantization int8 or int4, or a GGUF file."
        )


def read_weights(name: str, config: Any) -> Any:
    """The transformers model, on the CPU in the checkpoint's own dtype. Its weights are mapped, and not read yet."""
    transformers.logging.disable_progress_bar()
    is_for_text = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    auto = transformers.AutoModelForCausalLM if is_for_text else transformers.AutoModelForImageTextToText
    with loading(name):
        source, report = auto.from_pretrained(name, config=config, dtype="auto", output_loading_info=True)
    missing = sorted(report["missing_keys"])
    if missing:
        raise ModelError(
            f"The model {name!r} cannot be loaded: {len(missing)} weights are missing, first {missing[0]}."
        )
    return source.requires_grad_(False)


def fingerprint(name: str, weights: Weights, vocabulary: dict[str, int]) -> str:
    """Identifies the weights, config and vocabulary, wherever they are kept and whatever they are called."""
    config = {k: v for k, v in _config_file(name).items() if not k.startswith("_") and k != "transformers_version"}
    digest = hashlib.sha256(json.dumps([config, vocabulary], sort_keys=True).encode())
    digest.update(weight_digests(name, weights))
    return digest.hexdigest()


def norms_fingerprint(source: Any) -> str:
    """Quantisers leave the norms alone, so these show which checkpoint a GGUF file was made from."""
    norms = [layer.input_layernorm.weight.float().cpu() for layer in source.get_decoder().layers]
    # Gemma's are converted with 1 added, which may round them.
    return hashlib.sha256((torch.cat(norms) + 1).numpy().tobytes()).hexdigest()


def sampling_defaults(generation: Any) -> Sampling:
    """What the generation config sets. For the rest OpenAI's defaults hold, not transformers'."""
    given = generation.to_diff_dict()
    found: dict[str, Any] = {
        name: given[name] for name in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty") if name in given
    }
    if given.get("do_sample") is False:
        found["temperature"] = 0
    return Sampling(**found)


def _config_file(name: str) -> dict[str, Any]:
    return dict(transformers.PreTrainedConfig.get_config_dict(name)[0])
