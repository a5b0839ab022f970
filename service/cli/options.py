"""Options that several commands share. Every option can also be set as KVBLEND_<OPTION>."""

import math
import os
import re
from collections.abc import Callable, Collection, Iterable
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, get_args

import typer
from pydantic import ByteSize, TypeAdapter

from blender.settings import ComputeDtype, KVDtype, Quantization
from storage.cluster.address import ClusterAddress
from storage.document import MAX_LABEL
from storage.errors import UserError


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


def ignore_service_links() -> None:
    """Kubernetes sets this for a service named kvblend."""
    if os.environ.get("KVBLEND_PORT", "").startswith("tcp://"):
        del os.environ["KVBLEND_PORT"]


def need_cluster_extra(flag: str, *modules: str) -> None:
    if not all(map(find_spec, modules)):
        raise UserError(f'{flag} needs the cluster extra. In a checkout: pip install ".[cluster]"')


def cluster_address(catalog: str | None, object_store: str | None) -> ClusterAddress | None:
    if not (catalog or object_store):
        return None
    if not (catalog and object_store):
        raise UserError("--catalog and --object-store go together.")
    need_cluster_extra("--catalog", "psycopg", "boto3")
    return ClusterAddress(catalog, object_store)


def given(context: typer.Context, names: Iterable[str], source: str = "COMMANDLINE") -> list[str]:
    """The flags among these parameters that were set there."""
    found = (name for name in names if getattr(context.get_parameter_source(name), "name", "") == source)
    return [f"--{name.replace('_', '-')}" for name in found]


def refuse(context: typer.Context, names: Collection[str], reason: str) -> None:
    """The environment may be a server's own, so only the command line and a config file are held to it."""
    flags = given(context, names) + given(context, names, "DEFAULT_MAP")
    if flags:
        raise UserError(f"{flags[0]} {reason}.")


def store_of(context: typer.Context) -> Path | ClusterAddress:
    """For a command that opens a store. A folder on the command line wins over a cluster in the environment."""
    values = context.params
    if given(context, ["store"]):
        refuse(context, ["catalog", "object_store"], "is for a cluster and --store for a folder. Give one of them")
    elif cluster := cluster_address(values["catalog"], values["object_store"]):
        refuse(context, {"max_store_size"} & values.keys(), "caps a folder. A cluster's object store has no cap")
        return cluster
    return Path(values["store"])


def printable(text: str) -> str:
    """Documents, their names and answers must not steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", text)


def _salt(text: str) -> str:
    if len(text) > MAX_LABEL:
        raise typer.BadParameter(f"a salt has {MAX_LABEL:,} characters at most.")
    return text


def _template(given: str) -> str:
    """As in vLLM, it is a file or the template itself."""
    try:
        text = given if "{{" in given or "{%" in given else Path(given).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise typer.BadParameter(f"{given!r:.200} cannot be read as UTF-8 text: {error}.") from error
    if "messages" not in text:
        raise typer.BadParameter(f"{given!r:.200} is no Jinja template of `messages`.")
    return text


Model = Annotated[str, option("--model", "A Hugging Face name, a folder, a .gguf file or OWNER/NAME:Q4_K_M.")]
ChatTemplate = Annotated[
    str | None,
    option("--chat-template", "A Jinja file, in place of the model's own.", parser=_template, metavar="FILE"),
]
Quantized = Annotated[Quantization | None, option("--quantization", "Keep a 16-bit model's weights in this form only.")]
Device = Annotated[str, option("--device", "auto, cpu, cuda, cuda:1 and so on.")]
Dtype = Annotated[ComputeDtype, option("--dtype", "What the model computes in.")]
KvDtype = Annotated[
    KVDtype | None, option("--kv-dtype", "How KV is kept. The default is the store's own, or else the profile's.")
]
Store = Annotated[Path, option("--store", "The folder for documents and their KV.")]
MaxStoreSize = Annotated[
    int | None,
    size("--max-store-size", "Disk for KV, which the store remembers. Without it, `serve` allows at least 20GB."),
]
CatalogUrl = Annotated[str | None, option("--catalog", "A cluster's PostgreSQL URL.")]
ObjectStore = Annotated[str | None, option("--object-store", "A cluster's s3://BUCKET/PREFIX. It reads AWS_* too.")]
RayAddress = Annotated[
    str | None, option("--ray-address", "A running Ray cluster, or auto. By default Ray is started on this machine.")
]
RayCpus = Annotated[
    int | None, option("--ray-cpus", "CPUs for each replica or worker. The default is an equal share of all.", min=1)
]
CacheSalt = Annotated[str, option("--cache-salt", "The KV serves only queries with this salt.", callback=_salt)]
ProfilePath = Annotated[Path | None, option("--profile", "A profile from `calibrate`, in place of the model's own.")]
Int8 = Annotated[
    bool | None, option("--int8/--no-int8", "Blend with int8 linear layers. The default is the profile's.")
]
Json = Annotated[bool, option("--json", "Print one JSON object.")]
