"""The route that takes files."""

import asyncio
from contextlib import ExitStack
from typing import Annotated, Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from service.errors import RequestError
from service.http.middleware.body import guarded_router, while_connected
from service.http.middleware.multipart import read_form
from service.http.routes.documents import StoredDocuments, store_documents
from service.http.schemas.fields import Name, Salt
from service.http.state import scope_of, state_of, view_of
from service.ingestion.claims import UploadSource
from service.ingestion.readers.records import Fields
from service.ingestion.uploads import SCRATCH
from storage.catalog.jobs import Job
from storage.errors import writing_to_disk
from storage.scratch import scratch_folder

router = guarded_router(strict=True)

_Option = Annotated[str, Field(max_length=1024)] | None


class UploadOptions(BaseModel):
    model_config = ConfigDict(extra="forbid")

    collection: Name = "default"
    wait: bool = True
    kv: bool = True
    cache_salt: Salt = ""
    source: Name | None = None
    id_prefix: Annotated[str, Field(max_length=1024)] = ""
    text_field: _Option = None
    id_field: _Option = None
    title_field: _Option = None
    encoding: _Option = None
    delimiter: _Option = None

    @field_validator("source", "text_field", "id_field", "title_field", "encoding", "delimiter", mode="before")
    @classmethod
    def _empty_is_not_given(cls, value: Any) -> Any:
        """A browser's form, such as that in /docs, also sends the fields that were left empty."""
        return None if value == "" else value


class UploadedDocuments(StoredDocuments):
    removed: int
    """Rows that an earlier upload of these files had, and this one lacks."""
    warnings: list[str]


class UploadJob(BaseModel):
    """A job's fields, `removed` and `warnings`."""

    model_config = ConfigDict(extra="allow")

    removed: int
    warnings: list[str]


def _form_schema() -> dict[str, Any]:
    schema: dict[str, Any] = UploadOptions.model_json_schema() | {"required": ["file"]}
    schema["properties"]["file"] = {"type": "array", "items": {"type": "string", "format": "binary"}, "minItems": 1}
    return {"requestBody": {"required": True, "content": {"multipart/form-data": {"schema": schema}}}}


@router.post("/v1/documents/upload", openapi_extra=_form_schema(), responses={202: {"model": UploadJob}})
async def upload_documents(request: Request, response: Response) -> UploadedDocuments | UploadJob:
    """Reads files as `kvblend precompute` does, and stores them as /v1/documents does. A file's name is its id.

    A file replaces only what came from the same source. Any other id that is taken refuses the upload.
    """
    state = state_of(request)
    state.engine.check_loaded()
    with state.worker.admit(request.state.tenant, writing=True), ExitStack() as stack:
        with writing_to_disk():
            folder = stack.enter_context(scratch_folder(SCRATCH))
        form = await read_form(request, folder, state.settings.limits.max_precompute_documents)
        try:
            options = UploadOptions.model_validate(form.fields)
        except ValidationError as error:
            faults = [fault | {"loc": ("body", *fault["loc"][:1])} for fault in error.errors()]
            raise RequestValidationError(faults) from error
        if not form.file_names or not all(map(str.strip, form.file_names)):
            raise RequestError("Send one or more parts that are named `file`, each with a file name.", param="file")
        fields = Fields(
            text=options.text_field,
            id=options.id_field,
            title=options.title_field,
            encoding=options.encoding,
            delimiter=options.delimiter,
            id_prefix=options.id_prefix,
        )
        documents, warnings = await while_connected(request, state.reader.read(folder, form.file_names, fields))
    source = UploadSource(options.source, options.id_prefix)
    collection = options.collection
    ids = {str(document.id) for document in documents}
    holders = await asyncio.to_thread(view_of(request).origins, collection, ids)
    documents, taken_over = source.claim(documents, holders)
    warnings += taken_over

    scope = scope_of(request, options.cache_salt)
    tables = sorted(source.tables(documents))
    stored, removed = await store_documents(
        request, response, scope, collection, documents, tables, wait=options.wait, kv=options.kv
    )
    if removed:
        warnings.append(f"Removed {removed:,} of the earlier upload's documents, which this one lacks.")
    if isinstance(stored, Job):
        return UploadJob(**vars(stored), removed=removed, warnings=warnings)
    return UploadedDocuments(data=stored.data, removed=removed, warnings=warnings)
