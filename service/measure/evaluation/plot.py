"""The plot of quality against speed-up."""

import logging
from pathlib import Path
from typing import Any

from service.measure.evaluation.summary import POOLED

log = logging.getLogger(__name__)


def draw(summary: dict[str, Any], path: Path) -> None:
    try:
        from matplotlib.figure import Figure
        from matplotlib.ticker import NullFormatter
    except ImportError:
        log.warning('There is no plot without matplotlib. In the checkout, run: pip install ".[plot]"')
        return
    sets = [found for found in summary["sets"] if found["name"] != POOLED]
    figure = Figure(figsize=(7 * len(sets), 4.4), layout="constrained")
    for axes, found in zip(figure.subplots(1, len(sets), squeeze=False)[0], sets, strict=True):
        is_relative = found["full"]["first_token_seconds"] is not None
        for method in dict.fromkeys(arm["method"] for arm in found["arms"]):
            arms = sorted((arm for arm in found["arms"] if arm["method"] == method), key=lambda arm: arm["ratio"])
            speed = [arm["speed_up" if is_relative else "first_token_seconds"] for arm in arms]
            kl, low, high = ([max(arm["kl"][part], 1e-6) for arm in arms] for part in ("value", "low", "high"))
            (line,) = axes.plot(speed, kl, marker="o", label=method)
            axes.vlines(speed, low, high, color=line.get_color(), alpha=0.35)
            for arm, point in zip(arms, zip(speed, kl, strict=True), strict=True):
                axes.annotate(f"{arm['ratio']:g}", point, xytext=(5, -10), textcoords="offset points", fontsize=8)
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(NullFormatter())
        unit = "times sooner than kvblend's own full prefill" if is_relative else "seconds"
        axes.set_xlabel(f"first token, {unit} (points are labelled by ratio)")
        axes.set_ylabel("KL from full prefill, 95% interval (lower is better)")
        title = f"{Path(summary['model']).name}, {Path(found['name']).name}, {found['questions']} questions"
        axes.set_title(title, parse_math=False)
        axes.grid(alpha=0.25, which="both")
        axes.legend()
    figure.savefig(path, dpi=120)
