"""Faults whose message is written for the user."""


class UserError(Exception):
    """The message names the cause, and is all that the user needs to see."""


class StoreError(UserError):
    """The store cannot be opened or written."""


class StoreFullError(StoreError):
    """The store's disk has no room left."""


class DamagedSegmentError(Exception):
    """A segment file is not what its key promises, or cannot be read. Only `lasting` damage gets it removed."""

    def __init__(self, key: str, reason: str, *, lasting: bool = True) -> None:
        super().__init__(f"segment {key} {reason}")
        self.key, self.lasting = key, lasting
