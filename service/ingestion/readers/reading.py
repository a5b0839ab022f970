"""Reads files and folders as documents. A bad file or row is reported, and the rest go on."""

import hashlib
import json
import os
import re
import tempfile
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath

from service.ingestion.readers import ocr
from service.ingestion.readers.decoding import open_text, without_terminal_codes
from service.ingestion.readers.front_matter import front_matter
from service.ingestion.readers.jsonfiles import json_rows, whole_json
from service.ingestion.readers.mail import written
from service.ingestion.readers.markdown import Converted
from service.ingestion.readers.mime import parse_eml
from service.ingestion.readers.notebooks import read_notebook
from service.ingestion.readers.packages import MAX_UNPACKED
from service.ingestion.readers.records import (
    BlankError,
    Entry,
    Fields,
    Problem,
    Skipped,
    UnreadableError,
    place,
    printable,
)
from service.ingestion.readers.rows import NoRowsError, Row, check_metadata, document_of, names_for
from service.ingestion.readers.secrets import holds_secrets, is_for_secrets
from service.ingestion.readers.tables import table_rows, whole_table
from service.ingestion.readers.walking import files_under, is_store
from service.ingestion.readers.xmlfiles import read_xml
from storage.document import JSON_FILES, MAX_LABEL, MAX_METADATA, TABLES, Document
from storage.errors import UserError
from storage.source_code import is_source_code

__all__ = ["Entry", "Fields", "Problem", "Skipped", "checked_options", "holds_documents", "read_corpus", "read_file"]

_TEXT = (".txt", ".text", ".md", ".markdown", ".mdx", ".rst", ".adoc", ".asciidoc", ".org")
_HTML = (".html", ".htm", ".xhtml")
_OFFICE = (".docx", ".pptx", ".xlsx")
_OPENDOCUMENT = (".odt", ".ods", ".odp")
_SUBTITLES = (".vtt", ".srt")
_OTHER_FORMATS = ("%PDF-", "{\\rtf")
_KNOWN: tuple[str, ...] = (*_TEXT, *_HTML, ".pdf", ".epub", ".ipynb", ".eml", ".msg", *_OFFICE, *TABLES, *JSON_FILES)
_KNOWN += (*_OPENDOCUMENT, *_SUBTITLES, ".rtf", ".tex", ".log", *ocr.PICTURES)
# In small letters, "install" is a program and "history" a shell's.
_WITHOUT_EXTENSION = re.compile(
    r"((?i:readme|licen[cs]e|copying|changelog|contributing)|AUTHORS|CHANGES|CONTRIBUTORS|FAQ|HISTORY|INSTALL"
    r"|MAINTAINERS|NEWS|NOTICE|THANKS|TODO)([_-][A-Z\d-]+)?"
)
_LOCK_FILES = ("-lock.json", ".lock.json", "npm-shrinkwrap.json", "project.assets.json", "pnpm-lock.yaml")
_GENERATED = (*_LOCK_FILES, ".min.js", ".min.css")
_MAX_ID = 1024
_LOGO_LETTERS = 10
_DEEPEST_ATTACHMENT = 10


def read_corpus(
    paths: Sequence[Path],
    fields: Fields,
    only: Container[Path] | None = None,
    *,
    gitignore: bool = True,
    on_repeat: Callable[[Path], None] = lambda _: None,
) -> Iterator[Entry | Problem | Skipped]:
    """Lazily, in the order of `paths` and by name within a folder. A bad path or option raises UserError at once.

    `only` has the absolute paths of the files to read, if not all. `on_repeat` gets a file with a document that is
    left out, since another file gave the same.
    """
    fields = checked_options(fields)
    for path in paths:
        try:
            path.stat()
        except FileNotFoundError:
            raise UserError(f"{printable(path)} does not exist.") from None
        except OSError as error:
            raise UserError(f"{printable(path)} cannot be read: {error.strerror}.") from None
    roots = [Path(os.path.abspath(path)) for path in paths]
    return _once_each((item for root in roots for item in _read_path(root, fields, only, gitignore)), on_repeat)


