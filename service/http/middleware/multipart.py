"""Streams a multipart form's files to a folder."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import aiofiles
from fastapi import Request
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from service.errors import RequestError
from storage.errors import writing_to_disk

_LONGEST_FIELD = 1 << 16
_MOST_FIELDS = 16

_Event = dict[bytes, bytes] | bytes
"""The options of a part's Content-Disposition, or some of its bytes."""


@dataclass
class Form:
    fields: dict[str, str] = field(default_factory=dict)
    file_names: list[str] = field(default_factory=list)
    """As the client gave them. They are never paths here: each file lies in the folder under its index."""


async def read_form(request: Request, folder: Path, most_files: int) -> Form:
    form = Form()
    texts: dict[str, bytes] = {}
    name = ""
    async with AsyncExitStack() as opened:
        file = None
        async for event in _events(request):
            if isinstance(event, dict):
                await opened.aclose()
                file = None
                name = event.get(b"name", b"").decode(errors="replace")
                if name == "file":
                    form.file_names.append(event.get(b"filename", b"").decode(errors="backslashreplace"))
                    if len(form.file_names) > most_files:
                        message = f"An upload may have {most_files} files at most (--max-precompute-documents)."
                        raise RequestError(message, param="file", code="too_many_documents")
                    path = folder / str(len(form.file_names) - 1)
                    with writing_to_disk():
                        file = await opened.enter_async_context(aiofiles.open(path, "wb"))
                elif name in texts or len(texts) == _MOST_FIELDS or b"filename" in event:
                    raise RequestError(f"The part {name!r:.80} is repeated or not known. Name each file's part `file`.")
                else:
                    texts[name] = b""
            elif file:
                with writing_to_disk():
                    await file.write(event)
            elif len(texts[name]) + len(event) > _LONGEST_FIELD:
                raise RequestError(f"The field {name!r:.80} is over {_LONGEST_FIELD:,} bytes.")
            else:
                texts[name] += event
    form.fields = {name: text.decode(errors="replace") for name, text in texts.items()}
    return form


class _Collector:
    """Turns the parser's callbacks into events. A header may come in pieces."""

    def __init__(self) -> None:
        self.events: list[_Event] = []
        self.has_ended = False
        self._headers: dict[bytes, bytes] = {}
        self._name = b""
        self._value = b""

    def callbacks(self) -> Any:
        return {
            "on_part_begin": self._headers.clear,
            "on_header_field": self._add_to_name,
            "on_header_value": self._add_to_value,
            "on_header_end": self._end_header,
            "on_headers_finished": self._begin_content,
            "on_part_data": self._add_content,
            "on_end": self._end,
        }

    def _add_to_name(self, data: bytes, start: int, end: int) -> None:
        self._name += data[start:end]

    def _add_to_value(self, data: bytes, start: int, end: int) -> None:
        self._value += data[start:end]

    def _end_header(self) -> None:
        self._headers[self._name.lower()] = self._value
        self._name = b""
        self._value = b""

    def _begin_content(self) -> None:
        _, options = parse_options_header(self._headers.get(b"content-disposition"))
        self.events.append(options)

    def _add_content(self, data: bytes, start: int, end: int) -> None:
        self.events.append(data[start:end])

    def _end(self) -> None:
        self.has_ended = True


async def _events(request: Request) -> AsyncIterator[_Event]:
    """For each part, the options of its Content-Disposition and then its bytes."""
    kind, options = parse_options_header(request.headers.get("content-type"))
    if kind != b"multipart/form-data" or b"boundary" not in options:
        raise RequestError("Send multipart/form-data, as `curl -F file=@guide.pdf` does.")
    collector = _Collector()
    try:
        parser = MultipartParser(options[b"boundary"], collector.callbacks())
        async for chunk in request.stream():
            parser.write(chunk)
            for event in collector.events:
                yield event
            collector.events.clear()
    except (FormParserError, ValueError) as error:
        raise RequestError(f"The multipart body is malformed: {error}") from error
    if not collector.has_ended:
        raise RequestError("The multipart body ends before its last boundary.")
