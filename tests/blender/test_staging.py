"""The order of the GPU path's copies and waits, on stand-ins for CUDA's streams. `make test-gpu` runs the real ones."""

from contextlib import nullcontext
from unittest.mock import Mock

import pytest
import torch

from blender.settings import BlendSettings
from tests.support.rig import DOCUMENTS, TARGETS, Rig


@pytest.mark.parametrize("kv_dtype", ["int8", "bfloat16"])
@pytest.mark.parametrize("selector", ["full-view", "digest", "deviation"])
def test_layers_staged_in_runs_give_the_same_logits(model_folder, tmp_path, monkeypatch, selector, kv_dtype):
    monkeypatch.setattr("blender.kvcache.staging.LAYERS_A_RUN", 3)
    rig, settings, compute = (
        Rig(model_folder("llama"), tmp_path, kv_dtype=kv_dtype),
        BlendSettings("blend", 0.2, selector),
        Mock(),
    )
    rig.store()
    prompt = rig.prompt([*DOCUMENTS, DOCUMENTS[1]])
    expected = rig.prefill(prompt, settings).logits
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: compute)
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    monkeypatch.setattr(torch.Tensor, "record_stream", Mock())
    rig.runtime.prefiller._loader._stream = Mock(**{"record_event.side_effect": ["layers 0 to 2", "layer 3"]})
    torch.testing.assert_close(rig.prefill(prompt, settings).logits, expected)
    assert [call.args[0] for call in compute.wait_event.call_args_list][-2:] == ["layers 0 to 2", "layer 3"]


@pytest.mark.parametrize("target", TARGETS)
def test_every_tier_gives_the_same_logits(llama, tmp_path, target):
    rig = Rig(llama, tmp_path, target, kv_dtype="int8", memory=1 << 24)
    rig.store()
    first, *later = (rig.prefill(rig.prompt(), BlendSettings("blend", 0.2)) for _ in range(3))
    for prefill in later:
        assert {span.source for span in prefill.report.spans} == {"memory"}
        torch.testing.assert_close(prefill.logits, first.logits, atol=1e-4, rtol=0)
