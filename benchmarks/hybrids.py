"""Ways to blend on a model with recurrent layers, compared on a small one that is trained for it.

python -m benchmarks.hybrids train FOLDER
python -m benchmarks.hybrids compare FOLDER
"""

import json
import random
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import typer
from torch import Tensor

from benchmarks import lookup_task
from blender.engine.runtime import Runtime
from blender.kernels.interface import DeltaInputs, DeltaRule, Runs
from blender.kernels.plain_recurrence import recur
from blender.kvcache.block_table import BlockTable
from blender.kvcache.segment_keys import Recipe
from blender.loading.checkpoint import Checkpoint
from blender.method.context import Context, ContextRows
from blender.method.selection import best_tokens
from blender.prompt import Needs, Prompt
from blender.runner import PrefillRows, Runner
from blender.settings import BlendSettings, MemorySettings, ModelSettings
from blender.specs import CacheSpec
from blender.startup import build_model
from blender.work import finish
from service.measure.trials.stored import precompute_all
from service.prompts.builder import PromptBuilder
from service.prompts.messages import Message
from storage.catalog.catalog import Catalog
from storage.document import Document
from storage.keys import Scope
from storage.kv.segment_store import SegmentStore

_SEAM = 8  # the tokens that HYPIC recomputes at each segment's start
_RATIO = 0.2

Fold = Callable[[int, Tensor], Tensor]
"""From a layer's number and its state, [heads, width], to the state that the next row meets."""

app = typer.Typer(add_completion=False)


