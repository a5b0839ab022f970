"""A model's calibrated settings, and where they are kept."""

import logging
import math
import os
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    FiniteFloat,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
    model_validator,
)

from blender.errors import ModelError
from blender.settings import SelectorName, TokenSelectorName

CAUTIOUS_RATIO = 0.5
RATIO_DIGITS = 4
LONG_CONTEXT = 4000
"""Past so many tokens a blend's work follows the question, and no longer the context's length."""
NO_SHORTCUTS = {"share_separators": False, "first_digest_layer": None, "recompute_layers": None}
# Fields that stored profiles may have and that nothing reads, each with the value that asked for nothing.
_RETIRED_FIELDS = {"edges": {"start": 0, "end": 0}, "full_layers": 0}

Share = Annotated[float, Field(ge=0, le=1)]
Curve = Annotated[dict[PositiveInt, Share], Field(min_length=1)]

ProfileSource = Literal["shipped", "given", "tuned", "none"]

log = logging.getLogger(__name__)


class SparseSettings(BaseModel):
    """Sparse decoding. Blocks are kernel blocks."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    min_tokens: NonNegativeInt
    unblended: bool = False
    """Whether it also applies to a prompt that was not blended, unless that asked for exact prefill."""
    share: Annotated[float, Field(gt=0, le=1)] = 0.25
    layers: dict[NonNegativeInt, Annotated[float, Field(gt=0, le=1)] | Literal["dense", "reuse"]] = {}
    """Those that differ from `share`. `reuse` takes the choice of the last layer before it that made one."""
    max_tokens: PositiveInt | None = None
    first_blocks: NonNegativeInt = 1
    last_blocks: PositiveInt = 4
    reduction: Literal["min", "mean"] = "min"
    bits: Annotated[int, Field(gt=0, le=1024, multiple_of=64)] = 128
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    matrix: tuple[tuple[FiniteFloat, ...], ...] | None = None
    """[head width, bits], in place of the seeded one."""


def _ascending(knots: tuple[int, ...]) -> tuple[int, ...]:
    if list(knots) != sorted(set(knots)):
        raise ValueError("they must ascend")
    return knots


Axis = Annotated[
    tuple[Annotated[int, Field(ge=0, lt=2**31)], ...], Field(min_length=1, max_length=64), AfterValidator(_ascending)
]


class Knots(BaseModel):
    """Where the correction has its vectors, in tokens from the prompt's start and from each end of a segment."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    position: Axis
    from_start: Axis
    from_end: Axis

    @property
    def axes(self) -> tuple[Axis, ...]:
        return self.position, self.from_start, self.from_end

    @property
    def vectors(self) -> int:
        return sum(map(len, self.axes))


class Correction(BaseModel):
    """It is held in the profile's own file, so that a profile can be copied as one."""

    model_config = ConfigDict(frozen=True, extra="forbid", ser_json_bytes="base64", val_json_bytes="base64")

    knots: Knots
    table: bytes = Field(repr=False)
    """For each layer with KV of its own, [planes, kv_heads, vectors] rows of int8, each ending in its scale."""


