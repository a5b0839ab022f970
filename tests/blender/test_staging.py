"""Stored KV on its way to the device. The GPU path runs on stand-ins for streams; `make test-gpu` has real ones."""

from collections import deque

import pytest
import torch
from torch.overrides import TorchFunctionMode

from blender.settings import BlendSettings
from tests.support.rig import DOCUMENTS, TARGETS, Rig


class SlowCopyStream(TorchFunctionMode):
    """The slowest stream that CUDA allows: a copy that is started on it happens only once it is waited for."""

    def __init__(self):
        super().__init__()
        self.queued, self.done = deque(), 0

    def __torch_function__(self, function, types, arguments=(), options=None):
        if function is torch.Tensor.copy_:
            self.queued.append(arguments)
            return arguments[0]
        return function(*arguments, **options or {})

    def record_event(self):
        return self, self.done + len(self.queued)

    def wait_stream(self, other):
        """The compute stream is the CPU, which is never behind."""


class ComputeStream:
    def wait_event(self, event):
        stream, copies = event
        while stream.done < copies:
            target, source = stream.queued.popleft()
            target.copy_(source)
            stream.done += 1

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())


@pytest.mark.parametrize(("kv_dtype", "layers_a_run"), [("int8", 1), ("bfloat16", 3)])
@pytest.mark.parametrize("selector", ["full-view", "digest", "deviation"])
def test_a_blend_waits_for_each_layers_copy_and_keeps_whole_copies(
    model_folder, tmp_path, monkeypatch, selector, kv_dtype, layers_a_run
):
    monkeypatch.setattr("blender.kvcache.staging.LAYERS_A_RUN", layers_a_run)
    plain, rig = (Rig(model_folder("llama"), tmp_path, kv_dtype=kv_dtype, memory=size) for size in (0, 1 << 24))
    rig.store()
    prompt, settings = rig.prompt([*DOCUMENTS, DOCUMENTS[1]]), BlendSettings("blend", 0.2, selector)
    expected = plain.prefill(prompt, settings).logits

    stream = SlowCopyStream()
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "current_stream", lambda _: ComputeStream())
        patch.setattr(torch.cuda, "stream", lambda given: given)
        patch.setattr(torch.Tensor, "record_stream", lambda memory, _: memory.fill_(255))  # NaN until the copy comes
        patch.setattr(rig.runtime.prefiller._loader, "_stream", stream)
        torch.testing.assert_close(rig.prefill(prompt, settings).logits, expected, atol=1e-4, rtol=0)
    assert stream.done

    from_copies = rig.prefill(prompt, settings)
    assert {span.source for span in from_copies.report.spans} == {"memory"}
    torch.testing.assert_close(from_copies.logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("target", TARGETS)
def test_every_tier_gives_the_same_logits(llama, tmp_path, target):
    rig = Rig(llama, tmp_path, target, kv_dtype="int8", memory=1 << 24)
    rig.store()
    first, *later = (rig.prefill(rig.prompt(), BlendSettings("blend", 0.2)) for _ in range(3))
    for prefill in later:
        assert {span.source for span in prefill.report.spans} == {"memory"}
        torch.testing.assert_close(prefill.logits, first.logits, atol=1e-4, rtol=0)