def _run(rule: DeltaRule, inputs: DeltaInputs, rows: slice, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The rows' outputs and the state after them."""
    width = CacheSpec.delta_net(rule.heads, rule.key_width, rule.value_width, len(rule.taps)).width
    states, own = torch.zeros(2, rule.heads, width), DeltaInputs(*(part[rows] for part in inputs))
    states[0] = 0 if state is None else state
    if not len(own.qkv):
        return own.gates, states[0]
    return recur(rule, own, states, 0, Runs([len(own.qkv)], torch.tensor([[[0], [1]]]))), states[1]


class _Stored(PrefillRows):
    """A segment behind the lead-in, with what the two published methods would store of its recurrent layers."""

    def __init__(self, runtime: Runtime, lead_in: Sequence[int], segment: Sequence[int]) -> None:
        tokens, self._seam_end = torch.tensor([*lead_in, *segment]), len(lead_in) + _SEAM
        super().__init__(BlockTable.alone(runtime.model, len(tokens)), tokens, torch.arange(len(tokens)))
        self._ends: dict[int, tuple[Tensor, Tensor, Tensor]] = {}
        finish(Runner().run(self))

    def recur(self, layer: int, rule: DeltaRule, inputs: DeltaInputs) -> Tensor:
        """The end state is linear in the first one, so two runs past the seam give HYPIC's S and T."""
        outputs, end = _run(rule, inputs, slice(None))
        at_seam, size = _run(rule, inputs, slice(self._seam_end))[1], rule.key_width * rule.value_width

        def from_matrix(matrix: Tensor) -> Tensor:
            at_seam[:, :size] = matrix.flatten()
            return _run(rule, inputs, slice(self._seam_end, None), at_seam)[1][:, :size].view(-1, *matrix.shape)

        added = from_matrix(0 * (identity := torch.eye(rule.key_width)))
        self._ends[layer] = end, added, from_matrix(identity) - added
        return outputs

    def end(self, layer: int, state: Tensor) -> Tensor:
        return self._ends[layer][0]

    def composed(self, layer: int, state: Tensor) -> Tensor:
        end, added, transition = self._ends[layer]
        matrix = transition @ state[:, : (size := added[0].numel())].view(added.shape) + added
        return torch.cat([matrix.flatten(1), end[:, size:]], dim=1)


class _Folding(ContextRows):
    """A blend whose recurrent states are changed before the rows at or after some positions."""

    def __init__(self, context: Context, chosen: Tensor, folds: Mapping[int, Fold]) -> None:
        taken = chosen | context.fresh
        taken[: context.prompt.prefix] = True
        super().__init__(context, taken.nonzero()[:, 0], outputs=1)
        self._folds = {int((self.positions < at).sum()): fold for at, fold in folds.items()}

    def attend(self, layer: int, queries: Tensor, kv: Tensor | None) -> Tensor:
        self.context.place(layer)
        return super().attend(layer, queries, kv)

    def recur(self, layer: int, rule: DeltaRule, inputs: DeltaInputs) -> Tensor:
        outputs, state, start = [], None, 0
        for end in [*self._folds, len(self.positions)]:
            own, state = _run(rule, inputs, slice(start, end), state)
            state, start = self._folds[end](layer, state) if end in self._folds else state, end
            outputs.append(own)
        return torch.cat(outputs)


@dataclass(frozen=True)
class _Methods:
    runtime: Runtime
    lead_in: Sequence[int]

    def run(self, prompt: Prompt) -> Iterator[tuple[str, float, Tensor]]:
        """Each one's name, the share of the stored tokens that it recomputes, and its logits."""
        blend, unnamed = BlendSettings("blend", _RATIO, prefix_cache=False), replace(prompt, needs=Needs())
        for name, own, settings in (
            ("full prefill", prompt, BlendSettings("full")),
            ("kvblend", prompt, blend),
            ("kvblend, by the probe alone", unnamed, blend),
            ("kvblend, with nothing recomputed", prompt, replace(blend, ratio=0)),
        ):
            prefill = finish(self.runtime.prefiller.prefill(own, settings))
            prefill.cache.release()
            yield name, prefill.report.ratio, prefill.logits
        yield from self._published(prompt)

    def _published(self, prompt: Prompt) -> Iterator[tuple[str, float, Tensor]]:
        runtime, spans = self.runtime, prompt.spans
        stored = [_Stored(runtime, self.lead_in, span.segment) for span in spans]
        selector, lookups = runtime.planner.selector("full-view", prompt), runtime.planner.look_up(prompt)
        with BlockTable(runtime.pool) as cache:
            cache.reserve(0, len(prompt.tokens))
            with runtime.prefiller.open_context(prompt, lookups, cache) as context:
                finish(context.compute_prefix())
                scores, total = finish(selector.score(context)), int(context.stored.sum())
            starts = [at for span in spans for at in span.positions[:_SEAM]]
            seams = torch.zeros_like(context.stored).index_fill(0, torch.tensor(starts), True)
            composing = {span.positions.stop: own.composed for span, own in zip(spans, stored, strict=True)}
            from_last, count = {prompt.prefix: stored[-1].end}, round(_RATIO * total)
            scattered = best_tokens(scores, context.stored, count)
            named = best_tokens(scores, context.stored, count, prompt.needs.passages)
            for name, chosen, folds in (
                ("HYPIC", seams, composing),
                ("LinearKV", scattered, from_last),
                ("LinearKV, with the named passage whole", named, from_last),
            ):
                with runtime.prefiller.open_context(prompt, lookups, cache) as context:
                    finish(Runner().run(rows := _Folding(context, chosen, folds)))
                yield name, int(chosen.sum()) / total, rows.logits()


@app.command()
def train(folder: Path, steps: int = 1000, seed: int = 0) -> None:
    lookup_task.train(folder, steps, seed)


@app.command()
def compare(folder: Path, questions: int = 200) -> None:
    model, profile = build_model(Checkpoint.load(str(folder)), ModelSettings(str(folder), dtype="float32"))
    chance, builder = random.Random("report"), PromptBuilder(model.tokenizer, model.geometry.max_model_len)
    recipe = Recipe(" ".join(record.text for record in lookup_task.records(2, chance)))
    figures: dict[str, list[tuple[float, ...]]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as store, closing(Catalog(Path(store))) as catalog:
        segments, memory = SegmentStore(catalog.disk, 0), MemorySettings(64 << 20)
        runtime = Runtime.assemble(
            model, profile.model_copy(update={"shift": False}), segments, "float32", memory, recipe
        )
        methods = _Methods(runtime, model.tokenizer.encode(f"<s> {recipe.lead_in}", controls=True).ids)
        for _ in range(questions):
            asked = chance.choice(context := lookup_task.records(lookup_task.RECORDS, chance))
            field, value = chance.choice(list(asked.values.items()))
            message = Message("user", f"? {asked.name} {field}", [Document(record.text) for record in context])
            prompt = builder.chat([message], Scope()).prompt
            named = tuple(span.positions for span, one in zip(prompt.spans, context, strict=True) if one is asked)
            finish(precompute_all(runtime, prompt := replace(prompt, needs=Needs(named))))
            results = [(name, share, logits[0].log_softmax(0)) for name, share, logits in methods.run(prompt)]
            for name, share, own in results:
                kl = torch.kl_div(own, results[0][2], log_target=True).sum()
                figures[name].append((share, model.tokenizer.decode([int(own.argmax())]) == value, float(kl)))
    for name, rows in figures.items():
        means = (round(statistics.fmean(column), 3) for column in zip(*rows, strict=True))
        print(json.dumps({"method": name, **dict(zip(("recomputed", "right", "kl"), means, strict=True))}))


if __name__ == "__main__":
    app()
