"""A runtime on a tiny model, and prompts for it."""

import functools
from typing import get_args

import torch
import transformers
from torch.nn.functional import pad

from blender.engine.runtime import Runtime
from blender.kvcache.block_table import BlockTable
from blender.kvcache.segment_keys import SegmentKeys
from blender.loading.checkpoint import Checkpoint
from blender.method.forms import stored_form
from blender.method.precompute import Precomputer
from blender.profile import cautious_profile, user_profile_path
from blender.runner import extend
from blender.settings import MemorySettings, TokenSelectorName
from blender.work import finish
from service.measure.questions.question import sample_documents
from service.measure.trials.stored import precompute
from service.prompts.builder import PromptBuilder
from service.prompts.messages import Message
from storage.catalog.catalog import Catalog
from storage.document import Document
from storage.durable import write_atomically
from storage.keys import Scope
from storage.kv.segment_store import SegmentStore
from storage.kv.segment_writer import SegmentWriter

DOCUMENTS = [Document(d.text[: 150 + 40 * n].strip(), d.id, d.title) for n, d in enumerate(sample_documents()[:4])]
# Where a test runs, as a device and whether the kernels are compiled ones. `make test-gpu` selects "cuda".
TARGETS = {"compiled": ("cpu", True), "torch": ("cpu", False)}
if torch.cuda.is_available():
    TARGETS |= {"cuda-triton": ("cuda", True), "cuda-plain": ("cuda", False)}


@functools.cache
def built(folder, target="compiled", dtype="float32", int8=False):
    device, compiled = TARGETS[target]
    model = Checkpoint.load(folder).build(device, dtype, compiled=compiled, int8=int8)
    assert target != "cuda-triton" or model.kernels.name == "triton"
    return model


def half_profile(name, fingerprint, layers):
    """As if every selector had been measured, and needed half of the tokens."""
    ratios = {selector: {1: 0.5} for selector in get_args(TokenSelectorName)}
    return cautious_profile(name, fingerprint, layers).model_copy(update={"ratios": ratios, "source": "given"})


def with_profile(folder):
    checkpoint = Checkpoint.load(folder)
    profile = half_profile(folder, checkpoint.origin, checkpoint.geometry.layers)
    write_atomically(user_profile_path(checkpoint.origin), profile.to_bytes())
    return folder


class Rig:
    def __init__(
        self,
        folder,
        store,
        target="compiled",
        *,
        dtype="float32",
        kv_dtype="float32",
        memory=0,
        pool=None,
        recipe=None,
        **profile,
    ):
        self.model = model = built(folder, target, dtype, profile.get("int8", False))
        self.builder = PromptBuilder(model.tokenizer, model.geometry.max_model_len)
        settings = half_profile(folder, model.fingerprint, model.geometry.layers).model_copy(update=profile)
        segments = SegmentStore(Catalog(store).disk, memory, memory if "cuda" in target else None)
        self.runtime = Runtime.assemble(model, settings, segments, kv_dtype, pool or MemorySettings(32 << 20), recipe)
        self.runtime.prefiller.runner.budget = 64  # in place of one that depends on this machine's speed
        self.writer = SegmentWriter(segments.disk)

    def prefill(self, prompt, settings):
        prefill = finish(self.runtime.prefiller.prefill(prompt, settings))
        if prompt.spans:  # a server would have what stands ahead of them
            ahead = prompt.tokens[: prompt.prefix]
            self.runtime.prefixes.keep(prompt.scope, ahead, prefill.cache, prefill.provenance, None)
        return prefill

    def store(self, documents=DOCUMENTS, scope=None):
        segments = [segment for document in documents for segment in self.builder.cut(document.body)]
        for segment in segments:
            finish(precompute(self.runtime, scope or Scope(), [segment.tokens]))
        return [self.runtime.segment_keys.key(scope or Scope(), segment.tokens) for segment in segments]

    def compute(self, tokens, recipe):
        segment_keys = SegmentKeys(self.model.fingerprint, self.model.geometry, recipe, "float32")
        precomputer = Precomputer(stored_form(self.model, "float32"), segment_keys, self.runtime.planner.profile)
        return finish(precomputer.compute(tokens))[0]

    def prompt(self, documents=DOCUMENTS, system="Be brief.", scope=None, question="How many cars fit?"):
        messages = [Message("system", system)] if system else []
        messages.append(Message("user", question, documents))
        return self.builder.chat(messages, scope or Scope()).prompt


def snapshot(cache, tokens):
    """[layers with KV of their own, planes, kv_heads, tokens, width]."""
    return stacked([cache.read(layer, tokens) for layer in kv_layers(cache.pool.config.model)]).cpu()


def kv_layers(model):
    return [layer for layer, spec in enumerate(model.geometry.specs) if spec.has_kv]


def stacked(layers):
    """Those with fewer or narrower heads are padded with zeros."""
    heads, width = (max(layer.shape[axis] for layer in layers) for axis in (1, 3))
    return torch.stack([pad(one, (0, width - one.shape[3], 0, 0, 0, heads - one.shape[1])) for one in layers])


def stock_pass(stock, tokens, start=0, **options):
    """Stock transformers' output, and its cache in the form of `snapshot`."""
    # Without a config it keeps what has left a sliding window.
    cache = transformers.DynamicCache(config=stock.config if hasattr(stock.config, "linear_key_head_dim") else None)
    positions = torch.arange(start, start + len(tokens))[None]
    output = stock(torch.tensor([tokens]), position_ids=positions, cache=cache, use_cache=True, **options)
    pairs = [[layer.keys, layer.values] for layer in cache.layers if hasattr(layer, "keys")]
    if stock.config.model_type == "deepseek_v2":
        pairs = [[latent, rotary[..., 0::2], rotary[..., 1::2]] for latent, rotary in pairs]
    return output, stacked([torch.cat(pair, dim=3 if "deepseek" in stock.config.model_type else 0) for pair in pairs])


def all_logits(model, tokens):
    return finish(extend(BlockTable.alone(model, len(tokens)), tokens, 0, outputs=len(tokens)))
