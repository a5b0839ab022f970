"""Takes off the tags that a model puts around its answer after thinking, as Granite's <response>."""

from service.answers.reasoning import unfinished_tag


class AnswerUnwrapper:
    """The opening tag counts only at the text's start or right behind a thinking block, and the closing one last."""

    def __init__(self, tags: tuple[str, str], end_of_thinking: str) -> None:
        self._opening, self._closing = tags
        self._end_of_thinking = end_of_thinking
        self._held = ""
        self._tail = ""
        """The end of what has been sent ahead of the opening tag."""
        self._is_open = False

    def add(self, text: str, *, final: bool = False) -> str:
        """The text that is safe to send."""
        self._held += text
        sent = "" if self._is_open else self._up_to_opening()
        if self._is_open:
            sent += self._up_to_closing()
        if final and not (self._is_open and self._held.strip() == self._closing):
            sent += self._held
        return sent

    def _up_to_opening(self) -> str:
        sent = ""
        while True:
            before, tag, after = self._held.partition(self._opening)
            if not tag:
                safe = unfinished_tag(before, self._opening)
                before, after = before[:safe], before[safe:]
            self._held = after
            self._tail = (self._tail + before).rstrip()[-len(self._end_of_thinking) :]
            sent += before
            if not tag:
                return sent
            if self._tail in ("", self._end_of_thinking):
                self._is_open = True
                return sent
            self._tail = tag
            sent += tag

    def _up_to_closing(self) -> str:
        if self._held.rstrip().endswith(self._closing):
            safe = self._held.rindex(self._closing)
        else:
            safe = unfinished_tag(self._held, self._closing)
        sent, self._held = self._held[:safe], self._held[safe:]
        return sent