class Profile(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    version: Literal[1, 2] = 1
    model: str
    fingerprint: str
    norms: str | None = None
    """A fingerprint of the norms' weights alone, by which it also serves GGUF files of the model."""
    selector: TokenSelectorName = "full-view"
    """What scores the tokens for `passages`."""
    scoring_layers: Annotated[tuple[NonNegativeInt, ...], Field(min_length=1)]
    """The layers that the digest probe scores in."""
    probe_layers: PositiveInt | None = None
    """How many of the first layers the full-view probe runs through, if not all."""
    ratios: dict[SelectorName, Curve] = {}
    """Per selector, the ratio at some context lengths."""
    alike_ratio: Share = 0
    """Among look-alike passages, the least that `passages` recomputes outside those that the question names."""
    digest_share: Annotated[float, Field(gt=0, le=1)] = 0.1
    """A digest's share of its segment's tokens."""
    int8: bool = False
    """Whether blending and precompute use int8 linear layers."""
    int8_attention: bool = False
    """It counts only with `int8`."""
    kv_dtype: Literal["int4", "int8"] = "int8"
    """What a new store keeps KV in."""
    shift: bool = True
    """Whether a segment's other tokens are moved by the mean error of its recomputed ones."""
    share_separators: bool = False
    """Whether the line breaks between passages share their KV."""
    recompute_layers: PositiveInt | None = None
    """How many of the first layers the recomputed tokens go through, if not all."""
    first_digest_layer: NonNegativeInt | None = None
    """From this layer on, the recomputed ones attend through the digests."""
    sparse: SparseSettings | None = None
    kl_budget: Share = 0.012
    calibration: str = ""
    """What it was measured on, for the reader."""
    correction: Correction | None = None
    source: ProfileSource = Field("given", exclude=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_retired_fields(cls, fields: object) -> object:
        if not isinstance(fields, dict):
            return fields
        for name, unused in _RETIRED_FIELDS.items():
            if fields.get(name, unused) != unused:
                log.warning("The profile's `%s` no longer has an effect. Run `kvblend calibrate` again.", name)
        return {name: value for name, value in fields.items() if name not in _RETIRED_FIELDS}

    @property
    def arithmetic(self) -> dict[str, Any]:
        """Of the rows that are blended or precomputed."""
        return {"int8": self.int8, "int8_attention": self.int8 and self.int8_attention}

    def _curve_of(self, selector: SelectorName) -> SelectorName:
        """Whose ratios apply. Without ratios of its own, `passages` takes those of the profile's selector."""
        if selector == "passages" and selector not in self.ratios:
            return self.selector
        return selector

    def has_measured(self, selector: SelectorName) -> bool:
        return self._curve_of(selector) in self.ratios

    def ratio(self, selector: SelectorName, tokens: int) -> float:
        """Interpolates over the logarithm of the context's length. A shorter context than any measured gets more.

        A longer one gets as many tokens as the longest, unless the model needed half of them there.
        """
        selector = self._curve_of(selector)
        if selector not in self.ratios:
            return max([CAUTIOUS_RATIO, *(self.ratio(other, tokens) for other in self.ratios)])
        lengths, ratios = zip(*sorted(self.ratios[selector].items()), strict=True)
        tokens = max(tokens, 1)
        if tokens < lengths[0]:
            raised = ratios[0] * math.sqrt(lengths[0] / tokens)
            ceiling = max(ratios[0], CAUTIOUS_RATIO)
            return round(min(raised, ceiling), 3)
        longest = max(lengths[-1], LONG_CONTEXT)
        if tokens > longest and ratios[-1] < CAUTIOUS_RATIO:
            return round(float(ratios[-1] * longest / tokens), RATIO_DIGITS)
        return round(float(np.interp(math.log(tokens), np.log(lengths), ratios)), RATIO_DIGITS)

    def to_bytes(self) -> bytes:
        return f"{self.model_dump_json(indent=1)}\n".encode()


def cautious_profile(name: str, fingerprint: str, layers: int) -> Profile:
    """For a model that has not been measured, and so blends only when a request insists.

    Scoring layers are taken from the later middle of the model, where calibration tends to find them.
    """
    scoring_layers = sorted({int(layers * depth) for depth in (0.6, 0.7, 0.8)})
    return Profile(model=name, fingerprint=fingerprint, scoring_layers=tuple(scoring_layers), source="none")


def user_profile_path(fingerprint: str) -> Path:
    folder = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    return folder / "kvblend" / "profiles" / f"{fingerprint[:16]}.json"


def find_profile(
    name: str, fingerprint: str, layers: int, path: Path | None, *, own: bool = True, norms: str | None = None
) -> Profile:
    """The given file, else the user's own for these weights, else a shipped one, else cautious defaults.

    `own=False` passes over the user's own. With `norms`, a profile also fits if only its norms' fingerprint matches.
    """

    def fits(profile: Profile) -> bool:
        return profile.fingerprint == fingerprint or (norms is not None and profile.norms == norms)

    if path is None and own and os.path.isfile(user_profile_path(fingerprint)):
        path = user_profile_path(fingerprint)
    if path is not None:
        profile = _read(path)
        if not fits(profile):
            raise ModelError(f"The profile {path} was made for other weights ({profile.model}), not for {name}.")
        named_layers = list(profile.scoring_layers)
        if profile.sparse:
            named_layers.extend(profile.sparse.layers)
        if max(named_layers) >= layers:
            raise ModelError(f"The profile {path} names a layer past the model's {layers}.")
        log.info("Using the profile %s", path)
        return profile
    for shipped in Path(__file__).with_name("profiles").glob("*.json"):
        profile = Profile.model_validate_json(shipped.read_bytes())
        if fits(profile):
            log.info("Using the shipped profile of %s", profile.model)
            return profile.model_copy(update={"source": "shipped"})
    return cautious_profile(name, fingerprint, layers)


def read_tuned(content: bytes | None) -> Profile | None:
    """A damaged one counts as none, since the server can tune again."""
    with suppress(ValidationError):
        return Profile.model_validate_json(content or b"").model_copy(update={"source": "tuned"})
    return None


def _read(path: Path) -> Profile:
    try:
        return Profile.model_validate_json(path.read_bytes().decode("utf-8-sig", errors="replace"))
    except OSError as error:
        raise ModelError(f"The profile {path} cannot be read: {error.strerror}.") from error
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"]))
        raise ModelError(f"The profile {path} is invalid: {field} {first['msg']}") from error
