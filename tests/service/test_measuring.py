"""`eval`, `calibrate` and `bench`, run as commands on a tiny model."""

import functools
import itertools
import json
import re
import shutil
from pathlib import Path

import pytest

from blender.work import finish
from service.measure.budget import Tally, excess
from service.measure.calibration import fitting
from service.measure.calibration.effort import THOROUGH
from service.measure.calibration.ratios import counted_kl, smallest_ratio
from service.measure.questions import records, tasks
from service.measure.questions.files import read_questions
from service.measure.questions.question import built_in_documents
from service.measure.settings import StoreSource
from service.measure.trials.laboratory import Laboratory
from service.measure.trials.trial import Trial
from storage.errors import UserError
from tests.support.commands import command, command_json
from tests.support.rig import DOCUMENTS, built
from tests.support.servers import by_id, chat, serving, store

ROWS = [
    {
        "id": number,
        "question": f"Qué pasó {number}?",
        "answers": ["the"],
        "documents": [{"title": d.title, "text": d.text} for d in DOCUMENTS[number:] + DOCUMENTS[:number]],
    }
    for number in range(4)
]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


@pytest.fixture
def questions(tmp_path):
    (tmp_path / "q.jsonl").write_text(JSONL, encoding="utf-8")
    return tmp_path / "q.jsonl"


@pytest.mark.slow
def test_eval_compares_every_arm_and_resumes_without_running_one_again(llama, questions, tmp_path):
    line = ["eval", questions, "--model", llama, "--dtype", "float32", "--qcfuse", "--task", "multi-key", "--limit", 3]
    line += ["--task-tokens", 300, "--ratio", 0, 0.7, 1, "--selector", "full-view", "digest", "deviation", "leading"]
    result = command_json(*line, cwd=tmp_path)
    from_file, _, pooled = result["sets"]
    assert (from_file["questions"], pooled["questions"], len(from_file["arms"])) == (3, 6, 13)
    kl = {(arm["method"], arm["ratio"]): arm["kl"]["value"] for arm in from_file["arms"]}
    for selector in ("full-view", "digest", "deviation", "leading"):
        assert kl[selector, 0] > kl[selector, 0.7] > 1e-4 > abs(kl[selector, 1])
    assert kl["QCFuse", 0.5] > 1e-4
    out = tmp_path / "kvblend-eval"
    assert json.loads((out / "eval.json").read_text()) == result
    assert (out / "eval.png").read_bytes().startswith(b"\x89PNG")
    again = command(*line, cwd=tmp_path)
    assert again.stdout.strip() == (out / "eval.md").read_text().strip()
    assert json.loads((out / "eval.json").read_text()) == result  # the times too


@pytest.mark.slow
def test_one_models_trials_are_never_resumed_for_another(llama, model_folder, questions, tmp_path):
    line = ["eval", questions, "--limit", 1, "--no-alternatives", "--model"]
    logs = [command(*line, model, cwd=tmp_path).stderr for model in (llama, model_folder("qwen3"), llama)]
    assert [re.search(r"(\d+) trials came from earlier runs", log)[1] for log in logs] == ["0", "0", "2"]


def write_lines(path, rows):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


def answers_in(folder):
    return [json.loads(line) for line in (folder / "kvblend-eval" / "answers.jsonl").read_text().splitlines()]


def test_skip_and_limit_take_the_lines_questions_in_turns(tmp_path):
    rows = [{"id": "a", "documents": ["x"], "questions": ["1?", {"question": "2?", "answers": ["two"]}, "3?"]}]
    path = write_lines(tmp_path / "many.jsonl", [*rows, {"id": "b", "documents": ["y"], "questions": ["1?", "2?"]}])
    assert [question.id for question in read_questions(path, 0, 3)] == ["a#1", "a#2", "b#1"]
    assert [question.id for question in read_questions(path, 3)] == ["a#3", "b#2"]
    assert read_questions(path)[1].answers == ["two"]


