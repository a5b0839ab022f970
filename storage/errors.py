"""Faults whose message is written for the user."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager


class UserError(Exception):
    """The message names the cause, and is all that the user needs to see."""


class StoreError(UserError):
    """The store cannot be opened or written."""


class StoreFullError(StoreError):
    """There is no room left on the store's disk, or under its cap."""


class DoesNotFitError(StoreFullError):
    """A write was not begun, since evicting all that it may would not make room for it."""


class NoStoreError(StoreError):
    """A command that needs a store was pointed at none."""


class UnreachableError(StoreError):
    """A cluster's catalog or object store does not answer. The same work may succeed later."""


class NameTooLongError(UserError):
    """The catalog cannot index a document under its tenant, collection and id."""


class OutOfBoundsError(UserError):
    """A key that is bound to some documents was used to change others."""


class IdTakenError(UserError):
    """A file's document has an id that is stored from elsewhere."""


class DamagedSegmentError(Exception):
    """A segment file is not what its key promises, or cannot be read. Only `lasting` damage gets it set aside."""

    def __init__(self, key: str, reason: str, *, lasting: bool = True) -> None:
        super().__init__(f"segment {key} {reason}")
        self.key, self.reason, self.lasting = key, reason, lasting


@contextmanager
def writing_to_disk() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        kind = StoreFullError if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) else StoreError
        raise kind(f"The store cannot be written: {error.strerror}.") from error
