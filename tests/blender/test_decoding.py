import pytest
import torch
import transformers

from blender.engine.sampling import Sampler
from blender.settings import Sampling


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0.5, 0.3, 0.2]),
        ({"top_p": 0.7}, [0.625, 0.375, 0]),
        ({"top_k": 2}, [0.625, 0.375, 0]),
        ({"top_p": 0}, [1, 0, 0]),
        ({"temperature": 0.5}, [0.658, 0.237, 0.105]),
    ],
)
def test_tokens_are_drawn_with_the_chances_asked_for(options, expected):
    sampler, logits = Sampler(Sampling(seed=0, **options), ()), torch.tensor([0.5, 0.3, 0.2]).log()
    drawn = [sampler.draw(logits) for _ in range(1500)]
    assert [drawn.count(token) / 1500 for token in range(3)] == pytest.approx(expected, abs=0.04)


def test_the_repetition_penalty_is_that_of_transformers():
    sampler, stock = (
        Sampler(Sampling(temperature=0, repetition_penalty=3), [1, 2]),
        transformers.RepetitionPenaltyLogitsProcessor(3.0),
    )
    for logits in torch.randn(30, 20, generator=torch.Generator().manual_seed(0)) - 1:
        expected = stock(torch.tensor([[1, 2, *sampler.tokens]]), logits[None]).argmax()
        assert sampler.draw(logits) == expected
