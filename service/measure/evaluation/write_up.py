"""An evaluation's figures as Markdown."""

import json
from pathlib import Path

from service.measure.evaluation.outcome import Json
from service.measure.evaluation.summary import POOLED
from service.measure.tables import markdown_table

_COLUMNS = ("method", "right", "lost", "gained", "computed", "exact", "first token", "speed-up", "KL", "top-1", "F1")


def markdown(summary: Json) -> str:
    opening = f"{summary['model']} ({summary['setup']}) against {summary['reference_dtype']} full prefill"
    if summary["stored_share"] < 1:
        opening += f", with {summary['stored_share']:.0%} of the passages stored"
    parts = [f"{opening}; 95% intervals."]
    for found in summary["sets"]:
        parts += [f"## {Path(found['name']).name}: {_size(found)}", _table(found), *_notes(found)]
        for kind in found["kinds"]:
            parts += [f"### {_quoted(kind['name'])}: {_size(kind)}", _table(kind), *_retrieval(kind)]
    for found in summary["sets"]:
        if found["name"] != POOLED:
            for arm in found["arms"]:
                parts += _changed_answers(Path(found["name"]).name, arm)
    return "\n\n".join(parts) + "\n"


def _size(found: Json) -> str:
    return f"{found['questions']} questions of about {found['tokens']:,} tokens, on {found['contexts']} contexts"


def _name(arm: Json) -> str:
    return str(arm["method"]) if arm["ratio_from_profile"] else f"{arm['method']} at {arm['ratio']:.3g}"


def _figure(value: float | None, style: str, unit: str = "") -> str:
    return "" if value is None else f"{value:{style}}{unit}"


def _table(found: Json) -> str:
    full = found["full"]
    right = found["arms"][0]["right_answers"]
    first = {
        "method": "full prefill",
        "right": f"{right['full']} of {right['labelled']}" if right else "",
        "computed": "100%",
        "exact": str(found["questions"]),
        "first token": _figure(full["first_token_seconds"], ".2f", " s"),
        "F1": _figure(full["f1"], ".3f"),
    }
    rows = [first, *map(_arm_row, found["arms"]), *map(_alternative_row, found["alternatives"])]
    return markdown_table(_COLUMNS, [[row.get(column, "") for column in _COLUMNS] for row in rows])


def _arm_row(arm: Json) -> dict[str, str]:
    kl = arm["kl"]
    return {
        "method": _name(arm),
        "computed": f"{arm['computed']:.0%}",
        "exact": str(arm["exact"]),
        "first token": f"{arm['first_token_seconds']:.2f} s",
        "speed-up": _figure(arm["speed_up"], ".1f", "x"),
        "KL": f"{kl['value']:.3f} ({kl['low']:.3f} to {kl['high']:.3f})",
        "top-1": f"{arm['agreement']['value']:.1%}",
        **_scores(arm),
    }


def _alternative_row(alternative: Json) -> dict[str, str]:
    return {
        "method": alternative["method"],
        "computed": f"{alternative['passages']:g} passages",
        "first token": _figure(alternative["first_token_seconds"], ".2f", " s"),
        **_scores(alternative),
    }


def _scores(arm: Json) -> dict[str, str]:
    right = arm["right_answers"]
    if not right:
        return {}
    counts = {"right": str(right["blend"]), "lost": str(len(right["lost"])), "gained": str(len(right["gained"]))}
    return counts | {"F1": f"{arm['f1']['value']:.3f}"}


def _retrieval(found: Json) -> list[str]:
    retrieval = found["retrieval"]
    if not retrieval:
        return []
    return [
        f"Retrieval found a passage with the label for {retrieval['found']} of {retrieval['questions']} questions "
        f"({retrieval['recall']:.0%}). Full prefill answered {retrieval['full_right']} of those right."
    ]


def _notes(found: Json) -> list[str]:
    notes = _retrieval(found)
    for arm in found["arms"]:
        if arm["outside_budget"]:
            notes.append(f"**{_name(arm)} is outside the profile's budget:** {arm['outside_budget']}.")
        if arm["untimed"]:
            notes.append(
                f"{_name(arm)}: {arm['untimed']} exact prefills were not run again. "
                "Their answers are full prefill's, and their times come from the engine's measured rates."
            )
    counts = {"full prefill": found["full"]["only_thinking"]}
    counts |= {_name(arm): arm["only_thinking"] for arm in found["arms"]}
    counts |= {alternative["method"]: alternative["only_thinking"] for alternative in found["alternatives"]}
    if any(counts.values()):
        listed = ", ".join(f"{name} {count}" for name, count in counts.items())
        notes.append(f"**Answers that ended in their thinking count as wrong:** {listed}. Raise --answer-tokens.")
    return notes


def _changed_answers(name: str, arm: Json) -> list[str]:
    """Users' and the model's text is quoted in an indented block, where Markdown leaves it as it is."""
    right_answers = arm["right_answers"] or {}
    lines = [
        f"    {change} {_quoted(entry['id'])}: {_quoted(entry['question'])} "
        f"full {_quoted(entry['full_answer'])}, blend {_quoted(entry['answer'])}"
        for change in ("lost", "gained")
        for entry in right_answers.get(change, ())
    ]
    heading = f"## Right answers lost and gained: {name}, {_name(arm)}"
    return [heading, "\n".join(lines)] if lines else []


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
