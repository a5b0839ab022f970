"""Who may call the server, and as which tenant."""

import hashlib
import hmac
import ipaddress
import re
from collections.abc import Mapping, Sequence

from fastapi import Request

from service.errors import RequestError
from service.settings import DEFAULT_TENANT, ServerSettings
from storage.errors import UserError


def parse_keys(entries: Sequence[str]) -> dict[bytes, str]:
    """Each entry is KEY or TENANT:KEY."""
    keys: dict[bytes, str] = {}
    for entry in entries:
        tenant, key = entry.split(":", 1) if ":" in entry else (DEFAULT_TENANT, entry)
        if not tenant or not key.strip() or not key.isascii():
            raise UserError("--api-key takes KEY or TENANT:KEY, with neither part empty and the key in ASCII.")
        if keys.setdefault(_digest(key), tenant) != tenant:
            raise UserError("--api-key gives one key to two tenants.")
    return keys


def tenant_of(request: Request, keys: Mapping[bytes, str], settings: ServerSettings) -> str:
    if not keys:
        refuse_other_origins(request, settings)
        return DEFAULT_TENANT
    scheme, _, key = request.headers.get("authorization", "").partition(" ")
    given = [_digest(key if scheme.lower() == "bearer" else ""), _digest(request.headers.get("x-api-key", ""))]
    tenants = [tenant for one in given for digest, tenant in keys.items() if hmac.compare_digest(digest, one)]
    if not tenants:
        message = "Send a valid API key as Authorization: Bearer KEY, or as x-api-key: KEY."
        raise RequestError(message, status=401, code="invalid_api_key")
    return tenants[0]


def refuse_other_origins(request: Request, settings: ServerSettings) -> None:
    """Keeps web pages from a server that has no key. One that points its own name here shows in the Host header."""
    host, origin = request.headers.get("host", "").lower(), request.headers.get("origin")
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


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.strip().encode()).digest()


def check_exposure(settings: ServerSettings) -> None:
    if not (parse_keys(settings.api_keys) or is_loopback(settings.host) or settings.allow_no_key):
        raise UserError(f"Anyone who reaches {settings.host} could use this server. Give --api-key or --allow-no-key.")