def test_eval_lists_the_right_answers_lost_and_gained_among_many_questions_on_a_context(llama, tmp_path):
    rows = [{"documents": row["documents"], "questions": [{"question": f"Why {n}?"} for n in range(3)]} for row in ROWS]
    line = [
        "eval",
        write_lines(tmp_path / "many.jsonl", rows[:2]),
        "--model",
        llama,
        "--dtype",
        "float32",
        "--ratio",
        0,
    ]
    result = command_json(*line, "--task", "open-ended", "second-turn", cwd=tmp_path)
    sizes = [(found["name"], found["questions"], found["contexts"]) for found in result["sets"][1:]]
    assert sizes == [("open-ended", 8, 2), ("second-turn", 6, 2), ("all sets", 20, 2)]
    assert all(
        found["arms"][0]["kl"]["low"] > 1e-3 and not found["arms"][0]["right_answers"] for found in result["sets"]
    )

    first, second, *_ = answers_in(tmp_path)
    rows[0]["questions"][0]["answers"], rows[0]["questions"][1]["answer"] = (
        [first["full_answer"]],
        second["trials"][0]["answer"],
    )
    write_lines(tmp_path / "many.jsonl", rows[:2])
    right = command_json(*line, cwd=tmp_path)["sets"][0]["arms"][0]["right_answers"]
    changed = [[one["question"] for one in right[change]] for change in ("lost", "gained")]
    assert (right["full"], right["blend"], changed) == (1, 1, [["Why 0?"], ["Why 1?"]])
    assert 'lost "many.jsonl#1#1": "Why 0?"' in (tmp_path / "kvblend-eval" / "eval.md").read_text()


def test_kinds_are_selected_and_counted_apart(tmp_path):
    asked = [{"question": "?", "kind": kind} for kind in "xxyzy"]
    rows = [{"id": "a", "documents": ["x"], "questions": asked}, {"id": "b", "documents": ["y"], "questions": asked}]
    path = write_lines(tmp_path / "many.jsonl", [*rows, {"id": "c", "documents": ["z"], "question": "?", "kind": "y"}])
    assert [one.id for one in read_questions(path, 0, 3, kinds=["y", "x"])] == ["a#1", "a#2", "a#3", "b#1", "b#3", "c"]
    assert [one.id for one in read_questions(path, 3, kinds=["y"])] == ["a#5", "b#5"]
    with pytest.raises(UserError, match="no questions of the kind 'w'"):
        read_questions(path, kinds=["x", "w"])


def test_eval_sets_a_servers_default_beside_the_alternatives_for_each_kind(llama, tmp_path):
    asked = [{"question": f"Why {n}?", "answers": ["none"], "kind": kind} for n, kind in enumerate("xxy")]
    row = {"documents": ROWS[0]["documents"], "questions": asked}
    line = ["eval", write_lines(tmp_path / "q.jsonl", [row]), "--model", llama, "--dtype", "float32", "--timed", 0]
    line += ["--answer-tokens", 40]
    (found,) = command_json(*line, "--stored-share", 0, cwd=tmp_path)["sets"]
    (arm,) = found["arms"]
    assert (arm["method"], arm["exact"], arm["untimed"], arm["computed"], arm["speed_up"]) == ("auto", 3, 3, 1, None)
    assert [(kind["name"], kind["questions"]) for kind in found["kinds"]] == [("x", 2), ("y", 1)]
    first, second, _ = answers_in(tmp_path)
    assert first["full_answer"] == first["trials"][0]["answer"] == first["alternatives"]["fewer passages"]["answer"]

    asked[0]["answers"] = [first["full_answer"]]
    asked[1]["answers"] = [second["alternatives"]["another order"]["answer"]]
    write_lines(tmp_path / "q.jsonl", [row])
    (found,) = command_json(*line, "--ratio", 0, cwd=tmp_path)["sets"]
    right = found["alternatives"][0]["right_answers"]
    assert [[one["question"] for one in right[change]] for change in ("lost", "gained")] == [["Why 0?"], ["Why 1?"]]
    assert re.search(r"another order +\| 1 +\| 1 +\| 1 ", (tmp_path / "kvblend-eval" / "eval.md").read_text())
    assert (found["arms"][0]["exact"], found["alternatives"][1]["first_token_seconds"] > 0) == (0, True)

    (partly,) = command_json(*line, "--ratio", 0, "--stored-share", 0.5, "--no-alternatives", cwd=tmp_path)["sets"]
    assert found["arms"][0]["computed"] < 0.1 < 0.3 < partly["arms"][0]["computed"] < 0.7
    assert partly["alternatives"] == []


