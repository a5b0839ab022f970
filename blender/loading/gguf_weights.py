"""A GGUF file's weights, under the names of a transformers model that holds none of its matrices."""

import hashlib
from functools import cached_property
from typing import Any

import gguf
import torch
import transformers
import xxhash
from torch import Tensor

from blender.gguf.config import has_unusual_attention
from blender.gguf.file import QUANTIZED_TYPES, GgufFile
from blender.kernels.blocks import Matrix, stack, widen
from blender.loading.gguf_blocks import unpack
from blender.loading.mappings import Mappings
from blender.loading.weights import Weights
from blender.settings import Quantization

_IN_A_LAYER = {
    "mlp.experts.down_proj": ("ffn_down_exps.weight",),
    "mlp.experts.gate_up_proj_bias": ("ffn_gate_exps.bias", "ffn_up_exps.bias"),
    "mlp.experts.down_proj_bias": ("ffn_down_exps.bias",),
    "self_attn.sinks": ("attn_sinks.weight",),
    "mlp.gate.weight": ("ffn_gate_inp.weight",),
    "experts.down_proj": ("ffn_down_exps.weight",),
    "router.scale": ("ffn_gate_inp.scale",),
    "router.per_expert_scale": ("ffn_down_exps.scale",),
    "layer_scalar": ("layer_output_scale.weight",),
}
# Their files have the rows of queries and keys reordered for a rotation that pairs neighbours.
_PAIRS_NEIGHBOURS = ("llama", "smollm3", "granite", "mistral3")
_SAMPLING = {
    "temperature": "temp",
    "repetition_penalty": "penalty_repeat",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
}
# A file names one end token, where the model's generation config may have had several.
_ENDS = (
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>"),
    *("<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>", "<|return|>", "<|call|>"),
)


