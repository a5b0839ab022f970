import pytest
import torch

from blender.specs import CacheSpec
from storage.kv import int4
from storage.kv.quantization import INT4, stored_width


@pytest.mark.parametrize("width", [16, 24, 64, 576])
def test_rounding_loses_what_theory_says_of_a_normal_distribution_whatever_the_channels_offsets(width):
    torch.manual_seed(width)
    spreads, means = torch.rand(2, 3, 1, width) * 4 + 1, torch.randn(2, 3, 1, width) * 50
    kv = torch.distributions.Laplace(means, spreads).sample([400]).squeeze(3).permute(1, 2, 0, 3)
    rows = int4.pack(kv, channels := int4.channels_of(kv))
    assert rows.shape[-1] == stored_width(width, INT4) == CacheSpec(1, 1, width).row_bytes("int4")
    lost = ((int4.unpack(rows, channels) - kv) / channels[:, :, :1]).square().mean()
    assert 0.005 < lost < 0.011  # Max (1960) gives 0.0095


def test_a_row_of_the_means_and_one_far_outside_come_back():
    channels = int4.channels_of(torch.randn(1, 1, 50, 32))
    kv = torch.cat([channels[:, :, 1:], 1e4 * torch.randn(1, 1, 1, 32)], 2)
    back = int4.unpack(int4.pack(kv, channels), channels)
    assert ((back - kv).norm(dim=-1) < 0.2 * kv.norm(dim=-1)).all()
