"""The Triton kernels against the reference: on a GPU if there is one, and otherwise in Triton's interpreter."""

import importlib.util
import logging
import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from blender.kernels.gpu.checking import MismatchError, checked_kernels, compare
from blender.kernels.gpu.trials import KernelTrials
from blender.kernels.interface import PrefillMetadata, Rotation, Scoring
from blender.kernels.plain import PlainKernels
from blender.specs import BLOCK_TOKENS, CacheSpec

pytestmark = pytest.mark.slow

CPU = torch.device("cpu")
ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda") if ON_GPU else CPU
needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="triton is not installed")
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="there is no GPU")

SMALL = {
    "grouped": (CacheSpec(2, 2, 32), 6, Scoring(0.2, 32)),
    "capped-window": (CacheSpec(2, 1, 48, sliding_window=150), 2, Scoring(0.1, 48, cap=3.0)),
    "latent": (CacheSpec(1, 1, 40), 8, Scoring(0.2, 32)),
}
REAL = {
    "qwen3": (CacheSpec(2, 8, 128), 32, Scoring(128**-0.5, 128)),
    "gemma2": (CacheSpec(2, 4, 256, sliding_window=4096), 8, Scoring(256**-0.5, 256, cap=50.0)),
    "phi3": (CacheSpec(2, 32, 96, sliding_window=2047), 32, Scoring(96**-0.5, 96)),
    "width-80": (CacheSpec(2, 4, 80), 28, Scoring(80**-0.5, 80)),
    "deepseek": (CacheSpec(1, 1, 576), 128, Scoring(192**-0.5, 512)),
}
# The interpreter has no bfloat16 arithmetic.
CASES = (
    [(shape, dtype) for shape in SMALL | REAL for dtype in ("bfloat16", "float16", "float32")]
    if ON_GPU
    else [("grouped", "float16"), ("capped-window", "float32"), ("latent", "float16")]
)


def own_process(**environment):
    """Triton reads TRITON_INTERPRET as it is imported, so the kernels are only ever imported in other processes."""
    context = multiprocessing.get_context("spawn")
    return ProcessPoolExecutor(1, context, initializer=set_environment, initargs=(environment,))


def set_environment(environment):
    os.environ.update(environment)
    torch.set_num_threads(1)


@pytest.fixture(scope="module")
def run():
    with own_process(TRITON_INTERPRET="0" if ON_GPU else "1", PYTHONWARNINGS="ignore") as process:
        yield lambda function, *arguments: process.submit(function, *arguments).result()


@pytest.fixture(scope="module")
def run_compiler(tmp_path_factory):
    with own_process(TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path_factory.mktemp("triton"))) as process:
        yield lambda function, *arguments: process.submit(function, *arguments).result()


def triton_kernels(dtype, device=DEVICE):
    from blender.kernels.gpu.kernels import TritonKernels

    return TritonKernels(device, dtype)


def check(shape, dtype, fault=None):
    """The name of the kernels chosen, and the warnings given."""
    warnings, handler = [], logging.Handler()
    handler.emit = lambda record: warnings.append(record.getMessage())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(logging.getLogger("blender.kernels.gpu.checking"), "handlers", [handler])
        if fault:
            patch.setattr("blender.kernels.gpu.linear.launch", fault)
        spec, heads, scoring = (SMALL | REAL)[shape]
        return checked_kernels(DEVICE, getattr(torch, dtype), heads, [(spec, scoring)]).name, warnings


@needs_triton
@pytest.mark.parametrize(("shape", "dtype"), CASES)
def test_every_kernel_agrees_with_the_reference(run, shape, dtype):
    assert run(check, shape, dtype) == ("triton", [])


def do_nothing(*arguments):
    return None


def fail_to_launch(*arguments):
    raise RuntimeError("at 3:4\nout of shared memory")


@needs_triton
@pytest.mark.parametrize(
    ("fault", "cause"), [(do_nothing, "normalize differs from the reference"), (fail_to_launch, "out of shared memory")]
)
def test_a_faulty_kernel_falls_back_with_one_warning(run, fault, cause):
    name, (warning,) = run(check, "grouped", "float32", fault)
    assert name == "torch"
    assert cause in warning


