"""Who may call the server, and as which tenant."""

import hashlib
import hmac
import ipaddress
from collections.abc import Mapping, Sequence

from fastapi import Request

from service.errors import RequestError
from storage.errors import UserError

DEFAULT_TENANT = "default"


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


def tenant_of(request: Request, keys: Mapping[bytes, str]) -> str:
    if not keys:
        return DEFAULT_TENANT
    scheme, _, key = request.headers.get("authorization", "").partition(" ")
    given = _digest(key)
    tenants = [tenant for digest, tenant in keys.items() if hmac.compare_digest(digest, given)]
    if scheme.lower() != "bearer" or not tenants:
        raise RequestError("Send a valid API key as Authorization: Bearer KEY.", status=401, code="invalid_api_key")
    return tenants[0]


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.strip().encode()).digest()
