"""`kvblend eval`, `calibrate` and `bench`."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from blender.settings import (
    DEFAULT_MODEL,
    DEFAULT_RECORD_MODEL,
    KL_BUDGET,
    ComputeDtype,
    ModelSettings,
    SelectorName,
)
from service.cli import options
from service.cli.options import choices, option, share
from service.measure.calibration.effort import QUICK, THOROUGH
from service.measure.settings import ANSWER_TOKENS, BenchSettings, EvalSettings, StoreSource, Study, TaskName
from service.settings import DEFAULT_EMBEDDING_MODEL, EMBEDDING_HELP, RECORD_HELP
from storage.errors import UserError

_RESULTS = Path("kvblend-eval")

Files = Annotated[list[Path] | None, typer.Argument(help="JSONL files of questions and their documents.")]
Skip = Annotated[int, option("--skip", "Leave out each set's first questions.", min=0)]
Limit = Annotated[int | None, option("--limit", "At most this many questions of each set.", min=1)]
System = Annotated[str | None, option("--system", "The system prompt. An empty one leaves it to the chat template.")]
ReferenceDtype = Annotated[ComputeDtype, option("--reference-dtype", "What the full-prefill reference computes in.")]
Cache = Annotated[Path, option("--cache", "The folder for references, KV and finished trials.")]
Store = Annotated[Path | None, option("--store", "A store, for document ids and for questions without documents.")]
Tenant = Annotated[str, options.name("--tenant", "Whose documents in the store.")]
Collection = Annotated[str, options.name("--collection", "The store's collection.")]
TopK = Annotated[int, option("--top-k", "Passages to retrieve for a question without documents.", min=1, max=256)]
EmbeddingModel = Annotated[str, option("--embedding-model", EMBEDDING_HELP)]
RecordModel = Annotated[str, option("--record-model", RECORD_HELP)]
# The lists hold checked names; typer cannot take a list of a Literal.
Selectors = Annotated[list[str] | None, choices("--selector", "Repeatable.", SelectorName)]


def _names(given: list[str] | None) -> tuple[Any, ...]:
    return tuple(dict.fromkeys(given or ()))


def _source(context: typer.Context, *, searches: bool = False) -> StoreSource | None:
    """A command that `searches` the questions' own passages uses the embedding model without a store."""
    values = context.params
    if values["store"] is None:
        options.refuse(context, ["tenant", "collection", "top_k"], "needs --store")
        if not searches:
            options.refuse(context, ["embedding_model"], "needs --store")
        return None
    fields = ("tenant", "collection", "top_k", "embedding_model", "device")
    return StoreSource(Path(values["store"]), *(values[name] for name in fields))


def evaluate(
    context: typer.Context,
    files: Files = None,
    *,
    task: Annotated[
        list[str] | None, choices("--task", "A generated task, or another kind of request. Repeatable.", TaskName)
    ] = None,
    task_tokens: Annotated[int, option("--task-tokens", "The length of a task's context.", min=1)] = 4000,
    needles: Annotated[int, option("--needles", "A task's keys, values or variables.", min=1, max=64)] = 3,
    skip: Skip = 0,
    limit: Limit = None,
    kind: Annotated[
        list[str] | None, option("--kind", "Only the files' questions of this kind; --limit counts each. Repeatable.")
    ] = None,
    ratio: Annotated[list[float] | None, share("--ratio", "Force a blend, in place of auto. Repeatable.")] = None,
    selector: Selectors = None,
    qcfuse: Annotated[bool, option("--qcfuse", "Also run QCFuse's recipe as a baseline.")] = False,
    cached_prefix: Annotated[
        bool, option("--cached-prefix", "Ask each context's questions in a row, under auto with the prefix cache.")
    ] = False,
    timed: Annotated[int, option("--timed", "Time full prefill on this many questions of each set.", min=0)] = 5,
    alternatives: Annotated[
        bool, option("--alternatives/--no-alternatives", "Also answer in another order, and from fewer passages.")
    ] = True,
    stored_share: Annotated[float, share("--stored-share", "Of each context's passages, those with stored KV.")] = 1.0,
    answer_tokens: Annotated[
        int, option("--answer-tokens", "The most for an answer, with its thinking.", min=1, max=32768)
    ] = ANSWER_TOKENS,
    system: System = None,
    store: Store = None,
    tenant: Tenant = "default",
    collection: Collection = "default",
    top_k: TopK = 8,
    embedding_model: EmbeddingModel = DEFAULT_EMBEDDING_MODEL,
    record_model: RecordModel = DEFAULT_RECORD_MODEL,
    model: options.Model = DEFAULT_MODEL,
    quantization: options.Quantized = None,
    chat_template: options.ChatTemplate = None,
    device: options.Device = "auto",
    dtype: options.Dtype = "auto",
    kv_dtype: options.KvDtype = ModelSettings.kv_dtype,
    profile: options.ProfilePath = None,
    int8: options.Int8 = None,
    reference_dtype: ReferenceDtype = "float32",
    cache: Cache = _RESULTS / "cache",
    out: Annotated[Path, option("--out", "The folder for the table, the JSON and the plot.")] = _RESULTS,
    as_json: options.Json = False,
) -> None:
    """Compare blending's quality and first-token time with full prefill's."""
    if not files and not task:
        raise UserError("Give a JSONL file of questions, or --task.")
    if kind and not files:
        raise UserError("--kind selects among a file's questions, so it needs a JSONL file.")
    from service.measure.evaluation import comparison, write_up

    settings = ModelSettings(model, device, dtype, kv_dtype, profile, int8, quantization, chat_template)
    source = _source(context, searches=alternatives)
    study = Study(tuple(files or ()), skip, limit, system, settings, reference_dtype, cache, source, record_model)
    result = comparison.evaluate(
        EvalSettings(
            study=study,
            tasks=_names(task),
            task_tokens=task_tokens,
            needles=needles,
            selectors=_names(selector),
            ratios=tuple(dict.fromkeys(ratio or ())),
            qcfuse=qcfuse,
            cached_prefix=cached_prefix,
            timed=timed,
            kinds=_names(kind),
            answer_tokens=answer_tokens,
            stored_share=stored_share,
            alternatives=alternatives,
            embedding_model=embedding_model,
            out=out,
        )
    )
    print(json.dumps(result) if as_json else options.printable(write_up.markdown(result)))


