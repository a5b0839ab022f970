"""Each set of kernels against float64 arithmetic written out in full."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from blender.kernels.choice import choose_kernels
from blender.kernels.interface import (
    BlockSearch,
    DecodeMetadata,
    DeltaInputs,
    DeltaRule,
    Norm,
    PrefillMetadata,
    Projection,
    Rotation,
    Runs,
    Scoring,
    Shift,
)
from blender.kvcache.layouts import dtype_name, lay_out
from blender.specs import CacheSpec
from storage.kv import int4
from storage.kv.quantization import INT4, decode, encode
from tests.support.kernel_sets import COMPILED, ON_X86_LINUX, kernels_for

pytestmark = pytest.mark.usefixtures("several_threads")


def error(found, expected):
    return float((found - expected).norm() / expected.norm())


def random_projection(outputs, inputs, gated, dtype):
    weight = (torch.randn(outputs * (1 + bool(gated)), inputs) / inputs**0.5).to(dtype)
    return Projection(weight, torch.randn(len(weight)), Norm(torch.rand(inputs) + 0.5, 1e-5), gated or None)


def project(projection, x):
    x = x.double() / (x.double().square().mean(-1, keepdim=True) + 1e-5).sqrt() * projection.norm.weight
    y = x @ projection.weight.double().T + projection.bias
    if not projection.gate:
        return y
    gate, up = y.chunk(2, -1)
    return up * (
        gate * gate.sigmoid() if projection.gate == "silu" else torch.nn.functional.gelu(gate, approximate="tanh")
    )


@pytest.mark.parametrize("name", ["torch", *COMPILED])
@given(
    rows=st.integers(1, 110),
    inputs=st.integers(8, 200),
    outputs=st.integers(8, 150),
    gated=st.sampled_from([None, "silu", "gelu"]),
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
    projection = random_projection(100, 192, "silu", torch.bfloat16)
    linear, x = kernels_for(name).linear(projection, int8=True), torch.randn(131, 192)
    x[5] *= 1000
    together = linear(x, int8=int8)
    assert torch.equal(together, torch.cat([linear(row[None], int8=int8) for row in x]))
    assert error(together, project(projection, x)) < 0.03


class Paged:
    """Random KV for two sequences of `tokens`, in shuffled blocks. Slots that hold none of it hold NaN."""

    def __init__(self, kernels, tokens, dim, latent, layout, int8, absent=None):
        spec, count = CacheSpec(1, 1, dim + 16) if latent else CacheSpec(2, 2, dim), -(-tokens // 64)
        dtype = torch.int8 if int8 else kernels.dtype
        buffer = torch.empty(2 * count, 2 * spec.page_bytes(dtype_name(dtype)), dtype=torch.uint8)
        self.pages = lay_out(layout, spec, 2, buffer, dtype)[1]
        self.pages.fill_(-1 if int8 else torch.nan)
        self.tables, self.spec, self.dim, self.kv = torch.randperm(2 * count).view(2, count), spec, dim, []
        at = torch.arange(tokens) if absent is None else (~absent).nonzero()[:, 0]
        for table in self.tables:
            kv = torch.randn(spec.planes, spec.kv_heads, len(at), spec.width)
            kernels.store_kv(kv, self.pages, table[at // 64] * 64 + at % 64)
            held = decode(self.pages[table].permute(1, 2, 0, 3, 4).flatten(2, 3)[:, :, :tokens]).double()
            assert error(held[:, :, at], kv) < 0.02
            self.kv.append(held.nan_to_num(0))

    def attention(self, sequence, queries, seen, cap):
        """seen: [kv_heads or 1, rows, tokens]. Returns the output and the weights."""
        group = len(queries) // self.spec.kv_heads
        keys, values = (plane.repeat_interleave(group, 0) for plane in (self.kv[sequence][0], self.kv[sequence][-1]))
        scores = queries.double() @ keys.mT * self.dim**-0.5
        scores = cap * (scores / cap).tanh() if cap else scores
        seen = seen.expand(self.spec.kv_heads, -1, -1).repeat_interleave(group, 0)
        weights = scores.masked_fill(~seen, -torch.inf).softmax(-1)
        return (weights @ values[..., : self.dim]).transpose(0, 1).flatten(1), weights


# Without VNNI the queries and the weights have 7 bits, which doubles the error.
INT8_ATTENTION_ERROR = 0.08
GEOMETRY = {
    "tokens": st.integers(1, 400),
    "group": st.sampled_from([1, 3, 4]),
    "dim": st.sampled_from([16, 64, 80]),
    "latent": st.booleans(),
    "layout": st.sampled_from(["layer-major", "block-major", "head-major"]),
    "int8": st.booleans(),
}
SIGHTS = {"window": st.sampled_from([5, 120, 1000]), "cap": st.sampled_from([None, 3.0])}


@pytest.mark.parametrize("name", ["torch", *COMPILED])
@given(
    tokens=st.integers(1, 700),
    width=st.sampled_from([16, 64, 80]),
    half=st.sampled_from([0, 6, 8]),
    terms=st.sampled_from([1, 7]),
    kept=st.sampled_from([INT4, torch.int8, torch.float16, torch.bfloat16, torch.float32]),
)
def test_placing_adds_each_tokens_weighted_vectors_and_then_turns_its_key(name, tokens, width, half, terms, kept):
    torch.manual_seed(tokens)
    kernels, kv, half = kernels_for(name), torch.randn(2, 3, tokens, width), half or width // 2
    channels = int4.channels_of(torch.randn(2, 3, 9, width)) if kept == INT4 else None
    source = encode(kv, kept) if channels is None else int4.pack(kv, channels)
    shift = Shift(torch.randn(2, 3, 9, width), torch.randint(9, (tokens, terms)), torch.randn(tokens, terms))
    positions, angles = torch.randperm(900)[:tokens].sort().values, torch.randn(900, half)
    slots, start = torch.randperm(15)[positions // 64] * 64 + positions % 64, width - 2 * half
    pages = torch.zeros(15, 2, 3, 64, width, dtype=kernels.dtype)
    kernels.store_kv(source, pages, slots, (Rotation(angles.cos(), angles.sin(), start), positions), shift, channels)

    rows = decode(source) if channels is None else int4.unpack(source, channels)
    expected = rows.double() + (shift.table[:, :, shift.indices].double() * shift.weights[..., None]).sum(3)
    rotated = torch.complex(*expected[0, ..., start:].chunk(2, -1)) * (1j * angles[positions].double()).exp()
    expected[0, ..., start:] = torch.cat([rotated.real, rotated.imag], -1)
    assert error(pages[slots // 64, :, :, slots % 64].permute(1, 2, 0, 3), expected) < (
        4e-3 if "bfloat16" in name else 1e-6
    )
    assert pages.flatten(1, 2).any(3).any(1).sum() == tokens


@pytest.mark.parametrize(
    ("name", "in_int8"), [*((name, False) for name in ["torch", *COMPILED]), *((name, True) for name in COMPILED)]
)
@given(**GEOMETRY, **SIGHTS, rows=st.sampled_from([1, 2, 23, 140]), holes=st.booleans(), scored=st.booleans())
def test_scattered_rows_attend_by_position(
    name, in_int8, tokens, group, dim, latent, layout, int8, window, cap, rows, holes, scored
):
    torch.manual_seed(tokens)
    kernels, last = kernels_for(name), torch.randperm(tokens)[:rows].sort().values
    first, end = (last - window + 1).clamp(min=0), int(last[-1]) + 1
    key_mask = (torch.rand(end) < 0.6).index_fill(0, last, False) if holes else None
    paged = Paged(kernels, end, dim, latent, layout, int8, key_mask)
    queries = 2 * torch.randn(paged.spec.kv_heads * group, len(last), paged.spec.width)
    peaks = torch.zeros(paged.spec.kv_heads, end) if scored else None

    metadata = PrefillMetadata(paged.tables[0], first, last, end, key_mask, in_int8)
    found = kernels.attend(queries, paged.pages, metadata, Scoring(dim**-0.5, dim, cap), peaks)

    seen = (first[:, None] <= torch.arange(end)) & (torch.arange(end) <= last[:, None]) & (~key_mask if holes else True)
    expected, weights = paged.attention(0, queries, seen[None], cap)
    tolerance = INT8_ATTENTION_ERROR if in_int8 else 2e-2 if "bfloat16" in name else 1e-5
    assert error(found, expected) < tolerance
    assert not scored or error(peaks.amax(0), weights.amax((0, 1))) < tolerance


@pytest.mark.parametrize(
    ("name", "in_int8"), [*((name, False) for name in ["torch", *COMPILED]), *((name, True) for name in COMPILED)]
)
@given(**GEOMETRY, rows=st.sampled_from([1, 23, 140]))
def test_rows_attend_to_the_start_of_a_list_of_keys(name, in_int8, tokens, group, dim, latent, layout, int8, rows):
    torch.manual_seed(tokens)
    kernels, last = kernels_for(name), torch.randperm(tokens)[:rows].sort().values
    keys = torch.randperm(tokens)[: int(last[-1]) + 1]
    paged = Paged(kernels, tokens, dim, latent, layout, int8, torch.ones(tokens).bool().index_fill(0, keys, False))
    queries = 2 * torch.randn(paged.spec.kv_heads * group, len(last), paged.spec.width)
    metadata = PrefillMetadata(paged.tables[0], torch.zeros_like(last), last, len(keys), int8=in_int8, keys=keys)
    seen = torch.zeros(1, len(last), tokens, dtype=torch.bool)
    seen[0][:, keys] = torch.arange(len(keys)) <= last[:, None]
    found = kernels.attend(queries, paged.pages, metadata, Scoring(dim**-0.5, dim))
    tolerance = INT8_ATTENTION_ERROR if in_int8 else 2e-2 if "bfloat16" in name else 1e-5
    assert error(found, paged.attention(0, queries, seen, None)[0]) < tolerance


@pytest.mark.parametrize("name", ["torch", *COMPILED])
def test_a_heads_sink_takes_its_share_of_the_weight_in_every_kind_of_attention(name):
    torch.manual_seed(0)
    kernels, sinks, last = kernels_for(name), torch.linspace(-2, 9, 6), torch.arange(110, 150)
    paged, first = Paged(kernels, 150, 32, False, kernels.layout, False, None), torch.zeros_like(last)
    queries, scoring = torch.randn(len(sinks), len(last), 32), Scoring(32**-0.5, 32, sinks=tuple(sinks.tolist()))
    keys, seen = paged.kv[0][0], torch.arange(150) <= last[:, None]
    scores = queries.double() @ keys.repeat_interleave(len(sinks) // len(keys), 0).mT * scoring.scale
    totals = (scores.exp() * seen).sum(2)
    shares = (totals / (totals + sinks.exp()[:, None])).T.repeat_interleave(32, 1)
    expected = paged.attention(0, queries, seen[None], None)[0] * shares
    tolerance = 2e-2 if "bfloat16" in name else 1e-5
    for int8 in (False, True):
        found = kernels.attend(
            queries, paged.pages, PrefillMetadata(paged.tables[0], first, last, 150, None, int8), scoring
        )
        assert error(found, expected) < (INT8_ATTENTION_ERROR if int8 else tolerance)
    metadata = DecodeMetadata(paged.tables[:1], first[:1], last[:1], 150)
    assert error(kernels.step(queries[:, :1].contiguous(), paged.pages, metadata, scoring), expected[:1]) < tolerance


@pytest.mark.parametrize("name", COMPILED)
def test_int8_attention_holds_up_beside_a_sink_and_outlier_channels(name):
    """A sink takes nearly all of the weight and has a tiny value, so the result comes from the small weights."""
    torch.manual_seed(0)
    kernels, kv, queries = kernels_for(name), torch.randn(2, 1, 200, 64), torch.randn(1, 50, 64)
    kv[0, :, :, 5] *= 10
    queries[:, :, 5], queries[:, :, 9], kv[0, :, 0, 9] = queries[:, :, 5] / 10, 4, 18
    kv[1, :, 0] /= 1000
    pages, last = torch.zeros(4, 2, 1, 64, 64, dtype=kernels.dtype), torch.arange(150, 200)
    kernels.store_kv(kv, pages, torch.arange(200))
    both = (PrefillMetadata(torch.arange(4), last * 0, last, 200, int8=int8) for int8 in (True, False))
    found = [kernels.attend(queries, pages, metadata, Scoring(1 / 8, 64)) for metadata in both]
    assert 0 < error(*found) < INT8_ATTENTION_ERROR


@pytest.mark.parametrize("name", ["torch", *COMPILED])
@given(**GEOMETRY, **SIGHTS)
def test_a_step_attends_each_row_to_its_own_sequence(name, tokens, group, dim, latent, layout, int8, window, cap):
    torch.manual_seed(tokens)
    kernels, last = kernels_for(name), torch.tensor([tokens // 3, tokens - 1])
    paged, first = Paged(kernels, tokens, dim, latent, layout, int8), (last - window + 1).clamp(min=0)
    queries = 2 * torch.randn(paged.spec.kv_heads * group, 2, paged.spec.width)
    found = kernels.step(
        queries, paged.pages, DecodeMetadata(paged.tables, first, last, tokens), Scoring(dim**-0.5, dim, cap)
    )
    for row in range(2):
        seen = (first[row] <= torch.arange(tokens)) & (torch.arange(tokens) <= last[row])
        assert error(found[row], paged.attention(row, queries[:, row, None], seen[None, None], cap)[0]) < 1e-5


@pytest.mark.parametrize("name", ["torch", *COMPILED])
@given(**GEOMETRY, bits=st.sampled_from([64, 128, 256]), reduction=st.sampled_from(["min", "mean"]))
def test_a_sparse_step_attends_to_the_blocks_nearest_by_hamming_distance(
    name, tokens, group, dim, latent, layout, int8, bits, reduction
):
    torch.manual_seed(tokens)
    kernels, last = kernels_for(name), torch.tensor([tokens // 3, tokens - 1])
    paged, counts = Paged(kernels, tokens, dim, latent, layout, int8), (last // 16 + 1).clamp(max=torch.tensor([4, 7]))
    heads, matrix = paged.spec.kv_heads, torch.randn(paged.spec.width, bits)
    queries, codes = (
        torch.randn(heads * group, 2, paged.spec.width),
        torch.zeros(heads, len(paged.pages) * 64, bits // 8).byte(),
    )
    for table in paged.tables:
        kernels.hash_keys(paged.pages, (table[:, None] * 64 + torch.arange(64)).flatten()[:tokens], matrix, codes)
    metadata = DecodeMetadata(paged.tables, torch.zeros_like(last), last, tokens)

    chosen = kernels.choose(queries, matrix, codes, metadata, BlockSearch(counts, int(counts.max()), 1, 2, reduction))
    found = kernels.step(queries, paged.pages, metadata, Scoring(dim**-0.5, dim), chosen)

    for row, end in enumerate(last.tolist()):
        wanted = queries[:, row].double().view(heads, group, -1).mean(1, keepdim=True) @ matrix.double() > 0
        distances = (wanted != (paged.kv[row][0, :, : end + 1] @ matrix.double() > 0)).sum(2)
        for own, picked in zip(distances, chosen[row].tolist(), strict=True):
            scores = [int(block.min() if reduction == "min" else block.sum()) for block in own.split(16)]
            best = sorted(range(len(scores)), key=lambda b: scores[b] if 1 <= b < len(scores) - 2 else -1)
            assert picked == sorted(best[: counts[row]]) + [-1] * int(counts.max() - counts[row])
        seen = (torch.arange(tokens) // 16 == chosen[row, :, :, None]).any(1) & (torch.arange(tokens) <= end)
        assert error(found[row], paged.attention(row, queries[:, row, None], seen[:, None], None)[0]) < 1e-5


def choose(dtype, width):
    return choose_kernels("cpu", dtype, 1, [(CacheSpec(2, 1, width), Scoring(1, width))])


def test_without_a_compiler_plain_torch_is_used_and_the_log_says_why(monkeypatch, caplog):
    monkeypatch.setenv("CXX", "no-such-compiler")
    kernels = choose("auto", 64)
    assert (kernels.name, kernels.dtype) == ("torch", torch.float32)
    assert "no-such-compiler" in caplog.text


@pytest.mark.skipif(not ON_X86_LINUX, reason="the compiled kernels are tested on x86-64 Linux")
def test_the_compiled_kernels_are_the_default_where_they_fit():
    assert choose("auto", 64).name == "compiled"
    assert choose("auto", 24).name == "torch"
    assert choose("float16", 64).dtype == torch.float16


def delta_net(rule, inputs, head):
    """A token at a time, from a state of zeros."""
    width, values, group = rule.key_width, rule.value_width, rule.heads // rule.key_heads
    padded = torch.nn.functional.pad(inputs.qkv.double(), (0, 0, len(rule.taps) - 1, 0))
    mixed = sum(tap * padded[n : n + len(inputs.qkv)] for n, tap in enumerate(rule.taps))
    queries, keys, own = (mixed * mixed.sigmoid()).split([rule.key_heads * width] * 2 + [rule.heads * values], dim=1)
    matrix, outputs = torch.zeros(width, values).double(), []
    for row, steps in enumerate(inputs.steps.double()):
        query, key = (one[row].view(-1, width)[head // group] for one in (queries, keys))
        query, key = (one / (one @ one + 1e-6).sqrt() for one in (query, key))
        matrix *= (1 + (steps[rule.heads + head] + rule.decay_bias[head]).exp()) ** -rule.decay_rates[head]
        matrix += steps[head].sigmoid() * key.outer(own[row].view(-1, values)[head] - key @ matrix)
        output, gate = query @ matrix / width**0.5, inputs.gates[row].view(-1, values)[head]
        outputs.append(output / (output.square().mean() + 1e-6).sqrt() * rule.norm.weight * gate * gate.sigmoid())
    return torch.stack(outputs)


@pytest.mark.parametrize("name", ["torch", *(name for name in COMPILED if "bfloat16" not in name)])
@pytest.mark.parametrize(
    ("width", "values", "taps", "ends"), [(16, 48, 4, [1, 1, 2, 75, 80]), (32, 16, 2, [7]), (128, 128, 4, [9, 10, 11])]
)
def test_the_delta_rule_goes_on_from_each_runs_state(name, width, values, taps, ends):
    torch.manual_seed(0)
    rates, norm, rows = torch.tensor([0.01, 0.1, 1, 60]), Norm(torch.rand(values) + 0.5, 1e-6), ends[-1]
    rule = DeltaRule(2, width, torch.randn(taps, 4 * (width + values)), rates, torch.randn(4), norm)
    inputs = DeltaInputs(*(torch.randn(rows, columns) for columns in (4 * (width + values), 4 * values, 8)))
    blocks = torch.randperm(2 * len(ends) + 2).view(-1, 2)
    states = torch.full((blocks.numel(), 4, CacheSpec.delta_net(4, width, values, taps).width), torch.nan)[:, :3]
    states[blocks[0]] = 0
    runs = Runs(ends, torch.stack([blocks[:-1], blocks[1:]], dim=1))
    found = kernels_for(name).recur(rule, inputs, states, 1, runs)
    assert error(found, torch.cat([delta_net(rule, inputs, head) for head in range(4)], dim=1)) < 2e-5
    assert not states[blocks[0]].any()
    assert states[blocks[1:]].isnan().all(3).flatten(1).tolist() == [[True, *[False] * 4, True]] * len(ends)
