"""`kvblend plan`."""

import json
import re
from dataclasses import asdict
from typing import Annotated

import typer
from pydantic import ByteSize

from blender.settings import KVDtype
from blender.sizing.plan import Layers, MemoryPlan, make_plan
from blender.sizing.workload import RATIO, SEGMENT_TOKENS, CacheDtype, FloatDtype, Workload
from service.cli import options
from service.cli.amounts import CHARACTERS_A_TOKEN, duration, text_size
from service.cli.options import option
from storage.errors import UserError
from storage.headroom import DEFAULT_MAX_SIZE

_MOST = 10**15


def plan(
    model: Annotated[str, typer.Argument(help="A config.json, its folder, a .gguf file or a Hugging Face name.")],
    *,
    tokens: Annotated[
        list[int], option("--tokens", "A request's prompt and answer. Several make a mix of lengths.", min=1, max=_MOST)
    ],
    concurrency: Annotated[
        list[int] | None,
        option("--concurrency", "Requests at once: a total, or a count for each length.", min=1, max=_MOST),
    ] = None,
    dtype: Annotated[FloatDtype, option("--dtype", "What the model computes in.")] = "bfloat16",
    quantization: options.Quantized = None,
    kv_dtype: Annotated[
        KVDtype | None, option("--kv-dtype", "How KV is kept; int4 only on disk. The default is --dtype.")
    ] = None,
    indexer_dtype: Annotated[
        CacheDtype | None, option("--indexer-dtype", "How a sparse indexer's keys are kept. The default is the KV's.")
    ] = None,
    code_bits: Annotated[int, option("--code-bits", "Bits in a sparse decoding code.", min=0, max=_MOST)] = 0,
    tp: Annotated[int, option("--tp", "Tensor-parallel ranks, which divide the KV heads.", min=1)] = 1,
    dp: Annotated[int, option("--dp", "Data-parallel ranks, which divide the requests.", min=1)] = 1,
    speculative_tokens: Annotated[
        int, option("--speculative-tokens", "Draft tokens that lengthen each request.", min=0, max=_MOST)
    ] = 0,
    mtp: Annotated[bool, option("--mtp", "Count the multi-token prediction layers' KV.")] = False,
    images: Annotated[int, option("--images", "Images in each request.", min=0, max=_MOST)] = 0,
    image_size: Annotated[
        str | None, option("--image-size", "An image's pixels, such as 1024x768.", metavar="WxH")
    ] = None,
    corpus_tokens: Annotated[int | None, option("--corpus-tokens", "Tokens to store.", min=1, max=_MOST)] = None,
    segment_tokens: Annotated[
        int, option("--segment-tokens", "A stored segment's length.", min=1, max=_MOST)
    ] = SEGMENT_TOKENS,
    prefill_rate: Annotated[
        float | None, option("--prefill-rate", "Tokens prefilled a second, to find the disk bandwidth.", max=_MOST)
    ] = None,
    ratio: Annotated[
        float | None, options.share("--ratio", f"The share that is recomputed. The default is {RATIO}.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Size weights, KV memory and disk from a model's config. Activations are not included."""
    workload = Workload(
        tokens=tuple(tokens),
        concurrency=tuple(concurrency or ()),
        dtype=dtype,
        kv_dtype=kv_dtype,
        indexer_dtype=indexer_dtype,
        code_bits=code_bits,
        tp=tp,
        dp=dp,
        speculative_tokens=speculative_tokens,
        mtp=mtp,
        images=images,
        image_size=None if image_size is None else _pixels(image_size),
        corpus_tokens=corpus_tokens,
        segment_tokens=segment_tokens,
        prefill_rate=prefill_rate,
        ratio=ratio,
        quantization=quantization,
    )
    result = make_plan(model, workload)
    print(json.dumps(asdict(result)) if as_json else _report(result, workload))


def _pixels(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([1-9]\d{0,5})[xX]([1-9]\d{0,5})", text)):
        raise UserError(f"--image-size {text!r} is not a width and a height, such as 1024x768.")
    return int(match[1]), int(match[2])


def _describe(layers: Layers) -> str:
    return f"{layers.count} {layers.kind}" + (f", window {layers.window:,}" if layers.window else "")


def _what_fits(result: MemoryPlan, workload: Workload) -> str:
    def amount(tokens: float) -> str:
        taking = f", and takes {duration(tokens / workload.prefill_rate)} to compute" if workload.prefill_rate else ""
        return f"{text_size(tokens * CHARACTERS_A_TOKEN)}{taking}"

    fitting = DEFAULT_MAX_SIZE * workload.segment_tokens / result.segment_bytes
    said = f"A store's default cap of {DEFAULT_MAX_SIZE / 1e9:g} GB holds the KV of about {amount(fitting)}."
    said += f" The corpus is about {amount(workload.corpus_tokens)}." if workload.corpus_tokens else ""
    return said if workload.prefill_rate else f"{said} --prefill-rate adds how long that takes."


def _report(result: MemoryPlan, workload: Workload) -> str:
    here = sum(requests.count_per_device for requests in result.requests)
    rate = f"per second, to hide loading at ratio {workload.ratio or RATIO:g}"
    sections: dict[str, list[tuple[str, int | None]]] = {
        f"{result.model_type}, KV in {result.kv_dtype}": [
            ("weights", result.weight_bytes),
            (f"each token after {result.requests[0].tokens:,}", result.kv_bytes_per_token),
            *((f"a request of {each.tokens:,} tokens", each.bytes_per_request) for each in result.requests),
            ("a page in every layer", result.page_bytes),
            *((f"  in each of {_describe(each)}", each.page_bytes) for each in result.layers),
        ],
        f"Per device (devices: {result.devices}, requests on the busiest: {here:,})": [
            ("KV", result.kv_bytes),
            (f"pool, in pages of {result.page_tokens} tokens", result.pool_bytes),
            ("  of which codes", result.code_bytes or None),
            ("pool while the longest prompt is read", result.peak_pool_bytes),
        ],
        "Disk": [
            (f"a segment of {workload.segment_tokens:,} tokens", result.segment_bytes),
            (f"a corpus of {workload.corpus_tokens or 0:,} tokens", result.disk_bytes),
            (rate, result.disk_bytes_per_second),
        ],
    }
    lines = []
    for title, rows in sections.items():
        lines.append(title)
        for label, size in rows:
            if size is not None:
                lines.append(f"  {label:<52}{ByteSize(size).human_readable(separator=' '):>11}{size:>22,} B")
        lines.append("")
    lines.append(_what_fits(result, workload))
    if result.tokens_per_image:
        lines.append(f"An image is {result.tokens_per_image:,} tokens.")
    return "\n".join(lines + result.notes)
