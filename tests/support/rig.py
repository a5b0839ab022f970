"""A blender on a tiny model, and prompts for it."""

import torch
import transformers

from blender.blender import Blender
from blender.model.model import Checkpoint
from blender.profile import cautious_profile
from service.evaluation.questions import sample_documents
from service.prompts.builder import PromptBuilder
from service.prompts.messages import Message
from storage.catalog import Catalog
from storage.document import Document
from storage.keys import Scope
from storage.segment_store import SegmentStore

DOCUMENTS = [Document(d.text[: 150 + 40 * n].strip(), d.id, d.title) for n, d in enumerate(sample_documents()[:4])]


class Rig:
    def __init__(
        self, folder, store, *, compiled=True, dtype="float32", kv_dtype="float32", memory=0, recipe=None, **profile
    ):
        checkpoint = Checkpoint(folder)
        self.model = checkpoint.build("cpu", dtype, compiled=compiled, int8=profile.get("int8", False))
        self.builder = PromptBuilder(checkpoint.tokenizer, checkpoint.geometry.window)
        settings = cautious_profile(folder, checkpoint.fingerprint, checkpoint.geometry.layers).model_copy(
            update=profile
        )
        self.blender = Blender(self.model, settings, SegmentStore(Catalog(store).disk, memory), kv_dtype, recipe=recipe)

    def store(self, documents=DOCUMENTS, scope=None):
        segments = [segment for document in documents for segment in self.builder.cut(document.body)]
        return [self.blender.precompute(scope or Scope(), segment.tokens) for segment in segments]

    def prompt(self, documents=DOCUMENTS, system="Be brief.", scope=None):
        messages = [Message("system", system)] if system else []
        messages.append(Message("user", "How many cars fit?", documents))
        return self.builder.chat(messages, scope or Scope()).prompt


def stock_pass(stock, tokens, start=0, **options):
    """Stock transformers' output, and its cache as [layers, 2, kv_heads, tokens, head_dim]."""
    cache = transformers.DynamicCache()  # without a config it keeps what has left a sliding window
    positions = torch.arange(start, start + len(tokens))[None]
    output = stock(torch.tensor([tokens]), position_ids=positions, cache=cache, use_cache=True, **options)
    return output, torch.stack([torch.cat([layer.keys, layer.values]) for layer in cache.layers])
