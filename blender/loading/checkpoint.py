"""A model as it is found in its files, and the way from there to one that the runner can use."""

import hashlib
import logging
from dataclasses import replace
from pathlib import Path
from typing import Self

from blender.cache_folder import cache_folder
from blender.gguf.config import HYBRIDS
from blender.gguf.file import is_gguf, open_gguf
from blender.kernels.choice import choose_kernels
from blender.loading import source
from blender.loading.gguf_hybrids import HybridGgufWeights
from blender.loading.gguf_weights import GgufWeights
from blender.loading.mxfp4 import Mxfp4Weights
from blender.loading.quantized_cache import QuantizedCache
from blender.loading.self_check import check_against_source, source_kv
from blender.loading.weights import Weights
from blender.models.model import Model
from blender.profile import Profile, find_profile, read_tuned
from blender.prompt import LEAD_TOKENS
from blender.settings import Quantization
from blender.tokenizer.tokenizer import Tokenizer
from storage.allocator import release_freed_memory, resume_collection

_SHORTEST_WINDOW = 8192  # any less would shorten the lead-in, and so change all stored KV

log = logging.getLogger(__name__)


class Checkpoint:
    """`origin` identifies the files and picks the profile. `fingerprint` also covers --quantization, and keys KV."""

    def __init__(self, name: str, tokenizer: Tokenizer, weights: Weights, origin: str) -> None:
        self.name = name
        self.tokenizer = tokenizer
        self.weights = weights
        self.source = weights.source
        self.origin = self.fingerprint = origin
        if weights.quantization:
            self.fingerprint = hashlib.sha256(f"{origin} {weights.quantization}".encode()).hexdigest()
        self.geometry = weights.family.geometry(self.source.get_decoder())

    @classmethod
    def load(cls, name: str, quantization: Quantization | None = None, chat_template: str | None = None) -> Self:
        file = open_gguf(name)
        config = source.read_config(name, file)
        source.refuse_quantized(name, config)
        tokenizer = Tokenizer(name, file, chat_template)
        if file:
            reader = HybridGgufWeights if file.values["general.architecture"] in HYBRIDS else GgufWeights
            in_file = reader(file, config, tokenizer.vocabulary(), quantization)
            weights: Weights = in_file
            origin = in_file.fingerprint(has_unusual_start=tokenizer.has_unusual_start)
        else:
            if source.is_mxfp4(config):
                weights = Mxfp4Weights(name, config, quantization)
            else:
                weights = Weights(source.read_weights(name, config), quantization)
            origin = source.fingerprint(name, weights, tokenizer.vocabulary())
        checkpoint = cls(name, tokenizer, weights, origin)
        if quantization:
            weights.rounder.cache = QuantizedCache(cache_folder() / "quantized" / checkpoint.fingerprint)
        return checkpoint

    def shorten(self, tokens: int) -> None:
        """For a model that is to see no longer sequences, and so needs rotary tables only that long."""
        window = min(self.geometry.max_model_len, max(tokens + LEAD_TOKENS, _SHORTEST_WINDOW))
        self.geometry = replace(self.geometry, max_model_len=window)

    @property
    def norms(self) -> str:
        return source.norms_fingerprint(self.source)

    def profile(self, path: Path | None, *, own: bool = True, tuned: bytes | None = None) -> Profile:
        """`tuned` is what a server has kept for it, which comes after all others."""
        norms = self.norms if is_gguf(self.name) else None
        found = find_profile(self.name, self.origin, self.geometry.layers, path, own=own, norms=norms)
        if found.source != "none":
            return found
        return read_tuned(tuned) or found

    def build(self, device: str = "auto", dtype: str = "auto", *, int8: bool = False, compiled: bool = True) -> Model:
        """Raises ModelError if the result does not compute what transformers does."""
        resume_collection()
        geometry, weights = self.geometry, self.weights
        sources = list(zip(self.source.get_decoder().layers, geometry.specs, strict=True))
        attending = [sources[index] for index in geometry.attending]
        kinds = {(replace(spec, source=None), weights.family.scoring(layer.self_attn)) for layer, spec in attending}
        kernels = choose_kernels(device, dtype, geometry.heads, kinds, compiled=compiled)
        if weights.is_quantized and not kernels.has_int8:
            log.warning(
                "The %s weights are widened to %s: only the compiled CPU kernels keep them small.",
                weights.form,
                str(kernels.dtype).removeprefix("torch."),
            )
        # What needs the most room for a moment comes first, while the layers do not take any yet.
        expected = source_kv(weights, self.tokenizer, geometry)
        int8 = int8 and kernels.has_int8
        family = weights.family(weights, kernels, geometry.max_model_len, int8=int8)
        layers = []
        for layer, spec in sources:
            weights.release()
            layers.append(family.layer(layer, spec))
        ends = self.source.generation_config.eos_token_id
        stop_tokens = {self.tokenizer.end_token, *(ends if isinstance(ends, list) else [ends])}
        model = Model(
            name=self.name,
            fingerprint=self.fingerprint,
            weights=weights.form,
            tokenizer=self.tokenizer,
            kernels=kernels,
            geometry=geometry,
            embedding=family.embedding,
            embedding_scale=family.embedding_scale,
            layers=tuple(layers),
            head=family.head,
            logit_cap=family.logit_cap,
            stop_tokens=frozenset(token for token in stop_tokens if token is not None),
            sampling=source.sampling_defaults(self.source.generation_config),
            int8=int8,
        )
        weights.release()
        release_freed_memory()
        check_against_source(model, expected)
        return model
