"""A model of a config's shape with random weights, for timing without a download."""

import hashlib
import tempfile

import tokenizers
import torch
import transformers

from blender.kernels.choice import choose_device
from blender.loading.checkpoint import Checkpoint
from blender.loading.source import read_config
from blender.loading.weights import Weights
from blender.settings import Quantization
from blender.tokenizer.tokenizer import Tokenizer

_TEMPLATE = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"


def random_checkpoint(
    name: str, device: str, max_model_len: int | None = None, quantization: Quantization | None = None
) -> Checkpoint:
    """`name` is a config.json, its folder or a hub name. The weights are made on the device, in bfloat16."""
    config = read_config(name).get_text_config()
    vars(config).pop("quantization_config", None)
    config.max_position_embeddings = max(config.max_position_embeddings, max_model_len or 0)
    torch.manual_seed(0)
    with choose_device(device):
        source = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    fingerprint = hashlib.sha256(f"random {config.to_json_string()}".encode()).hexdigest()
    return Checkpoint(name, _byte_tokenizer(), Weights(source.requires_grad_(False).eval(), quantization), fingerprint)


def _byte_tokenizer() -> Tokenizer:
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({byte: number for number, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    with tempfile.TemporaryDirectory() as folder:
        transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=_TEMPLATE).save_pretrained(folder)
        return Tokenizer(folder)
