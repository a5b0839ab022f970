"""What the routes share."""

from dataclasses import dataclass

from fastapi import Request

from service.engine import Engine
from service.settings import ServerSettings
from storage.catalog import Catalog


@dataclass(frozen=True)
class State:
    settings: ServerSettings
    keys: dict[bytes, str]
    """Each API key's digest, and its tenant."""
    engine: Engine
    catalog: Catalog
    started: int


def state_of(request: Request) -> State:
    state: State = request.app.state.kvblend
    return state
