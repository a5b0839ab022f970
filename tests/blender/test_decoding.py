import pytest
import torch

from blender.decoding import decode
from blender.model.cache import KVCache
from blender.model.model import Checkpoint
from blender.model.runner import extend, no_pulse
from blender.settings import Sampling
from tests.support import tiny


@pytest.mark.parametrize(
    ("temperature", "top_p", "expected"),
    [(1, 1, [0.5, 0.3, 0.2]), (1, 0.7, [0.625, 0.375, 0]), (1, 0, [1, 0, 0]), (0.5, 1, [0.658, 0.237, 0.105])],
)
def test_tokens_are_drawn_with_the_chances_asked_for(llama, temperature, top_p, expected):
    model, logits = Checkpoint(llama).build("cpu"), torch.tensor([[0.5, 0.3, 0.2]]).log()
    drawn = [next(decode(model, None, 0, logits, Sampling(1, temperature, top_p, s), no_pulse))[0] for s in range(1500)]
    assert [drawn.count(token) / 1500 for token in range(3)] == pytest.approx(expected, abs=0.04)


def test_a_long_answer_outgrows_its_cache_and_ends_at_the_window(tmp_path):
    folder = tiny.save_model(tmp_path, max_position_embeddings=300, seed=2)
    model = Checkpoint(folder).build("cpu", "float32")
    object.__setattr__(model, "stop_tokens", frozenset())
    cache, prompt = KVCache(model, 3), [5, 6, 7]
    steps = list(decode(model, cache, 3, extend(model, cache, prompt, 0), Sampling(999, seed=0), no_pulse))
    assert len(steps) == 297
    expected = tiny.load_stock(folder)(torch.tensor([prompt + [token for token, _ in steps[:-1]]])).logits[0, 2:]
    torch.testing.assert_close(torch.cat([logits for _, logits in steps]), expected, atol=1e-4, rtol=0)
