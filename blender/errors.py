"""Why a model or a request cannot be run."""

from collections.abc import Iterator
from contextlib import contextmanager

from storage.errors import UserError


class ModelError(UserError):
    """The model cannot be loaded or served as asked."""


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Turns whatever the hub client, transformers or safetensors raise into one line."""
    try:
        yield
    except ModelError:
        raise
    except Exception as error:
        cause = " ".join(str(error).strip().splitlines()[:1]) or type(error).__name__
        raise ModelError(f"The model {name!r} cannot be loaded: {cause}") from error


class RulesError(UserError):
    """A request's format or other rules for its tokens cannot be kept."""


class PoolFullError(Exception):
    """The pool has too few free blocks for now."""


class EngineStoppedError(Exception):
    """The engine's loop has died, and nothing more will be computed."""