@pytest.fixture(scope="module")
def filled(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("filled")
    with serving(llama, folder) as client:
        store(client, DOCUMENTS, collection="ferries")
        yield client, folder


def test_eval_builds_the_servers_prompts_from_document_ids_and_from_retrieval(llama, filled, tmp_path):
    (client, folder), asked = filled, f"Who runs the {DOCUMENTS[1].title}?"
    path = write_lines(
        tmp_path / "q.jsonl", [{"question": asked, "documents": by_id(DOCUMENTS[:3])}, {"question": asked}]
    )
    options = ["--store", folder, "--collection", "ferries", "--top-k", 2, "--system", "", "--ratio", 0.3]
    command_json("eval", path, "--model", llama, *options, cwd=tmp_path)
    requests = ({"documents": by_id(DOCUMENTS[:3])}, {"retrieve": {"top_k": 2}})
    for found, fields in zip(answers_in(tmp_path), requests, strict=True):
        served = chat(client, f"Question: {asked}", collection="ferries", **fields).json()
        assert found["tokens"] == served["usage"]["prompt_tokens"] > 100


def test_eval_says_how_often_retrieval_found_the_label(llama, filled, tmp_path):
    asked, label = f"Who runs the {DOCUMENTS[1].title}?", " ".join(DOCUMENTS[1].text.split()[:4])
    lines = [
        {"id": "found", "question": asked, "answers": [label]},
        {"id": "elsewhere", "question": asked, "answers": ["Zanzibar"]},
        {"id": "nothing", "question": "Zanzibar?", "answers": [label]},
        {"id": "unlabelled", "question": asked},
        {"id": "given", "question": asked, "answers": [label], "documents": by_id(DOCUMENTS[1:2])},
    ]
    options = ["--store", filled[1], "--collection", "ferries", "--top-k", 2, "--no-alternatives", "--timed", 0]
    path = write_lines(tmp_path / "q.jsonl", lines)
    (found,) = command_json("eval", path, "--model", llama, *options, "--answer-tokens", 2, cwd=tmp_path)["sets"]
    assert found["retrieval"] == {
        "questions": 3,
        "found": 1,
        "recall": 1 / 3,
        "full_right": 0,
        "missed": ["elsewhere", "nothing"],
    }
    assert [one["retrieval_found_label"] for one in answers_in(tmp_path)] == [True, False, False, None, None]
    assert "with the label for 1 of 3 questions (33%)" in (tmp_path / "kvblend-eval" / "eval.md").read_text()


@pytest.mark.parametrize(
    ("row", "collection", "cause"),
    [
        ({"documents": [{"id": "nope"}]}, "ferries", "line 1: the collection 'ferries' has no document 'nope'"),
        ({}, "trains", "has no collection 'trains'"),
    ],
)
def test_what_the_store_lacks_is_named(filled, tmp_path, row, collection, cause):
    path = write_lines(tmp_path / "q.jsonl", [{"question": "Why?", **row}])
    with pytest.raises(UserError, match=cause):
        read_questions(path, source=StoreSource(filled[1], "default", collection, 8))


@pytest.mark.slow
def test_calibrate_fits_on_a_store_says_how_long_it_takes_warns_and_resumes(llama, filled, tmp_path):
    line = ["calibrate", "--model", llama, "--dtype", "float32", "--limit", 6, "--selector", "full-view", "--json"]
    line += ["--kl-budget", 0.1, "--out", "p.json"]
    first, again = (command(*line, "--store", filled[1], cwd=tmp_path) for _ in range(2))
    assert re.search(r"step 1 of \d+: .*, 0% done, about \d+ min left", first.stderr)
    assert "too few questions" in first.stderr
    assert first.stdout == again.stdout
    assert json.loads(first.stdout)["profile"] == json.loads((tmp_path / "p.json").read_text())
    kept = sorted((tmp_path / "kvblend-eval" / "cache" / "trials").iterdir())
    assert len(kept) > 20
    resumed = [int(re.search(r"(\d+) results came from earlier runs", run.stderr)[1]) for run in (first, again)]
    assert resumed == [0, len(kept)]
    assert "There is no store in" in command(*line, "--store", tmp_path / "typo", cwd=tmp_path).stderr


def test_fitting_prompts_vary_in_length_and_system_prompt_and_hold_the_stores_text(llama, filled, tmp_path):
    source = StoreSource(filled[1], "default", "default", 8)
    laboratory = Laboratory(built(llama), tmp_path, None, timed=False)
    documents = (fitting.stored_documents(source), built_in_documents())
    prompts = finish(fitting.fitting_prompts(laboratory, documents, 2048, THOROUGH.fitted_lengths))
    lengths = [len(prompt.tokens) for prompt in prompts]
    assert min(lengths) < 300 < 1800 < max(lengths) < 2048
    assert len({prompt.tokens[: prompt.prefix] for prompt in prompts}) > 4
    assert all(len({span.segment for span in prompt.spans}) == len(prompt.spans) for prompt in prompts)
    assert all(document.body in laboratory.model.tokenizer.decode(prompts[0].tokens) for document in DOCUMENTS)


def searched(share_at, guess, near):
    tried = []

    def measure(ratio):
        tried.append(ratio)
        yield None
        return share_at(ratio)

    return finish(smallest_ratio(measure, 0.03, guess, near)), tried


@pytest.mark.parametrize("power", [0.3, 0.7, 2])
def test_the_ratio_search_finds_the_smallest_from_any_guess_and_a_quick_one_comes_near_in_few_tries(power):
    for wanted, guess in itertools.product((0.03, 0.06, 0.15, 0.5, 0.9), (0.03, 0.06, 0.4, 1)):
        share_at = functools.partial(lambda needed, ratio: (needed / ratio) ** power, wanted)
        found, tried = searched(share_at, guess, 1)
        assert (found, len(tried)) == (wanted, len(set(tried)))
        found, tried = searched(share_at, guess, 1.25)
        assert wanted <= found <= 1.7 * wanted
        assert found in (*tried, 1)
        assert len(tried) <= 7
    assert searched(lambda _: 50, 0.06, 1.25) == (1, [0.06, 0.25, 0.9])


@pytest.mark.slow
def test_calibrate_writes_a_profile_that_meets_its_budget_and_that_serve_uses(llama, questions, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    questions.write_text(JSONL.replace('"answers": ["the"], ', ""), encoding="utf-8")
    common = [questions, "--model", llama, "--dtype", "float32"]
    profile = command_json("calibrate", *common, "--thorough", "--kl-budget", 0.05, "--limit", 4, cwd=tmp_path)[
        "profile"
    ]
    assert set(profile["ratios"]) == {"passages", "full-view", "digest"}
    assert "built-in look-alike text" in profile["calibration"]
    (ratio,) = profile["ratios"]["passages"].values()
    assert 0.05 < ratio < 1
    assert len(profile["scoring_layers"]) == 3
    (arm,) = command_json("eval", *common, "--selector", "passages", cwd=tmp_path)["sets"][0]["arms"]
    assert (arm["ratio"], arm["containment"]) == (pytest.approx(ratio, abs=0.01), None)
    assert arm["kl"]["value"] <= 0.05
    assert arm["outside_budget"] is None
    with serving(llama, tmp_path / "store") as client:
        store(client, DOCUMENTS)
        served = chat(client, documents=by_id(DOCUMENTS), blend={"mode": "blend"}).json()["blend"]["ratio"]
    assert served == pytest.approx(ratio, abs=0.01)

    line = ["calibrate", *common, "--ratios-only", "--selector", "passages", "--kl-budget", 0.5, "--limit", 4]
    again = command_json(*line, cwd=tmp_path)["profile"]
    assert max(again["ratios"].pop("passages").values()) < profile["ratios"].pop("passages").popitem()[1]
    assert {name for name in profile if again[name] != profile[name]} <= {"alike_ratio", "kl_budget", "calibration"}


@pytest.mark.slow
def test_eval_asks_about_look_alike_records_on_one_prefix_and_says_what_is_outside_the_budget(llama, tmp_path):
    line = ["eval", "--task", "look-alike", "two-records", "two-versions", "--task-tokens", 1000, "--limit", 6]
    line += ["--model", llama, "--cached-prefix", "--ratio", 0.1, 1]
    for found in command_json(*line, cwd=tmp_path)["sets"]:
        low, exact = found["arms"]
        assert "look-alike text, KL" in low["outside_budget"]
        assert exact["outside_budget"] is None
    assert all(answer["alike"] for answer in answers_in(tmp_path))
    assert "is outside the profile's budget" in (tmp_path / "kvblend-eval" / "eval.md").read_text()


@pytest.mark.parametrize(
    ("kl", "tally", "alike", "fault"),
    [
        (0.01, Tally(50, 5, 3), False, None),
        (0.01, Tally(50, 12, 1), False, "39 right answers"),
        (0.02, Tally(50, 0, 9), False, "KL 0.0200"),
        (0.2, Tally(30, 2, 9), True, None),
        (0.4, Tally(7, 0, 8), True, None),
        (0.2, Tally(30, 5, 3), True, "28 right answers"),
        (0.2, Tally(2, 0, 0), True, "KL 0.2000"),
    ],
)
def test_the_budget_counts_right_answers_as_well_as_kl(kl, tally, alike, fault):
    found = excess(kl, 0.012, tally, alike=alike)
    assert found.startswith(fault) if fault else found is None


@pytest.mark.parametrize("task", ["look-alike", "two-records", "two-versions"])
@pytest.mark.parametrize("tokens", [1200, 4000])
def test_a_generated_records_label_stands_in_the_record_that_its_question_names(task, tokens):
    questions = records.generate(task, 20, tokens, lambda document: len(document.text) // 4)
    assert len({(question.text, question.documents[0].text) for question in questions}) == 20
    for question in questions:
        names = re.findall(r"of the (?:boat |host )?([A-Z]\w+)", question.text)
        year = "".join(re.findall(r"\(\d+ version\)", question.text))
        for name, label in zip(names, question.answers, strict=True):
            (named,) = (one.text for one in question.documents if name in one.text and year in one.text)
            assert re.search(rf"\b{label}\b", named)
        assert 0.7 < sum(len(one.text) // 4 for one in question.documents) / tokens < 1.1


@pytest.mark.slow
def test_bench_times_every_contender_on_prompts_of_the_lengths_asked_for(llama, tmp_path):
    (tmp_path / "service").mkdir()
    (tmp_path / "service" / "__init__.py").write_text("raise SystemExit('The working folder has its own.')")
    with serving(llama, tmp_path / "peer") as peer:
        line = ["bench", "--model", llama, "--tokens", 400, 900, "--repeats", 2, "--ratio", 0.2, "--int8"]
        result = command_json(*line, "--peer-url", peer.base_url.join("/v1"), cwd=tmp_path)
    assert [length["tokens"] for length in result["lengths"]] == pytest.approx([400, 900], abs=25)
    rows = result["lengths"][1]["contenders"]
    assert [row["name"].split()[0] for row in rows] == ["blend", "blend", "full", "all", "stock", "peer"]
    assert all(len(row["first_token_runs"]) == 2 for row in rows)
    assert rows[0]["cached_tokens"] > 600 > 100 > max(rows[2]["cached_tokens"], rows[3]["cached_tokens"])
    assert {path.name for path in tmp_path.iterdir()} == {"peer", "service"}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("newline", ["\r\n", "\n\n", "\r"])
def test_questions_are_read_as_windows_saves_them(questions, encoding, newline):
    clean = read_questions(questions)
    questions.write_bytes(JSONL.replace("\n", newline).encode(encoding))
    assert read_questions(questions) == clean


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (JSONL.encode("cp1252"), "line 1: the file is not UTF-8"),
        (JSONL.encode() + b"{oops", "line 5"),
        (b'{"question": "?", "documents": [" "]}', "line 1: documents.0.text: is blank"),
        (b'{"documents": ["x"]}', "line 1: question"),
        (b'{"question": "?", "questions": ["?"], "documents": ["x"]}', "only one of the two"),
        (b'{"questions": [], "documents": ["x"]}', "line 1: questions"),
        (b'{"questions": [{"answers": ["a"]}], "documents": ["x"]}', "line 1: questions.0.question"),
        (b'{"question": "?", "documents": [{"title": "t"}]}', "line 1: documents.0: it needs a text"),
        (b'{"question": "?", "documents": [{"id": 7}]}', "'7' has no text.*--store"),
        (b'{"question": "?"}', "line 1: documents are needed.*--store"),
        (b"\n", "no questions"),
    ],
)
def test_a_bad_file_is_named_with_its_line(questions, content, cause):
    questions.write_bytes(content)
    with pytest.raises(UserError, match=cause):
        read_questions(questions)


def test_generated_tasks_can_be_solved_from_their_documents():
    def generated(task):
        for question in tasks.generate(task, 10, 3, 800, lambda document: len(document.text) // 4):
            yield question, " ".join(document.text for document in question.documents)

    for task in ("multi-key", "multi-value"):
        for question, context in generated(task):
            name = re.search(r"for (.*)\?", question.text)[1]
            assert re.findall(rf"for {name} is (\d+)", context) == question.answers
    for question, context in generated("variable-tracking"):
        value, assigned = (
            question.text.split()[-1].rstrip("?"),
            dict(re.findall(r"VAR (\w+) = (?:VAR )?(\w+)", context)),
        )
        while value in assigned:
            value = assigned[value]
        assert [value] == question.answers


def test_bench_times_a_configs_shape_with_random_weights(model_folder, tmp_path):
    config = shutil.copy(Path(model_folder("qwen3"), "config.json"), tmp_path)
    options = ["--tokens", "700", "--ratio", "0.2", "--repeats", "1", "--scratch", tmp_path]
    (length,) = command_json("bench", "--random-weights", "--model", config, *options)["lengths"]
    rows = {row["name"]: row for row in length["contenders"]}
    assert rows["blend from disk"]["cached_tokens"] == rows["blend from memory"]["cached_tokens"] == 24 + 515
    assert any(name.startswith("stock") for name in rows)


@pytest.mark.parametrize(("kl", "agreement", "counted"), [(0.01, 1, 0.01), (0.3, 1, 0.1), (0.3, 0.95, 0.3)])
def test_a_large_kl_counts_in_full_only_if_the_answer_changes(kl, agreement, counted):
    trial = Trial(kl, agreement, answer=[], seconds=0, ratio=0.1, computed=0.1, exact=False)
    assert counted_kl(trial, budget=0.02) == pytest.approx(counted)
