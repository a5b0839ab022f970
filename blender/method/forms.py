"""Sets up the form in which a model's KV is stored, and checks that the KV survives it."""

from importlib import resources

import torch
from torch import Tensor

from blender.errors import ModelError
from blender.kvcache.stored_form import StoredForm
from blender.models.model import Geometry, Model
from blender.runner import observe_kv
from blender.settings import KVDtype
from blender.tokenizer.tokenizer import Tokenizer
from storage.kv.int4 import channels_of
from storage.kv.quantization import dtype_of

_TRIAL_TEXT = "The ferry leaves the north pier at six, unless fog closes the harbour."
_MOST_LOST = 0.25  # int8 loses a few hundredths, and int4 a tenth
_WIDER = {"int4": "int8", "int8": "float16"}  # the dtype to suggest if one loses too much
_SAMPLED = slice(8, 512)  # a text's first tokens are unlike all others


def trial_tokens(tokenizer: Tokenizer, geometry: Geometry) -> Tensor:
    """What the self-checks run."""
    return torch.tensor(tokenizer.encode(_TRIAL_TEXT).ids[: geometry.max_model_len // 2])


def stored_form(model: Model, name: KVDtype) -> StoredForm:
    """Raises ModelError if a trial text's KV loses too much when it is stored in this dtype."""
    form = StoredForm(model, dtype_of(name), _measure_channels(model) if name == "int4" else {})

    def check(layer: int, kv: Tensor) -> None:
        kept = form.decode(layer, form.encode(layer, kv)).float()
        # What all tokens have in common is no signal.
        signal = (kv.float() - kv.float().mean(2, keepdim=True)).norm(dim=(1, 3)).clamp(min=1e-9)
        error = (kept - kv).norm(dim=(1, 3))  # [planes, tokens], as the signal is
        lost = float((error / signal).median(dim=1).values.max())
        if lost > _MOST_LOST:
            wider = _WIDER.get(name, "float32")
            raise ModelError(
                f"The model {model.name!r} fails its self-check: stored as {name}, its KV in layer {layer} loses "
                f"{lost:.0%} of its signal. Use --kv-dtype {wider}."
            )

    observe_kv(model, trial_tokens(model.tokenizer, model.geometry), check)
    return form


def _measure_channels(model: Model) -> dict[int, Tensor]:
    """Stored int4 KV is read with these figures, so neither the text nor the way that they are taken may change."""
    text = resources.files("blender").joinpath("texts/channels.txt").read_text(encoding="utf-8")
    tokens = torch.tensor([*model.tokenizer.start_tokens, *model.tokenizer.encode(text).ids][: _SAMPLED.stop])
    tokens = tokens[: model.geometry.max_model_len]
    channels: dict[int, Tensor] = {}

    def measure(layer: int, kv: Tensor) -> None:
        channels[layer] = channels_of(kv[:, :, _SAMPLED])

    observe_kv(model, tokens, measure)
    return channels
