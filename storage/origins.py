"""A document's origin names the one file that may replace or remove it. One that came over the API has none.

It is the file's absolute path, or `source:NAME/FILE` for a file in a source that has a name.
"""

from urllib.parse import unquote

_NAMED = "source:"


def named_source(name: str) -> str:
    """What the origins of its files start with."""
    escaped = name.replace("%", "%25").replace("/", "%2F")
    return f"{_NAMED}{escaped}/"


def given_source(name: str) -> str:
    """The same for a user's `--source`. An absolute path stands for the folder that was synced from there."""
    if name.startswith("/"):
        return name.rstrip("/") + "/"
    return named_source(name)


def describe(origin: str | None) -> str:
    if origin is None:
        return "a document that was stored over the API"
    if not origin.startswith(_NAMED):
        return origin
    name, file = _split(origin)
    return repr(file) if name == file else f"{file!r} of the source {name!r}"


def clash(name: str, holder: str | None, file: str | None = None) -> str:
    """Says that the id is taken, and the ways out. `file` is the refused file's path within its source."""
    message = f"the id {name!r} belongs to {describe(holder)}. To keep both, give an id prefix"
    message += " (--id-prefix, or `id_prefix` in an upload). To replace it, delete it first"
    if holder is None or file is None:
        return message
    source = _source_name(holder, file)
    return f"{message}, or if this is the same source, say so with --source {source!r} (`source` in an upload)"


def _source_name(origin: str, file: str) -> str:
    if origin.startswith(_NAMED):
        return _split(origin)[0]
    if origin.endswith(f"/{file}"):
        return origin.removesuffix(f"/{file}") or "/"
    return origin.rpartition("/")[0] or "/"


def _split(origin: str) -> tuple[str, str]:
    name, _, file = origin.removeprefix(_NAMED).partition("/")
    return unquote(name), file
