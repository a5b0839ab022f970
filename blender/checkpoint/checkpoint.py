"""A model as transformers loads it, and the way from there to one that the runner can use."""

from typing import Any, Self

from blender.checkpoint import source
from blender.checkpoint.assembly import Assembler, geometry_of, scoring_of
from blender.checkpoint.self_check import check_against_source
from blender.kernels.choice import choose_kernels
from blender.model.model import Model
from blender.model.tokenizer import Tokenizer


class Checkpoint:
    """Its fingerprint picks the profile, which says how to build it."""

    def __init__(self, name: str, tokenizer: Tokenizer, loaded: Any, fingerprint: str) -> None:
        self.name, self.tokenizer, self.source, self.fingerprint = name, tokenizer, loaded, fingerprint
        self.geometry = geometry_of(loaded.get_decoder())

    @classmethod
    def load(cls, name: str) -> Self:
        config, tokenizer = source.read_config(name), Tokenizer(name)
        loaded = source.read_weights(name, config)
        return cls(name, tokenizer, loaded, source.fingerprint(name, loaded, tokenizer.vocabulary()))

    def build(self, device: str = "auto", dtype: str = "auto", *, int8: bool = False, compiled: bool = True) -> Model:
        """Raises ModelError if the result does not compute what transformers does."""
        decoder, geometry = self.source.get_decoder(), self.geometry
        scoring = scoring_of(decoder.layers[0].self_attn)
        kernels = choose_kernels(device, dtype, geometry.specs[0], geometry.heads, scoring, compiled=compiled)
        int8 = int8 and kernels.has_int8
        assembler, ends = (
            Assembler(decoder, kernels, geometry.max_model_len, int8=int8),
            self.source.generation_config.eos_token_id,
        )
        stop_tokens = {self.tokenizer.end_token, *(ends if isinstance(ends, list) else [ends])}
        model = Model(
            name=self.name,
            fingerprint=self.fingerprint,
            tokenizer=self.tokenizer,
            kernels=kernels,
            geometry=geometry,
            embedding=decoder.embed_tokens.weight.to(kernels.device, copy=True),
            embedding_scale=getattr(decoder.embed_tokens, "scalar_embed_scale", 1.0),
            layers=tuple(map(assembler.layer, decoder.layers)),
            head=assembler.head(self.source.lm_head),
            logit_cap=getattr(self.source.config, "final_logit_softcapping", None),
            stop_tokens=frozenset(token for token in stop_tokens if token is not None),
            sampling=source.sampling_defaults(self.source.generation_config),
            int8=int8,
        )
        check_against_source(model, decoder)
        return model