def checked_options(fields: Fields) -> Fields:
    if fields.encoding is not None:
        try:
            b"text".decode(fields.encoding, "replace")
        except (LookupError, ValueError):
            raise UserError(f"--encoding {fields.encoding!r} is not a text encoding such as utf-8 or cp1252.") from None
    delimiter = "\t" if fields.delimiter in ("tab", "\\t") else fields.delimiter
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '" \r\n'):
        raise UserError(f"--delimiter {delimiter!r} must be 'tab' or one character, and no quote, space or line end.")
    return replace(fields, delimiter=delimiter)


def _read_path(
    root: Path, fields: Fields, only: Container[Path] | None, gitignore: bool
) -> Iterator[Entry | Problem | Skipped]:
    if is_store(root):
        yield Problem(root, None, "is a kvblend store, not a folder of documents")
    elif root.is_dir():
        for found in files_under(root, gitignore=gitignore):
            if not isinstance(found, Path):
                yield found
            elif only is None or found in only:
                yield from _read_found(found, printable(found.relative_to(root).as_posix()), fields)
    elif not root.is_file():
        yield Problem(root, None, "is a pipe or a device; save its content to a file")
    elif only is None or root in only:
        yield from read_file(root, printable(root.name), fields)


def _read_found(file: Path, file_id: str, fields: Fields) -> Iterator[Entry | Problem | Skipped]:
    """Nobody has named this file, so it is left out if it may hold a secret."""
    is_empty_code = is_source_code(file.name) and os.path.isfile(file) and not os.path.getsize(file)
    if is_for_secrets(file):
        yield Skipped(file, is_barred=True)
    elif is_empty_code or not _is_wanted(file.name):
        yield Skipped(file, is_empty=is_empty_code)
    elif ocr.is_picture(file.name):
        yield from _read_found_picture(file, file_id, fields)
    else:
        for item in read_file(file, file_id, fields):
            if not isinstance(item, Entry) or item.document.id != fields.id_prefix + file_id:
                yield item
            elif holds_secrets(file, file.name, item.document.text, fields.encoding):
                yield Skipped(file, is_barred=True)
            else:
                yield item


def _read_found_picture(file: Path, file_id: str, fields: Fields) -> Iterator[Entry | Problem | Skipped]:
    """Most pictures in a folder are not of pages, so none is an error, and one with next to no text is skipped."""
    from service.ingestion.readers.pictures import is_no_picture

    if is_no_picture(file):
        yield Skipped(file)
        return
    found, *warnings = read_file(file, file_id, fields)
    if isinstance(found, Problem):
        yield Skipped(file, is_empty=True) if found.blank else replace(found, is_warning=True)
    elif sum(map(str.isalnum, found.document.text)) < _LOGO_LETTERS:
        yield Skipped(file, is_empty=True)
    elif holds_secrets(file, file.name, found.document.text, fields.encoding):
        yield Skipped(file, is_barred=True)
    else:
        yield from (found, *warnings)


def holds_documents(folder: Path, *, gitignore: bool) -> bool:
    """Whether it has any file that would be read. Pictures do not count, since they may be only logos."""
    files = (found for found in files_under(folder, gitignore=gitignore) if isinstance(found, Path))
    return any(is_read(file) and not ocr.is_picture(file.name) for file in files)


def is_read(file: Path) -> bool:
    """Whether it is opened if it is found in a folder."""
    return _is_wanted(file.name) and not is_for_secrets(file)


def _is_wanted(name: str) -> bool:
    if ocr.is_picture(name):
        return ocr.is_installed()
    return _is_known(name) and not name.endswith(_GENERATED)


def _is_known(name: str) -> bool:
    path = PurePosixPath(name)
    return path.suffix.lower() in _KNOWN or is_source_code(name) or bool(_WITHOUT_EXTENSION.fullmatch(path.name))


