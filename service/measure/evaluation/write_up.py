"""An evaluation's figures as Markdown."""

import json
from pathlib import Path

from service.measure.evaluation.summary import POOLED, Json
from service.measure.tables import markdown_table

_HEADER = ["method", "ratio", "first token", "speed-up", "KL", "top-1", "containment, of full", "F1, of full"]


def markdown(summary: Json) -> str:
    parts = [
        f"{summary['model']} ({summary['setup']}) against {summary['reference_dtype']} full prefill; 95% intervals."
    ]
    for found in summary["sets"]:
        size = f"{found['questions']} questions of about {found['tokens']:,} tokens, on {found['contexts']} contexts"
        parts += [f"## {Path(found['name']).name}: {size}", _table(found)]
        parts += [
            f"**{arm['method']} at {arm['ratio']:.3g} is outside the profile's budget:** {arm['outside_budget']}."
            for arm in found["arms"]
            if arm["outside_budget"]
        ]
    for found in summary["sets"]:
        for arm in found["arms"] if found["name"] != POOLED else ():
            parts += _changed_answers(Path(found["name"]).name, arm)
    return "\n\n".join(parts) + "\n"


def _interval(estimate: Json, style: str) -> str:
    return f"{estimate['value']:{style}} ({estimate['low']:{style}} to {estimate['high']:{style}})"


def _score(figures: Json | None) -> str:
    if figures is None:
        return ""
    share = figures["share_of_full"]
    return f"{figures['value']:.3f}" + (f", {_interval(share, '.0%')}" if share else "")


def _table(found: Json) -> str:
    full, right = found["full"], found["arms"][0]["right_answers"]
    scores = ["" if full[name] is None else f"{full[name]:.3f}" for name in ("containment", "f1")]
    rows = [
        ["full", "", f"{full['first_token_seconds']:.2f} s", "", "", "", *scores, str(right["full"] if right else "")]
    ]
    for arm in found["arms"]:
        timing, right = [f"{arm['first_token_seconds']:.2f} s", f"{arm['speed_up']:.1f}x"], arm["right_answers"]
        quality = [_interval(arm["kl"], ".3f"), f"{arm['agreement']['value']:.1%}"]
        counts = f"{right['blend']}: {len(right['lost'])} lost, {len(right['gained'])} gained" if right else ""
        scores = [_score(arm["containment"]), _score(arm["f1"])]
        rows.append([arm["method"], f"{arm['ratio']:.3g}", *timing, *quality, *scores, counts])
    return markdown_table([*_HEADER, "right answers"], rows)


def _changed_answers(name: str, arm: Json) -> list[str]:
    """Users' and the model's text is quoted in an indented block, where Markdown leaves it as it is."""
    lines = [
        f"    {change} {_quoted(one['id'])}: {_quoted(one['question'])} "
        f"full {_quoted(one['full_answer'])}, blend {_quoted(one['answer'])}"
        for change in ("lost", "gained")
        for one in (arm["right_answers"] or {}).get(change, ())
    ]
    heading = f"## Right answers lost and gained: {name}, {arm['method']} at {arm['ratio']:.3g}"
    return [heading, "\n".join(lines)] if lines else []


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
