"""A GGUF file's metadata and the places of its tensors."""

import struct
from contextlib import suppress
from pathlib import Path
from typing import Any

from gguf import GGML_QUANT_SIZES, GGUFEndian, GGUFReader, GGUFValueType, LlamaFileType, ReaderField, ReaderTensor

from blender.errors import ModelError
from blender.forms import Form
from blender.gguf.dialects import usual_tensors, usual_values
from blender.gguf.hub_files import download, is_on_hub, parts_of

FLOAT_TYPES = ("F32", "F16", "BF16")
HELD_AS = {
    "Q2_K": Form(6, minimums=True, nested=True),
    "Q3_K": Form(6, nested=True),
    "IQ4_NL": Form(8),
    "IQ4_XS": Form(8, nested=True),
    "MXFP4": Form(5),
    "IQ3_S": Form(5, nested=True),
    "IQ3_XXS": Form(6, nested=True),
    "IQ2_S": Form(6, nested=True),
    "IQ2_XS": Form(6, nested=True),
    "IQ2_XXS": Form(8, nested=True),
    "IQ1_M": Form(6, nested=True),
    "IQ1_S": Form(5, nested=True),
    "TQ1_0": Form(4, nested=True),
    "TQ2_0": Form(4, nested=True),
}
"""The types that the kernels have no form for, each with the smallest that holds it."""
QUANTIZED_TYPES = ("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K", *HELD_AS)
_OLLAMAS_FIRST_MXFP4 = 4
_OTHER_FILES = "Use another file, such as Q4_K_M or Q8_0"
_MAGIC = b"GGUF"
_LONGEST_LIST = 1024
_LENGTH = struct.Struct("<Q")


def is_gguf(name: str | Path) -> bool:
    """By its first bytes, as Ollama's files have no extension. A missing or damaged one goes by its name."""
    with suppress(OSError, RuntimeError):
        if (path := Path(name).expanduser()).is_file():
            with path.open("rb") as file:
                if file.read(len(_MAGIC)) == _MAGIC:
                    return True
    return is_on_hub(str(name)) or (str(name).lower().endswith(".gguf") and not Path(name).is_dir())


class _UnknownTypeError(Exception):
    """Its argument says so to the user."""


class _Reader(GGUFReader):
    def _build_tensors(self, start_offs: int, fields: list[ReaderField]) -> None:
        """The package would take a type that it does not know for damage."""
        for field in fields:
            *_, (kind,), _ = field.parts
            if kind == _OLLAMAS_FIRST_MXFP4 and "gptoss.block_count" in self.fields:
                raise _UnknownTypeError("its experts are in Ollama's first form of MXFP4. Pull the model again")
            if kind not in GGML_QUANT_SIZES:
                raise _UnknownTypeError(f"its tensor {field.name} is of the unknown type {kind}. {_OTHER_FILES}")
        super()._build_tensors(start_offs, fields)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> tuple[int, list[Any], list[int], list[GGUFValueType]]:
        """Steps over long arrays. Only the tokenizer needs any, and reading those takes ten seconds and much memory."""
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        content, at = self.data.data, orig_offs + 12
        kind, count = struct.unpack_from("<IQ", content, orig_offs)
        if count <= _LONGEST_LIST and kind not in (GGUFValueType.STRING, GGUFValueType.ARRAY):
            return super()._get_field_parts(orig_offs, raw_type)
        if kind == GGUFValueType.STRING:
            for _ in range(count):
                at += _LENGTH.size + _LENGTH.unpack_from(content, at)[0]
        else:
            at += count * self.gguf_scalar_to_np[GGUFValueType(kind)](0).itemsize
        return at - orig_offs, [], [], [GGUFValueType.ARRAY]


class GgufFile:
    """`values`, `lists` and `tensors` are the text model's, under llama.cpp's names, whoever wrote the file."""

    def __init__(self, name: str | Path) -> None:
        self.name = str(name)
        given = download(self.name) if is_on_hub(self.name) else Path(name).expanduser()
        self.paths = [given.with_name(part) for part in parts_of(given.name)] if given.name else [given]
        (reader, values), *others = map(self._read, self.paths)
        readers = [reader, *(other for other, _ in others)]
        tensors = {tensor.name: tensor for one in readers for tensor in one.tensors}
        values = usual_values(values, tensors)
        self.values = {key: value for key, value in values.items() if not isinstance(value, list)}
        self.lists: dict[str, list[Any]] = {key: value for key, value in values.items() if isinstance(value, list)}
        self.tensors = usual_tensors(self.values, tensors)
        self.contents = [one.data for one in readers]
        if (count := self.values.get("split.count") or 1) != len(self.paths):
            raise self.refusal(
                f"it is one of {count} parts. Keep them in one folder, as NAME-00001-of-{count:0>5}.gguf"
            )

    def _read(self, path: Path) -> tuple[GGUFReader, dict[str, Any]]:
        what = f"its part {path.name}" if len(self.paths) > 1 else "it"
        if not path.is_file():
            raise self.refusal(f"{what} is missing" if len(self.paths) > 1 else "there is no such file")
        try:
            reader = _Reader(path)
            values = {key: field.contents() for key, field in reader.fields.items() if field.data}
        except _UnknownTypeError as error:
            raise self.refusal(str(error)) from error
        except OSError as error:
            raise self.refusal(str(error.strerror)) from error
        except (ValueError, LookupError, ArithmeticError, struct.error) as error:
            raise self.refusal(f"{what} is damaged, cut short or no GGUF file. Download or convert it again") from error
        if reader.endianess != GGUFEndian.LITTLE:
            raise self.refusal("it is big-endian. Use the ordinary file")
        return reader, values

    def refusal(self, reason: str) -> ModelError:
        return ModelError(f"The model {self.name!r} cannot be loaded: {reason}.")

    def check_types(self) -> None:
        if others := sorted(self.types - {*FLOAT_TYPES, *QUANTIZED_TYPES}):
            raise self.refusal(f"it has {', '.join(others)} weights. {_OTHER_FILES}")

    @property
    def types(self) -> set[str]:
        return {tensor.tensor_type.name for tensor in self.tensors.values()}

    @property
    def weight_bytes(self) -> int:
        """In memory."""

        def size(tensor: ReaderTensor) -> int:
            form, inputs = HELD_AS.get(tensor.tensor_type.name), int(tensor.shape[0])
            return tensor.n_elements // inputs * form.row_bytes(inputs) if form else tensor.n_bytes

        return sum(map(size, self.tensors.values()))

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
