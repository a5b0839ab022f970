"""What a search sees of a passage."""

from typing import NamedTuple


class Searched(NamedTuple):
    subject: str | None
    context: str | None
    text: str

    @property
    def body(self) -> str:
        if self.context and self.context not in self.text:
            return f"{self.context}\n{self.text}"
        return self.text

    @property
    def whole(self) -> str:
        return f"{self.subject}\n{self.body}" if self.subject else self.body