class GgufWeights(Weights):
    def __init__(
        self, file: GgufFile, config: Any, vocabulary: dict[str, int], quantization: Quantization | None
    ) -> None:
        file.check_types()
        has_quantized_types = not file.types.isdisjoint(QUANTIZED_TYPES)
        if has_quantized_types and quantization:
            raise file.refusal(f"its weights are {file.form} already. Leave out --quantization")
        with torch.device("meta"):
            source = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        super().__init__(source.requires_grad_(False).eval(), quantization)
        self.form = quantization or file.form
        self.is_quantized = self.is_quantized or has_quantized_types
        self._file = file
        self._mappings = Mappings(content.ctypes.data for content in file.contents)
        self._architecture = file.values["general.architecture"]
        self._tensors = self._match()
        self._fill()
        source.generation_config = self._generation(vocabulary)

    def fingerprint(self, *, has_unusual_start: bool) -> str:
        digest = b""
        for path in self._file.paths:
            with path.open("rb") as content:
                digest += hashlib.file_digest(content, xxhash.xxh3_128).digest()
        if has_unusual_start or has_unusual_attention(self._file):
            digest += b"unusual"  # KV that stores have for such a file, without this mark, was computed wrongly
        return hashlib.sha256(digest).hexdigest()

    def _match(self) -> dict[str, list[gguf.ReaderTensor]]:
        """A tensor that is left over would be a feature that the runner ignores."""
        file = self._file
        found = {}
        for name, weight in self.named():
            own = self._names_in_file(name)
            missing = [one for one in own if one not in file.tensors]
            if missing:
                raise file.refusal(f"it has no tensor {missing[0]}")
            found[name] = [file.tensors[one] for one in own]
            for tensor in found[name]:
                if not self._fits(name, weight, tensor, len(own)):
                    raise file.refusal(f"its tensor {tensor.name} has another shape than its metadata says")
        used = {tensor.name for own in found.values() for tensor in own}
        others = [name for name in file.tensors if name not in used and not self._is_needless(name)]
        if others:
            raise file.refusal(f"its tensor {others[0]} is of a feature that is not supported")
        return found

    @cached_property
    def _usual_names(self) -> gguf.TensorNameMap:
        (architecture,) = (key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == self._architecture)
        return gguf.get_tensor_name_map(architecture, self.source.config.num_hidden_layers)

    def _names_in_file(self, name: str) -> list[str]:
        *_, layer, within = name.split(".", 3)
        if within.endswith("experts.gate_up_proj"):
            joined = f"blk.{layer}.ffn_gate_up_exps.weight"
            apart = [f"blk.{layer}.ffn_{part}_exps.weight" for part in ("gate", "up")]
            return [joined] if joined in self._file.tensors else apart
        own = [f"blk.{layer}.{part}" for part in _IN_A_LAYER.get(within, ())]
        own = own or [self._usual_names.get_name(name, try_suffixes=(".weight", ".bias")) or name]
        if self._architecture == "gpt-oss":
            return [one.replace("ffn_norm", "post_attention_norm") for one in own]
        return own

    def _fits(self, name: str, weight: Tensor, tensor: gguf.ReaderTensor, parts: int) -> bool:
        """Whether the tensor can be one of the weight's so many parts."""
        inputs = weight.shape[1] if name.endswith(self.family.transposed) else weight.shape[-1]
        is_as_wide = inputs == tensor.shape[0] * (parts if name.endswith("_proj_bias") else 1)
        return bool(is_as_wide and weight.numel() == parts * tensor.n_elements)

    def _is_needless(self, name_in_file: str) -> bool:
        return name_in_file.startswith("rope_")

    def _fill(self) -> None:
        """All that is no matrix goes into the source."""
        decoder = self.source.get_decoder()
        small = {}
        for name, weight in self.named():
            if not self.is_matrix(name, weight):
                small[name] = widen(self._read(name, weight, None)).float()
                if self._architecture in ("gemma2", "gemma3") and "norm" in name:
                    small[name] -= 1  # transformers adds this itself
        self.source.load_state_dict(small, strict=False, assign=True)
        decoder.rotary_emb = type(decoder.rotary_emb)(self.source.config)
        divisors = self._file.tensors.get("rope_freqs.weight")
        if divisors and self._architecture != "gemma4":
            decoder.rotary_emb.inv_freq /= widen(unpack(divisors))

    def _read(self, name: str, weight: Tensor, expert: int | None) -> Matrix:
        parts = [unpack(tensor, expert) for tensor in self._tensors[name]]
        if name.endswith("gate_up_proj_bias"):
            return torch.stack([widen(part) for part in parts], dim=-1).flatten(1)
        if self._architecture == "gpt-oss" and len(parts) > 1:  # its gate and up rows alternate
            return stack(parts)[torch.arange(2 * len(parts[0])).view(2, -1).T.flatten()]
        found = stack(parts) if len(parts) > 1 else parts[0]
        if self._architecture in _PAIRS_NEIGHBOURS and name.split(".")[-2] in ("q_proj", "k_proj"):
            head_width = self.source.get_decoder().layers[0].self_attn.head_dim
            pairs = torch.arange(len(found)).view(-1, head_width // 2, 2)
            return found[pairs.mT.flatten()]
        return found

    def _generation(self, vocabulary: dict[str, int]) -> Any:
        values = self._file.values
        ends = [values.get(f"tokenizer.ggml.{name}_token_id") for name in ("eos", "eot", "eom")]
        ends += self._file.lists.get("tokenizer.ggml.eos_token_ids", [])  # Ollama's
        usual = [end for end in _ENDS if end != "<|end|>" or "<|return|>" not in vocabulary]  # gpt-oss goes on after it
        stated = {name: values.get(f"general.sampling.{key}") for name, key in _SAMPLING.items()}
        return transformers.GenerationConfig(
            eos_token_id=[token for token in (*ends, *map(vocabulary.get, usual)) if token is not None],
            do_sample=True,
            **{name: round(value, 6) for name, value in stated.items() if value is not None},
        )