def read_file(file: Path, file_id: str, fields: Fields, *, depth: int = 0) -> Iterator[Entry | Problem]:
    """The id's extension says what kind of file it is.

    An attachment has a `depth`, the number of e-mails around it. Its rows are not documents of their own.
    """
    suffix = PurePosixPath(file_id).suffix.lower()
    warnings: list[str] = []
    try:
        if not _is_known(file_id):
            raise UnreadableError(f"is not of a kind that can be read: {' '.join(_KNOWN)}, or source code")
        try:
            if depth or suffix not in (*TABLES, *JSON_FILES):
                raise NoRowsError
            with open_text(file, fields.encoding, warnings) as stream:
                rows = table_rows(stream, fields) if suffix in TABLES else json_rows(stream, fields)
                yield from _read_rows(rows, file, file_id, fields)
        except NoRowsError:
            warnings = []  # the file is opened again, which repeats them
            read = _whole(file, suffix, fields, warnings, depth)
            title = read.title and read.title[:MAX_LABEL]
            document = Document(
                read.text, id=file_id, title=title, metadata=read.metadata, page_starts=read.page_starts
            )
            yield Entry(file, None, _checked(document, fields))
        yield from (Problem(file, None, warning, is_warning=True) for warning in warnings)
    except BlankError as error:
        yield Problem(file, None, str(error), blank="file")
    except UnreadableError as error:
        yield Problem(file, error.line, str(error))
    except UnicodeError as error:
        yield Problem(file, None, f"is cut short or in another encoding ({error}); name it with --encoding")
    except OSError as error:
        yield Problem(file, None, f"cannot be read: {error.strerror or error}")
    except MemoryError:
        yield Problem(file, None, "needs too much memory to be read; split it")
    except RecursionError:
        yield Problem(file, None, "is nested too deeply to be read")
    except Exception as error:  # a parser's surprise in one file must not end a long run
        yield Problem(file, None, f"is damaged, or cannot be read: {error!r:.300}")


def _whole(file: Path, suffix: str, fields: Fields, warnings: list[str], depth: int) -> Converted:
    """A format's library is slow to import, so it waits for its first file."""
    encoding = fields.encoding
    if not file.stat().st_size:
        raise BlankError("has no text")
    if suffix in ocr.PICTURES:
        from service.ingestion.readers.pictures import read_picture

        return read_picture(file, warnings)
    if suffix not in (".pdf", ".epub", *_OFFICE, *_OPENDOCUMENT) and file.stat().st_size > MAX_UNPACKED:
        raise UnreadableError(f"is over {MAX_UNPACKED >> 20} MiB; split it")
    if suffix in (*_HTML, ".epub"):
        from service.ingestion.readers.webpage import read_epub, read_html

        return read_epub(file, warnings) if suffix == ".epub" else read_html(file, encoding, warnings)
    if suffix == ".pdf":
        from service.ingestion.readers.pdf import read_pdf

        return read_pdf(file, warnings)
    if suffix in _OFFICE:
        from service.ingestion.readers.office import read_office

        return read_office(file, suffix[1:], warnings)
    if suffix in _OPENDOCUMENT:
        from service.ingestion.readers.opendocument import read_opendocument

        return read_opendocument(file, suffix[1:])
    if suffix == ".rtf":
        from service.ingestion.readers.rtf import read_rtf

        return read_rtf(file)
    if suffix in (".eml", ".msg"):
        from service.ingestion.readers.outlook import parse_msg

        parse = parse_eml if suffix == ".eml" else parse_msg
        mail = parse(file, encoding, warnings)
        return written(mail, partial(_read_attachment, encoding, depth + 1), warnings)
    if suffix == ".tex":
        from service.ingestion.readers.latex import read_latex

        return read_latex(file, encoding, warnings)
    if suffix == ".xml":
        return read_xml(file, encoding, warnings)
    with open_text(file, encoding, warnings) as stream:
        if suffix in TABLES:
            return Converted(whole_table(stream, fields))
        if suffix in JSON_FILES:
            return Converted(whole_json(stream, fields))
        text = without_terminal_codes(stream.read()).rstrip().lstrip("\n")
    if suffix in _SUBTITLES:
        from service.ingestion.readers.subtitles import read_subtitles

        return read_subtitles(text, warnings)
    if suffix == ".ipynb":
        return read_notebook(text)
    return Converted(text, metadata=check_metadata(front_matter(text, warnings)) if suffix in _TEXT else {})


