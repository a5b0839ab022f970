"""Every failure as the error object of the API that was called."""

import logging
from typing import Any, Literal

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from blender.errors import EngineStoppedError, RulesError
from service.errors import RequestError, TooLongError, engine_stopped
from storage.errors import IdTakenError, NameTooLongError, OutOfBoundsError, StoreError, StoreFullError, UserError

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _TYPES | {404: "not_found_error", 413: "request_too_large", 503: "overloaded_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "5"}}

log = logging.getLogger(__name__)


class Refusal(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class Failure(BaseModel):
    error: Refusal


class AnthropicRefusal(BaseModel):
    type: str
    message: str


class AnthropicFailure(BaseModel):
    type: Literal["error"]
    error: AnthropicRefusal


def as_refusal(error: Exception) -> RequestError:
    match error:
        case RequestError():
            return error
        case RequestValidationError():
            return _invalid(error.errors()[0])
        case HTTPException():
            return RequestError(f"{error.detail}.", status=error.status_code)
        case EngineStoppedError():
            return engine_stopped()
        case RulesError():
            return RequestError(str(error), code="invalid_value")
        case NameTooLongError():
            return RequestError(str(error), param="documents", code="invalid_value")
        case OutOfBoundsError():
            return RequestError(str(error), status=403, code="out_of_bounds")
        case IdTakenError():
            return RequestError(str(error), param="documents", code="id_taken")
        case StoreFullError():
            return RequestError(str(error), status=507, code="store_full")
        case StoreError():
            return RequestError(str(error), status=503, code="store_unavailable")
        case ClientDisconnect():
            return RequestError("The client disconnected.", status=499)
    log.error("A request failed", exc_info=error)
    return RequestError("The server failed on this request. Its log has the cause.", status=500)


def _invalid(fault: dict[str, Any]) -> RequestError:
    """For one of pydantic's errors. It names the field as a client would write it, such as `messages[0].role`."""
    param = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in fault["loc"][1:]).lstrip(".")
    cause = "this field is not supported" if fault["type"] == "extra_forbidden" else fault["msg"]
    message = f"{param or 'The body'}: {cause.removeprefix('Value error, ')}."
    return RequestError(message, param=param or None, code="invalid_value")


def error_body(refusal: RequestError) -> dict[str, Any]:
    kind = _TYPES.get(refusal.status, "server_error" if refusal.status >= 500 else "invalid_request_error")
    return Failure(error=Refusal(message=str(refusal), type=kind, param=refusal.param, code=refusal.code)).model_dump()


def anthropic_error_body(refusal: RequestError) -> dict[str, Any]:
    kind = _ANTHROPIC_TYPES.get(refusal.status, "api_error" if refusal.status >= 500 else "invalid_request_error")
    message = str(refusal)
    if isinstance(refusal, TooLongError):  # by these words a client knows to compact its conversation
        message = f"prompt is too long: {refusal.tokens} tokens > {refusal.maximum} maximum. {message}"
    return AnthropicFailure(type="error", error=AnthropicRefusal(type=kind, message=message)).model_dump()


def handle_failures(app: FastAPI) -> None:
    async def respond(request: Request, error: Exception) -> JSONResponse:
        refusal = as_refusal(error)
        if isinstance(error, HTTPException) and error.status_code in (404, 405):
            message = f"There is no route {request.method} {request.url.path:.200}. /docs lists those that there are."
            refusal = RequestError(message, status=error.status_code)
        request.state.logged["error"] = refusal.code
        headers = error.headers if isinstance(error, HTTPException) else _HEADERS.get(refusal.status)
        body_of = anthropic_error_body if request.url.path.startswith("/v1/messages") else error_body
        return JSONResponse(body_of(refusal), refusal.status, headers)

    for kind in (UserError, EngineStoppedError, RequestValidationError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, respond)