def calibrate(
    context: typer.Context,
    files: Files = None,
    *,
    kl_budget: Annotated[float, share("--kl-budget", "The most for mean KL plus its standard error.")] = KL_BUDGET,
    selector: Selectors = None,
    ratios_only: Annotated[
        bool, option("--ratios-only", "Measure these selectors' ratios again, and keep the rest of the profile.")
    ] = False,
    thorough: Annotated[
        bool, option("--thorough", "More questions, remedies and selectors. It takes about ten times as long.")
    ] = False,
    skip: Skip = 0,
    limit: Limit = None,
    system: System = None,
    store: Annotated[Path | None, option("--store", "A store to fit on, and as for `eval`.")] = None,
    tenant: Tenant = "default",
    collection: Collection = "default",
    top_k: TopK = 8,
    embedding_model: EmbeddingModel = DEFAULT_EMBEDDING_MODEL,
    record_model: RecordModel = DEFAULT_RECORD_MODEL,
    model: options.Model = DEFAULT_MODEL,
    quantization: options.Quantized = None,
    chat_template: options.ChatTemplate = None,
    device: options.Device = "auto",
    dtype: options.Dtype = "auto",
    kv_dtype: options.KvDtype = ModelSettings.kv_dtype,
    profile: Annotated[Path | None, option("--profile", "A profile to take the other settings from.")] = None,
    int8: Annotated[bool | None, option("--int8/--no-int8", "By default, int8 is used if it measures well.")] = None,
    reference_dtype: Annotated[
        ComputeDtype | None,
        option("--reference-dtype", "Load a second copy in this dtype for full prefill. --thorough does, in float32."),
    ] = None,
    cache: Cache = _RESULTS / "cache",
    out: Annotated[Path | None, option("--out", "The file to write, if not the one that `serve` looks for.")] = None,
    as_json: options.Json = False,
) -> None:
    """Write a model's blend profile. It needs no labels, and without a file it uses built-in text."""
    from service.measure.calibration import command

    settings = ModelSettings(model, device, dtype, kv_dtype, profile, int8, quantization, chat_template)
    reference_dtype = reference_dtype or ("float32" if thorough else None)
    study = Study(
        tuple(files or ()), skip, limit, system, settings, reference_dtype, cache, _source(context), record_model
    )
    effort = THOROUGH if thorough else QUICK
    effort = replace(effort, selectors=_names(selector) or effort.selectors, questions=limit or effort.questions)
    found, path = command.calibrate(study, kl_budget, effort, out, ratios_only=ratios_only)
    if as_json:
        print(json.dumps({"path": str(path), "profile": found.model_dump(mode="json")}))
    else:
        print(f"{found.model_dump_json(indent=1, exclude={'correction': {'table'}})}\nWritten to {path}")


def bench(
    file: Annotated[Path | None, typer.Argument(help="A JSONL file to draw from, in place of built-in text.")] = None,
    *,
    tokens: Annotated[
        list[int] | None, option("--tokens", "Prompt lengths.", min=64, show_default="1000 4000 8000")
    ] = None,
    ratio: Annotated[float | None, share("--ratio", "The default is the profile's.")] = None,
    selector: Annotated[SelectorName | None, option("--selector", "The default is passages.")] = None,
    repeats: Annotated[int, option("--repeats", "Timed prompts at each length.", min=1)] = 3,
    stock: Annotated[bool, option("--stock/--no-stock", "Time stock transformers too, unless on GGUF.")] = True,
    peer_url: Annotated[list[str] | None, option("--peer-url", "An OpenAI-compatible server. Repeatable.")] = None,
    peer_api_key: Annotated[str | None, option("--peer-api-key", "The peers' API key.")] = None,
    random_weights: Annotated[
        bool, option("--random-weights", "Time the shape of --model's config.json, with nothing else to download.")
    ] = False,
    scratch: Annotated[Path, option("--scratch", "A folder on the disk to measure, for a temporary store.")] = Path(),
    model: options.Model = DEFAULT_MODEL,
    quantization: options.Quantized = None,
    chat_template: options.ChatTemplate = None,
    device: options.Device = "auto",
    dtype: options.Dtype = "auto",
    kv_dtype: options.KvDtype = ModelSettings.kv_dtype,
    profile: options.ProfilePath = None,
    int8: options.Int8 = None,
    as_json: options.Json = False,
) -> None:
    """Time the first token, decoding and precompute over HTTP, beside stock transformers and other servers."""
    if random_weights and (file or peer_url):
        raise UserError("--random-weights runs on random token ids, so it takes no file and no --peer-url.")
    from service.measure.benchmark import race

    settings = ModelSettings(model, device, dtype, kv_dtype, profile, int8, quantization, chat_template)
    lengths, peers = tuple(set(tokens or (1000, 4000, 8000))), tuple(peer_url or ())
    result = (race.benchmark_shape if random_weights else race.benchmark)(
        BenchSettings(file, settings, lengths, ratio, selector, repeats, stock, peers, peer_api_key, scratch)
    )
    print(json.dumps(result) if as_json else race.markdown(result))
