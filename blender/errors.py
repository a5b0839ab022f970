"""Why a model or a request cannot be run."""

from storage.errors import UserError


class ModelError(UserError):
    """The model cannot be loaded or served as asked."""


class CancelledError(Exception):
    """Nobody waits for this work any more."""