def _read_attachment(encoding: str | None, depth: int, name: str, content: bytes, warnings: list[str]) -> str:
    """Nobody has named this file either, so it is left out if it may hold a secret."""
    if not _is_known(name):
        raise UnreadableError("is not of a kind that can be read")
    if depth > _DEEPEST_ATTACHMENT:
        raise UnreadableError(f"lies within more than {_DEEPEST_ATTACHMENT} e-mails")
    with tempfile.NamedTemporaryFile() as file:
        file.write(content)
        file.flush()
        found, *noted = read_file(Path(file.name), name, Fields(encoding=encoding), depth=depth)
        if isinstance(found, Problem):
            raise UnreadableError(found.message)
        if is_for_secrets(Path(name)) or holds_secrets(Path(file.name), name, found.document.text, encoding):
            raise UnreadableError("may hold a secret")
    warnings.extend(problem.message for problem in noted if isinstance(problem, Problem))
    return "\n\n".join(filter(None, [found.document.title, found.document.text]))


def _read_rows(rows: Iterable[Row], file: Path, file_id: str, fields: Fields) -> Iterator[Entry | Problem]:
    number = 0
    title_found = fields.title is None
    for number, row in enumerate(rows, 1):
        try:
            if row.is_total:
                yield Problem(file, row.line, "a row of totals is left out", is_warning=True)
                continue
            if isinstance(row.values, UnreadableError):
                raise row.values
            title_found = title_found or bool(names_for("title", row.values, fields))
            document = document_of(row.values, f"{file_id}#{number}", fields)
            yield Entry(file, row.line, _checked(document, fields))
        except UnreadableError as error:
            message = str(error) if row.line else f"row {number}: {error}"
            yield Problem(file, row.line, message, blank="row" if isinstance(error, BlankError) else None)
    if not number:
        raise BlankError("has no rows")
    if not title_found:  # any one row may lack a title, so a mistyped flag shows only here
        raise UnreadableError(f"no row has a field {fields.title!r}; name the right one with --title-field")


def _checked(document: Document, fields: Fields) -> Document:
    document = replace(document, id=f"{fields.id_prefix}{document.id}", metadata=document.metadata | fields.metadata)
    if not document.text.strip():
        raise BlankError("has no text")
    if "\0" in document.text:
        raise UnreadableError("holds NUL characters, so it is binary data or needs --encoding")
    if len(document.id or "") > _MAX_ID:
        raise UnreadableError(f"its id is longer than {_MAX_ID} characters")
    if document.text.startswith(_OTHER_FORMATS):
        raise UnreadableError("is an RTF or PDF file, not text; correct its extension or save it as text")
    if len(document.title or "") > MAX_LABEL or len(json.dumps(document.metadata, ensure_ascii=False)) > MAX_METADATA:
        raise UnreadableError(f"has a title of over {MAX_LABEL:,} characters, or metadata of over {MAX_METADATA:,}")
    try:
        _serialised(document)
    except UnicodeEncodeError as error:
        near = error.object[max(0, error.start - 20) : error.end]
        message = f"holds a broken character at {near[:40]!r}; mend it, or name the file's encoding with --encoding"
        raise UnreadableError(message) from None
    return document


def _serialised(document: Document) -> bytes:
    parts = [document.id, document.title, document.text, document.metadata]
    return json.dumps(parts, ensure_ascii=False, sort_keys=True).encode()


def _once_each(
    items: Iterable[Entry | Problem | Skipped], on_repeat: Callable[[Path], None]
) -> Iterator[Entry | Problem | Skipped]:
    """Of the documents with one id, the first. A later one with other content is a problem."""
    seen: dict[bytes, tuple[bytes, Path, int | None]] = {}
    for item in items:
        if not isinstance(item, Entry):
            yield item
            continue
        key = _digest(str(item.document.id).encode())
        content = _digest(_serialised(item.document))
        if key not in seen:
            seen[key] = content, item.file, item.line
            yield item
            continue
        first_content, first_file, first_line = seen[key]
        if content != first_content:
            message = f"the id {item.document.id!r} was given to other content at {place(first_file, first_line)}"
            if item.file != first_file:
                message += "; store each apart, with --id-prefix"
            yield Problem(item.file, item.line, message)
        elif item.file != first_file:
            on_repeat(item.file)


def _digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=15).digest()
