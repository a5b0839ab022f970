import pytest
import torch
import transformers

from blender.engine.sampling import Sampler, sample
from blender.settings import Sampling


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0.5, 0.3, 0.2]),
        ({"top_p": 0.7}, [0.625, 0.375, 0]),
        ({"top_k": 2}, [0.625, 0.375, 0]),
        ({"top_k": 2, "top_p": 0.6}, [1, 0, 0]),
        ({"top_p": 0}, [1, 0, 0]),
        ({"temperature": 0.5}, [0.658, 0.237, 0.105]),
    ],
)
def test_tokens_are_drawn_with_the_chances_asked_for(options, expected):
    tokens, logits = [700, 3, 690], torch.full([777], -torch.inf)
    logits[tokens] = torch.tensor([0.5, 0.3, 0.2]).log()
    drawn = sample([Sampler(Sampling(seed=seed, **options), ()) for seed in range(1500)], logits.expand(1500, -1))
    assert [drawn.count(token) / 1500 for token in tokens] == pytest.approx(expected, abs=0.04)


def test_the_repetition_penalty_is_that_of_transformers():
    sampler, stock = (
        Sampler(Sampling(temperature=0, repetition_penalty=3), [1, 2]),
        transformers.RepetitionPenaltyLogitsProcessor(3.0),
    )
    for logits in torch.randn(30, 20, generator=torch.Generator().manual_seed(0)) - 1:
        expected = stock(torch.tensor([[1, 2, *sampler.tokens]]), logits[None]).argmax()
        sampler.tokens += sample([sampler], logits[None])
        assert sampler.tokens[-1] == expected


@pytest.mark.parametrize(("top_k", "top_p"), [(0, 0.3), (0, 0.9), (40, 0.7), (40, 1.0)])
def test_the_draws_follow_the_distribution_that_transformers_leaves(top_k, top_p):
    logits, rows = 3 * torch.randn(1, 600, generator=torch.Generator().manual_seed(1)), 4000
    kept = transformers.TopKLogitsWarper(top_k or 600)(None, logits / 1.5)
    expected = transformers.TopPLogitsWarper(top_p)(None, kept).softmax(-1)[0]
    samplers = [Sampler(Sampling(1, 1.5, top_p, seed, top_k=top_k), ()) for seed in range(rows)]
    found = torch.tensor(sample(samplers, logits.expand(rows, -1))).bincount(minlength=600) / rows
    assert not found[expected == 0].any()
    assert (found - expected).abs().max() < 0.025


def test_frequency_and_presence_penalties_count_the_answer_alone():
    sampler, logits = Sampler(Sampling(frequency_penalty=0.5, presence_penalty=1), [0]), torch.zeros(3)
    sampler.tokens += [1, 2, 2]
    sampler.change(logits)
    assert logits.tolist() == [0, -1.5, -2]


def test_a_seeded_row_depends_neither_on_its_batch_nor_on_that_batchs_rounding():
    kinds = [
        {},
        {"top_p": 0.2},
        {"top_k": 5},
        {"temperature": 0},
        {"top_k": 900, "top_p": 0.9, "repetition_penalty": 2},
    ]
    together, alone = ([Sampler(Sampling(seed=n, **kind), [7]) for n, kind in enumerate(kinds)] for _ in range(2))
    chance = torch.Generator().manual_seed(0)
    for logits in torch.randn(20, len(kinds), 30_000, generator=chance):
        rounded = logits + 1e-5 * torch.randn(logits.shape, generator=chance)
        assert sample(together, rounded) == [
            sample([one], row[None])[0] for one, row in zip(alone, logits, strict=True)
        ]


@pytest.mark.parametrize("options", [{"temperature": 0}, {}, {"top_p": 0.5, "top_k": 3}])
def test_only_the_row_that_is_not_numbers_gets_no_token(options):
    logits = torch.tensor([[0, 50.0, 0, 0], [0, 1, torch.nan, 0]])
    assert sample([Sampler(Sampling(**options), ()) for _ in logits], logits) == [1, None]
