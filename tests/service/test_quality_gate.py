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
    assert {kind["name"] for kind in result["kinds"]} == {"named", "described"}
    for kind in result["kinds"]:
        (arm,) = kind["arms"]
        right = arm["right_answers"]
        assert right["blend"] >= max(right["full"], right["labelled"] / 2), right
        assert arm["computed"] < 0.6
