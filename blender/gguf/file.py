"""A GGUF file's metadata and the places of its tensors."""

import struct
from contextlib import suppress
from pathlib import Path
from typing import Any

from gguf import GGUFEndian, GGUFReader, GGUFValueType, LlamaFileType, ReaderTensor

from blender.errors import ModelError

FLOAT_TYPES = ("F32", "F16", "BF16")
QUANTIZED_TYPES = ("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K")
_MAGIC = b"GGUF"
_LENGTH = struct.Struct("<Q")


def is_gguf(name: str | Path) -> bool:
    """By its first bytes, as Ollama's files have no extension. A missing or damaged one goes by its name."""
    with suppress(OSError, RuntimeError):
        if (path := Path(name).expanduser()).is_file():
            with path.open("rb") as file:
                if file.read(len(_MAGIC)) == _MAGIC:
                    return True
    return str(name).lower().endswith(".gguf") and not Path(name).is_dir()


class _Reader(GGUFReader):
    def _get_field_parts(self, orig_offs: int, raw_type: int) -> tuple[int, list[Any], list[int], list[GGUFValueType]]:
        """Steps over arrays. Only the tokenizer needs any, and reading those takes ten seconds and much memory."""
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        content, at = self.data.data, orig_offs + 12
        kind, count = struct.unpack_from("<IQ", content, orig_offs)
        if kind == GGUFValueType.STRING:
            for _ in range(count):
                at += _LENGTH.size + _LENGTH.unpack_from(content, at)[0]
        else:
            at += count * self.gguf_scalar_to_np[GGUFValueType(kind)](0).itemsize
        return at - orig_offs, [], [], [GGUFValueType.ARRAY]


class GgufFile:
    def __init__(self, name: str | Path) -> None:
        self.name, self.path = str(name), Path(name).expanduser()
        if not self.path.is_file():
            raise self.refusal("there is no such file. A GGUF file on a hub must be downloaded first")
        try:
            reader = _Reader(self.path)
            self.values: dict[str, Any] = {key: field.contents() for key, field in reader.fields.items() if field.data}
        except OSError as error:
            raise self.refusal(str(error.strerror)) from error
        except (ValueError, LookupError, ArithmeticError, struct.error) as error:
            raise self.refusal("it is damaged, cut short or no GGUF file. Download or convert it again") from error
        self.tensors: dict[str, ReaderTensor] = {tensor.name: tensor for tensor in reader.tensors}
        self.content = reader.data
        if reader.endianess != GGUFEndian.LITTLE:
            raise self.refusal("it is big-endian. Use the ordinary file")
        if self.values.get("split.count", 1) > 1:
            raise self.refusal("it is one part of several. Join them with `llama-gguf-split --merge`")

    def refusal(self, reason: str) -> ModelError:
        return ModelError(f"The model {self.name!r} cannot be loaded: {reason}.")

    def check_types(self) -> None:
        if others := sorted(self.types - {*FLOAT_TYPES, *QUANTIZED_TYPES}):
            raise self.refusal(
                f"it has {', '.join(others)} weights. Use a Q4_K_M, Q5_K_M, Q6_K, Q4_0, Q8_0, F16 or BF16 file"
            )

    @property
    def types(self) -> set[str]:
        return {tensor.tensor_type.name for tensor in self.tensors.values()}

    @property
    def form(self) -> str:
        """Such as Q4_K_M. A file that does not say is named after the type of most of its bytes."""
        names = {kind.value: kind.name.partition("_")[2] for kind in LlamaFileType}
        if stated := names.get(self.values.get("general.file_type", -1)):
            return stated
        return max(
            self.types, key=lambda kind: sum(t.n_bytes for t in self.tensors.values() if t.tensor_type.name == kind)
        )


def open_gguf(name: str | Path) -> GgufFile | None:
    """None for a model of any other kind."""
    return GgufFile(name) if is_gguf(name) else None
