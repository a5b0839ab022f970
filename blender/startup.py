"""Builds a model as its profile and the operator's settings ask."""

import logging

from blender.errors import ModelError
from blender.loading.checkpoint import Checkpoint
from blender.method.correction import unpack
from blender.models.model import Model
from blender.profile import Profile
from blender.settings import ModelSettings

log = logging.getLogger(__name__)


def build_model(checkpoint: Checkpoint, settings: ModelSettings, *, calibrating: bool = False) -> tuple[Model, Profile]:
    """The profile's `int8` comes back as what is in force.

    A calibration gets int8 weights to try, and does not read the user's profile, which it may be there to replace.
    """
    profile = checkpoint.profile(settings.profile, own=not calibrating)
    int8 = (profile.int8 or calibrating) if settings.int8 is None else settings.int8
    model = checkpoint.build(settings.device, settings.dtype, int8=int8)
    if settings.int8 and not model.int8:
        raise ModelError("--int8 needs the compiled CPU kernels, which are not in use.")
    if profile.correction:  # a faulty one stops the start, and no request
        unpack(profile.correction, model.geometry, model.kernels.device)
    log.info("Loaded %s: %s", settings.model, describe(model))
    return model, profile.model_copy(update={"int8": model.int8})


def describe(model: Model) -> str:
    kernels = model.kernels
    blend = ", int8 for blending" if model.int8 else ""
    dtype = str(kernels.dtype).removeprefix("torch.")
    return f"{kernels.device}, {kernels.name} kernels, {model.weights} weights, computing in {dtype}{blend}"
