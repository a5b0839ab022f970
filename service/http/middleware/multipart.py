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

_LONGEST_FIELD, _MOST_FIELDS = 1 << 16, 16


@dataclass
class Form:
    fields: dict[str, str] = field(default_factory=dict)
    file_names: list[str] = field(default_factory=list)
    """As the client gave them. They are never paths here: each file lies in the folder under its index."""


async def read_form(request: Request, folder: Path, most_files: int) -> Form:
    form, texts, name = Form(), dict[str, bytes](), ""
    async with AsyncExitStack() as opened:
        file = None
        async for event in _events(request):
            if isinstance(event, dict):
                await opened.aclose()
                file, name = None, event.get(b"name", b"").decode(errors="replace")
                if name == "file":
                    form.file_names.append(event.get(b"filename", b"").decode(errors="backslashreplace"))
                    if len(form.file_names) > most_files:
                        message = f"An upload may have {most_files} files at most (--max-precompute-documents)."
                        raise RequestError(message, param="file", code="too_many_documents")
                    with writing_to_disk():
                        file = await opened.enter_async_context(
                            aiofiles.open(folder / str(len(form.file_names) - 1), "wb")
                        )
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


async def _events(request: Request) -> AsyncIterator[dict[bytes, bytes] | bytes]:
    """For each part, the options of its Content-Disposition and then its bytes."""
    kind, options = parse_options_header(request.headers.get("content-type"))
    if kind != b"multipart/form-data" or b"boundary" not in options:
        raise RequestError("Send multipart/form-data, as `curl -F file=@guide.pdf` does.")
    events: list[dict[bytes, bytes] | bytes] = []
    header, headers, ended = [b"", b""], dict[bytes, bytes](), []

    def gather(index: int) -> Any:
        return lambda data, start, end: header.__setitem__(index, header[index] + data[start:end])

    def end_header() -> None:
        headers[header[0].lower()], header[:] = header[1], [b"", b""]

    callbacks: Any = {
        "on_part_begin": headers.clear,
        "on_header_field": gather(0),
        "on_header_value": gather(1),
        "on_header_end": end_header,
        "on_headers_finished": lambda: events.append(parse_options_header(headers.get(b"content-disposition"))[1]),
        "on_part_data": lambda data, start, end: events.append(data[start:end]),
        "on_end": lambda: ended.append(True),
    }
    try:
        parser = MultipartParser(options[b"boundary"], callbacks)
        async for chunk in request.stream():
            parser.write(chunk)
            for event in events:
                yield event
            events.clear()
    except (FormParserError, ValueError) as error:
        raise RequestError(f"The multipart body is malformed: {error}") from error
    if not ended:
        raise RequestError("The multipart body ends before its last boundary.")
