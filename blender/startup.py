"""Builds a model as its profile and the operator's settings ask."""

import logging

from blender.errors import ModelError
from blender.loading.checkpoint import Checkpoint
from blender.method.correction import unpack
from blender.models.model import Model
from blender.profile import Profile
from blender.settings import ModelSettings

log = logging.getLogger(__name__)


def build_model(
    checkpoint: Checkpoint, settings: ModelSettings, profile: Profile | None = None, *, try_int8: bool = False
) -> tuple[Model, Profile]:
    """With the profile as it is in force. `try_int8` adds int8 weights, for a calibration to try."""
    profile = profile or checkpoint.profile(settings.profile)
    int8 = (profile.int8 or try_int8) if settings.int8 is None else settings.int8
    model = checkpoint.build(settings.device, settings.dtype, int8=int8)
    if settings.int8 and not model.int8:
        raise ModelError("--int8 needs the compiled CPU kernels, which are not in use.")
    if profile.correction:  # a faulty one stops the start, and no request
        unpack(profile.correction, model.geometry, model.kernels.device)
    log.info("Loaded %s: %s", settings.model, describe(model))
    return model, in_force(profile, settings, has_int8=model.int8)


def in_force(profile: Profile, settings: ModelSettings, *, has_int8: bool) -> Profile:
    return profile.model_copy(update={"int8": has_int8 and (profile.int8 or bool(settings.int8))})


def describe(model: Model) -> str:
    kernels = model.kernels
    blend = ", int8 for blending" if model.int8 else ""
    dtype = str(kernels.dtype).removeprefix("torch.")
    return f"{kernels.device}, {kernels.name} kernels, {model.weights} weights, computing in {dtype}{blend}"
