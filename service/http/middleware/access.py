"""Who may call the server, as which tenant, and whether to write."""

import hmac
import ipaddress
import re
from collections.abc import Sequence

from fastapi import Request

from service.errors import RequestError
from service.settings import DEFAULT_TENANT, ApiKey, ServerSettings, digest_of
from storage.errors import UserError

_ANYONE = ApiKey(name="", digest=b"")
# A read-only key may use these, and GET. So a new route counts as a write until it is listed.
_READING = {
    ("POST", "/v1/chat/completions"),
    ("POST", "/v1/completions"),
    ("POST", "/v1/responses"),
    ("DELETE", "/v1/responses/{id}"),  # it reaches only its own
    ("POST", "/v1/messages"),
    ("POST", "/v1/messages/count_tokens"),
    ("POST", "/v1/search"),
    ("POST", "/v1/estimates"),
    ("POST", "/v1/revisions"),
    ("POST", "/v1/embeddings"),
    ("POST", "/v1/rerank"),
    ("POST", "/v2/rerank"),
    ("POST", "/tokenize"),
    ("POST", "/detokenize"),
}


def all_keys(settings: ServerSettings) -> list[ApiKey]:
    """The named ones, and those of --api-key, each of which is KEY or TENANT:KEY."""
    keys = {key.digest: key for key in settings.keys}
    for number, entry in enumerate(settings.api_keys, 1):
        tenant, secret = entry.split(":", 1) if ":" in entry else (DEFAULT_TENANT, entry)
        if not tenant or not secret.strip() or not secret.isascii():
            raise UserError("--api-key takes KEY or TENANT:KEY, with neither part empty and the key in ASCII.")
        digest = digest_of(secret)
        key = keys.setdefault(digest, ApiKey(f"api-key-{number}", digest, tenant))
        if key.is_named and (key.tenant, key.role, key.bounds) != (tenant, "write", ""):
            raise UserError(f"--api-key or KVBLEND_API_KEY would give other rights to the key named {key.name!r}.")
        if key.tenant != tenant:
            raise UserError("--api-key gives one key to two tenants.")
    return list(keys.values())


def authorize(request: Request, keys: Sequence[ApiKey], settings: ServerSettings) -> None:
    """Notes the caller's key in the request's state and its log line, or refuses the request."""
    if keys:
        key = _key_of(request, keys)
        request.state.logged["key"] = key.name
    else:
        refuse_other_origins(request, settings)
        key = _ANYONE
    request.state.key = key
    request.state.tenant = request.state.logged["tenant"] = key.tenant
    is_reading = request.method == "GET" or (request.method, request.scope["route"].path_format) in _READING
    if key.role == "read" and not is_reading:
        raise RequestError("This key may only read.", status=403, code="read_only_key")


def _key_of(request: Request, keys: Sequence[ApiKey]) -> ApiKey:
    scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer":
        bearer = ""
    digests = [digest_of(bearer), digest_of(request.headers.get("x-api-key", ""))]
    found = [key for digest in digests for key in keys if hmac.compare_digest(key.digest, digest)]
    if not found:
        message = "Send a valid API key as Authorization: Bearer KEY, or as x-api-key: KEY."
        raise RequestError(message, status=401, code="invalid_api_key")
    return found[0]


def refuse_other_origins(request: Request, settings: ServerSettings) -> None:
    """Keeps web pages from a server that has no key. One that points its own name here shows in the Host header."""
    host = request.headers.get("host", "").lower()
    origin = request.headers.get("origin")
    name = re.sub(r":\d*$", "", host).strip("[]")
    allowed = {settings.host.lower(), *map(str.lower, settings.allowed_hosts), "localhost", ""}
    if not (settings.allow_no_key or name in allowed or name.endswith(".localhost") or _is_address(name)):
        message = f"This server has no API key, and does not know the name {name!r}. Give it with --allowed-host."
        raise RequestError(message, status=403, code="host_not_allowed")
    foreign = origin is not None and origin.lower().partition("://")[2] != host
    if foreign or request.headers.get("sec-fetch-site") in ("cross-site", "same-site"):
        message = "A page from another origin cannot use a server that has no API key."
        raise RequestError(message, status=403, code="origin_not_allowed")


def _is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def is_loopback(host: str) -> bool:
    return ipaddress.ip_address(host).is_loopback if _is_address(host) else host == "localhost"


def check_exposure(settings: ServerSettings) -> None:
    if not (all_keys(settings) or is_loopback(settings.host) or settings.allow_no_key):
        raise UserError(f"Anyone who reaches {settings.host} could use this server. Give --api-key or --allow-no-key.")
