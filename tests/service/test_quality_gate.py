"""The default model keeps its right answers, however a question points at a record.

The leases and their questions are generated from model-written forms, and the labels are the generated figures.
Two descriptions have a word that stands only in another lease.
"""

from pathlib import Path

import pytest

from blender.settings import DEFAULT_RECORD_MODEL
from tests.support.commands import command_json

QUESTIONS = Path(__file__).with_name("files") / "quality-gate.jsonl"


@pytest.mark.slow
def test_auto_keeps_the_right_answers_of_each_kind_and_computes_less(tmp_path):
    options = ["--record-model", DEFAULT_RECORD_MODEL, "--reference-dtype", "auto", "--no-alternatives", "--timed", "0"]
    (result,) = command_json("eval", QUESTIONS, *options, cwd=tmp_path)["sets"]
    arms = {kind["name"]: kind["arms"][0] for kind in result["kinds"]}
    for name, most_computed in {"named": 0.35, "described": 0.7}.items():
        right = arms[name]["right_answers"]
        assert right["blend"] >= right["full"] - 1, right  # another CPU's rounding may flip an answer
        assert arms[name]["computed"] < most_computed
    assert result["arms"][0]["right_answers"]["blend"] >= 12
