"""Each set of kernels against float64 arithmetic written out in full."""

import functools
import platform

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from blender.kernels.choice import choose_kernels
from blender.kernels.compiler import load_library
from blender.kernels.interface import Norm, Projection, Sight
from blender.kernels.native import NativeKernels
from blender.kernels.plain import PlainKernels

ON_X86_LINUX = platform.machine() == "x86_64" and platform.system() == "Linux"
COMPILED = ["native-float32", "native-bfloat16", "haswell-float32"]
library = functools.cache(load_library)


def kernels_for(name):
    if name == "torch":
        return PlainKernels(torch.device("cpu"), torch.float32)
    architecture, dtype = name.split("-")
    if not ON_X86_LINUX or (dtype == "bfloat16" and not library(architecture).has_bfloat16()):
        pytest.skip(f"this machine does not run {name}")
    return NativeKernels(library(architecture), getattr(torch, dtype))


def error(found, expected):
    return float((found - expected).norm() / expected.norm())


def random_projection(outputs, inputs, gated, dtype):
    weight = (torch.randn(outputs * (1 + gated), inputs) / inputs**0.5).to(dtype)
    return Projection(weight, torch.randn(len(weight)), Norm(torch.rand(inputs) + 0.5, 1e-5), gated)


def project(projection, x):
    x = x.double() / (x.double().square().mean(-1, keepdim=True) + 1e-5).sqrt() * projection.norm.weight
    y = x @ projection.weight.double().T + projection.bias
    gate, up = y.chunk(2, -1) if projection.gated else (None, None)
    return gate * gate.sigmoid() * up if projection.gated else y


@pytest.mark.parametrize("name", ["torch", *COMPILED])
@given(
    rows=st.integers(1, 110),
    inputs=st.integers(8, 200),
    outputs=st.integers(8, 150),
    gated=st.booleans(),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
)
def test_a_linear_layer_of_any_shape_adds_its_result(name, rows, inputs, outputs, gated, dtype):
    torch.manual_seed(0)
    kernels, projection = kernels_for(name), random_projection(outputs, inputs, gated, dtype)
    x, before = torch.randn(rows, inputs), torch.randn(rows, outputs)
    found = kernels.linear(projection)(x, onto=before.clone())
    assert error(found, before + project(projection, x)) < (1e-2 if "bfloat16" in name else 1e-6)


@pytest.mark.parametrize("name", COMPILED)
def test_int8_holds_up_under_outlier_channels(name):
    torch.manual_seed(0)
    weight, x = torch.randn(96, 512), torch.randn(40, 512)
    x[:, 7] *= 300
    weight[:, 7] /= 300
    found = kernels_for(name).linear(Projection(weight), int8=True)(x, int8=True)
    step = x.abs().amax(-1, keepdim=True) / 127
    naive = (x / step).round() * step @ weight.T
    assert 0 < error(found, x @ weight.T) < error(naive, x @ weight.T) / 2


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("name", COMPILED)
def test_a_row_does_not_depend_on_its_batch(name, int8):
    torch.manual_seed(0)
    projection = random_projection(100, 192, True, torch.bfloat16)
    linear, x = kernels_for(name).linear(projection, int8=True), torch.randn(131, 192)
    x[5] *= 1000
    together = linear(x, int8=int8)
    assert torch.equal(together, torch.cat([linear(row[None], int8=int8) for row in x]))
    assert error(together, project(projection, x)) < 0.03


@pytest.mark.parametrize("name", ["torch", *COMPILED])
@given(
    slots=st.integers(1, 400),
    rows=st.sampled_from([1, 2, 23, 140]),
    group=st.sampled_from([1, 3, 4]),
    dim=st.sampled_from([16, 64, 80]),
    window=st.sampled_from([5, 120, 1000]),
    holes=st.booleans(),
    scored=st.booleans(),
)
def test_scattered_rows_attend_by_position(name, slots, rows, group, dim, window, holes, scored):
    torch.manual_seed(slots)
    kernels = kernels_for(name)
    last = torch.randperm(slots)[:rows].sort().values
    first = (last - window + 1).clamp(min=0)
    hidden = (torch.rand(slots) < 0.6).index_fill(0, last, False) if holes else None
    queries = 2 * torch.randn(2 * group, len(last), dim)
    keys, values = torch.randn(2, 2, slots + 3, dim).to(kernels.dtype)
    peaks = torch.zeros(2, slots) if scored else None

    found = kernels.attend(queries, keys, values, Sight(first, last, hidden), dim**-0.5, peaks)

    keys, values = (part[:, :slots].double().repeat_interleave(group, 0) for part in (keys, values))
    seen = (first[:, None] <= torch.arange(slots)) & (torch.arange(slots) <= last[:, None])
    seen &= ~hidden if holes else True
    weights = (queries.double() @ keys.mT * dim**-0.5).masked_fill(~seen, -torch.inf).softmax(-1)
    tolerance = 2e-2 if "bfloat16" in name else 1e-5
    assert error(found, (weights @ values).transpose(0, 1).flatten(1)) < tolerance
    if scored:
        assert error(peaks.amax(0), weights.amax((0, 1))) < tolerance


def test_without_a_compiler_plain_torch_is_used_and_the_log_says_why(monkeypatch, caplog):
    monkeypatch.setenv("CXX", "no-such-compiler")
    kernels = choose_kernels("cpu", "auto", 64)
    assert (kernels.name, kernels.dtype) == ("torch", torch.float32)
    assert "no-such-compiler" in caplog.text


@pytest.mark.skipif(not ON_X86_LINUX, reason="the compiled kernels are tested on x86-64 Linux")
def test_the_compiled_kernels_are_the_default_where_they_fit():
    assert choose_kernels("cpu", "auto", 64).name == "compiled"
    assert choose_kernels("cpu", "auto", 24).name == "torch"
    assert choose_kernels("cpu", "float16", 64).dtype == torch.float16
