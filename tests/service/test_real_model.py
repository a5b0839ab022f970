"""SmolLM2-135M from end to end. The first run downloads it."""

from blender.loading.checkpoint import Checkpoint
from blender.profile import find_profile
from blender.settings import BlendSettings
from service.measure.questions.question import sample_documents
from tests.support import tiny
from tests.support.rig import Rig, stock_pass
from tests.support.servers import by_id, chat, server_process, serving, sources, store, text

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_kv_outlives_a_killed_server_and_answers_in_a_new_order(tmp_path):
    documents, question = sample_documents()[:6], "What is the Kittiwake built of?"
    with server_process(MODEL, tmp_path) as client:
        store(client, documents).raise_for_status()
        client.process.kill()
    with serving(MODEL, tmp_path) as client:
        shuffled = by_id(documents[n] for n in (4, 0, 3, 5, 2, 1))
        answer = chat(client, question, documents=shuffled, max_tokens=24, blend={"mode": "blend"})
    blend = answer.json()["blend"]
    assert sources(answer) == ["disk"] * 6
    assert (blend["mode"], blend["missed_tokens"]) == ("blend", 0)
    assert blend["reused_tokens"] > 200
    assert "alumin" in text(answer)


def test_full_prefill_in_float32_gives_stock_logits(tmp_path):
    rig = Rig(MODEL, tmp_path)
    expected = stock_pass(tiny.load_stock(MODEL), rig.prompt().tokens)[0].logits[0, -1]
    assert (rig.prefill(rig.prompt(), BlendSettings("full")).logits[0] - expected).abs().max() < 1e-4


def test_its_shipped_profile_is_found():
    assert find_profile("any name", Checkpoint.load(MODEL).fingerprint, 30, None).model == MODEL