def test_a_missing_triton_falls_back_with_one_warning():
    script = """
import sys, torch
sys.modules["triton"] = None
from blender.kernels.gpu.checking import CacheSpec, Scoring, checked_kernels
print(checked_kernels(torch.device("cpu"), torch.float32, 1, [(CacheSpec(2, 1, 16), Scoring(1.0, 16))]).name)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert result.stdout == "torch\n"
    assert result.stderr.count("Using plain torch") == 1
    assert "ModuleNotFoundError" in result.stderr


def rotated_queries():
    """As the runner rotates them: out of a fused projection, and into one block that is as long as the rows."""
    torch.manual_seed(0)
    heads, rows, width = 3, 37, 32
    fused = torch.randn(rows, heads + 2, width, device=DEVICE)
    fused[0] *= 1e6
    angles, order = torch.randn(rows, width // 2, device=DEVICE), torch.arange(rows, device=DEVICE)
    results = []
    for kernels in (triton_kernels(torch.float16), PlainKernels(DEVICE, torch.float16)):
        target = torch.empty(1, 1, heads, rows, width, dtype=torch.float16, device=DEVICE)
        rope = (Rotation(angles.cos(), angles.sin()), order.flip(0))
        kernels.store_kv(fused.transpose(0, 1)[None, :heads], target, order, rope)
        results.append(target.flatten().tolist())
    return results


@needs_triton
def test_queries_are_rotated_into_a_block_of_any_size_without_overflow(run):
    found, expected = run(rotated_queries)
    assert found == pytest.approx(expected, rel=2e-3, abs=1e-5)


def compile_for(capability):
    """Compiles in place of launching. Gives the kernels' names with their shared memory, at each of two lengths."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import JITFunction, driver

    target, launch, compiled = GPUTarget("cuda", capability, 32), JITFunction.run, {}
    driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: target, get_current_device=lambda: capability, get_current_stream=lambda _: 0
        )
    )

    def compile_only(function, *arguments, warmup, **options):
        binary = launch(function, *arguments, warmup=True, **options)
        compiled[binary.hash] = (binary.name, binary.metadata.shared, len(binary.asm["cubin"]))

    kernels, results = triton_kernels(torch.bfloat16, CPU), []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(JITFunction, "run", compile_only)
        for rows, tokens in ((19, 300), (32, 512)):
            trials = KernelTrials(CPU, torch.bfloat16, *REAL["qwen3"], rows, tokens)
            trials.linear("silu", kernels)
            trials.store_kv(torch.int8, kernels)
            trials.probe(torch.int8, kernels)
            trials.step(torch.bfloat16, kernels)
            results.append(list(compiled.values()))
    return results


@needs_triton
@pytest.mark.parametrize("capability", [80, 90])
def test_each_kernel_compiles_ahead_of_time_and_once_for_all_lengths(run_compiler, capability):
    first, second = run_compiler(compile_for, capability)
    assert {name for name, _, _ in first} == {"_normalize", "_gate", "_place", "attend", "merge", "find_peaks"}
    assert all(size > 0 and shared <= 99 * 1024 for _, shared, size in first)
    assert second == first


def mismatch_at_length(shape):
    try:
        compare(
            triton_kernels(torch.bfloat16), KernelTrials(DEVICE, torch.bfloat16, *REAL[shape], rows=2050, tokens=10_000)
        )
    except MismatchError as error:
        return str(error)
    return None


@needs_triton
@needs_gpu
@pytest.mark.parametrize("shape", ["qwen3", "gemma2"])
def test_the_kernels_agree_over_a_long_prompt(run, shape):
    assert run(mismatch_at_length, shape) is None


def attend_in_a_far_block():
    """Places one token past 2^31 numbers, and attends to it alone with waiting for the device forbidden."""
    kernels, (spec, heads, scoring) = triton_kernels(torch.bfloat16), REAL["qwen3"]
    pages = torch.empty(17_000, 2, spec.kv_heads, BLOCK_TOKENS, spec.width, dtype=kernels.dtype, device=DEVICE)
    token = torch.randn(2, spec.kv_heads, 1, spec.width, dtype=kernels.dtype, device=DEVICE)
    queries, peaks = token.new_ones(heads, 1, spec.width), torch.zeros(spec.kv_heads, 1, device=DEVICE)
    table, zero = torch.tensor([[len(pages) - 1], [0]], device=DEVICE)
    torch.cuda.set_sync_debug_mode("error")
    try:
        kernels.store_kv(token, pages, table * BLOCK_TOKENS)
        out = kernels.attend(queries, pages, PrefillMetadata(table, zero, zero, 1), scoring, peaks)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    written = torch.equal(pages[-1, :, :, :1], token)
    return written, float((out.view(spec.kv_heads, -1, spec.width) - token[1]).abs().max()), peaks.flatten().tolist()


@needs_triton
@needs_gpu
def test_a_pool_past_32_bit_offsets_is_reached_without_waiting_for_the_device(run):
    written, error, peaks = run(attend_in_a_far_block)
    assert written
    assert error < 1e-2
    assert peaks == pytest.approx([1.0] * len(peaks), abs=1e-3)
