"""Options that several commands share. Every option can also be set as KVBLEND_<OPTION>."""

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, get_args

import typer
from pydantic import ByteSize, TypeAdapter

from blender.settings import ComputeDtype, KVDtype


def option(flag: str, about: str, **details: Any) -> Any:
    variable = "KVBLEND_" + flag.partition("/")[0].removeprefix("--").replace("-", "_").upper()
    return typer.Option(flag, help=about, envvar=variable, **details)


def size(flag: str, about: str) -> Any:
    def parse(text: str) -> int:
        try:
            return min(int(TypeAdapter(ByteSize).validate_python(text)), 2**62)
        except ValueError as error:
            raise typer.BadParameter(f"{text!r} is not a size, such as 500MB or 2GiB.") from error

    return option(flag, about, parser=parse, metavar="SIZE")


def name(flag: str, about: str) -> Any:
    def parse(text: str) -> str:
        if not text.strip() or len(text) > 1024 or re.search("[\ud800-\udfff]", text):
            raise typer.BadParameter("a name is 1 to 1,024 characters of text, and not blank.")
        return text

    return option(flag, about, parser=parse, metavar="NAME")


def share(flag: str, about: str) -> Any:
    def parse(text: str) -> float:
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not 0 <= value <= 1:
            raise typer.BadParameter(f"{text!r} is not a number from 0 to 1.")
        return value

    return option(flag, about, parser=parse, metavar="0..1")


def choices(flag: str, about: str, literal: Any) -> Any:
    """For a repeatable option, where typer does not take a Literal."""
    names = get_args(literal)

    def parse(text: str) -> str:
        if text not in names:
            raise typer.BadParameter(f"{text!r} is not one of {', '.join(names)}.")
        return text

    return option(flag, f"{about} One of: {', '.join(names)}.", parser=parse, metavar="NAME")


def spread_lists(arguments: list[str], takes: dict[str, Callable[[str], bool]]) -> list[str]:
    """Rewrites `--ratio 0.1 0.2` as `--ratio 0.1 --ratio 0.2`. `takes` says which words continue each flag's list."""
    spread: list[str] = []
    for word in arguments:
        flag = spread[-2] if len(spread) > 1 else ""
        spread += [flag, word] if flag in takes and takes[flag](word) else [word]
    return spread


def printable(text: str) -> str:
    """Documents, their names and answers must not steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", text)


Model = Annotated[str, option("--model", "A Hugging Face name or a folder.")]
Device = Annotated[str, option("--device", "auto, cpu, cuda, cuda:1 and so on.")]
Dtype = Annotated[ComputeDtype, option("--dtype", "What the model computes in.")]
KvDtype = Annotated[
    KVDtype | None, option("--kv-dtype", "How KV is kept. The default is the store's own, and int8 for a new one.")
]
Store = Annotated[Path, option("--store", "The folder for documents and their KV.")]
MaxStoreSize = Annotated[
    int | None,
    size("--max-store-size", "Disk for KV, which the store remembers. Without it, `serve` allows at least 20GB."),
]
CacheSalt = Annotated[str, option("--cache-salt", "The KV serves only queries with this salt.")]
ProfilePath = Annotated[Path | None, option("--profile", "A profile from `calibrate`, in place of the model's own.")]
Int8 = Annotated[
    bool | None, option("--int8/--no-int8", "Blend with int8 linear layers. The default is the profile's.")
]
Json = Annotated[bool, option("--json", "Print one JSON object.")]
