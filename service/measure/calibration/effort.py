"""How much a calibration measures."""

from dataclasses import dataclass

from blender.settings import DEFAULT_SELECTOR, PROBES, SelectorName


@dataclass(frozen=True)
class Effort:
    selectors: tuple[SelectorName, ...]
    questions: int
    """Of each kind and length."""
    contexts: tuple[int, int]
    """That the short and the long built-in questions are on."""
    built_in_tokens: int | None
    """How much of the built-in text it uses, if not all."""
    spot_checks: int
    """The questions on which a remedy is tried."""
    fitted_lengths: tuple[float, ...]
    """Of the prompts that the correction is fitted on, as shares of the longest."""
    is_thorough: bool
    """Whether it also measures what few questions cannot settle, and what seldom pays.

    That is the right answers on ordinary text, the probe's depth, long look-alikes and neighbouring ratios.
    """


QUICK = Effort(
    selectors=(DEFAULT_SELECTOR,),
    questions=24,
    contexts=(3, 2),
    built_in_tokens=6000,
    spot_checks=8,
    fitted_lengths=(1, 1 / 2, 1 / 4, 1 / 8, 1 / 16, 1 / 16),
    is_thorough=False,
)
THOROUGH = Effort(
    selectors=(DEFAULT_SELECTOR, *PROBES),
    questions=50,
    contexts=(6, 6),
    built_in_tokens=None,
    spot_checks=32,
    fitted_lengths=(1, *[1 / 2] * 4, *[1 / 6] * 3, *[1 / 20] * 4),
    is_thorough=True,
)
