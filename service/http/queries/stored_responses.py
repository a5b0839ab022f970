"""The one way by which a request reads stored responses."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from fastapi import Request

from service.http.state import scope_of, state_of, view_of
from service.runtime.responses import Ownership, StoredResponse, outdated
from storage.catalog.view import View


async def read_responses(
    request: Request, identities: Sequence[str], salt: str | None, user_names: frozenset[str]
) -> tuple[dict[str, StoredResponse], Ownership]:
    """Those that the caller may read, and the ownership of a response that is made from them.

    A caller that names no salt or no user takes that of the first, and the others must agree with it.
    """
    state = state_of(request)
    caller = scope_of(request, salt or "")
    deletions = state.worker.catalog.deletions
    # It is read first, so a delete from here on outdates the new response too.
    number = await asyncio.to_thread(deletions.number, caller.tenant)
    key = request.state.key
    ownership = Ownership(caller, user_names, deletions=number, key=key.name if key.is_named else "")
    found = await state.workers.recall(caller.tenant, identities) if identities else {}
    found = {identity: response for identity, response in found.items() if response.ownership.key == ownership.key}
    if not found:
        return {}, ownership
    first = next(found[identity].ownership for identity in identities if identity in found)
    if salt is None:
        ownership = replace(ownership, scope=replace(caller, salt=first.scope.salt))
    if user_names <= first.user_names:
        ownership = replace(ownership, user_names=first.user_names)
    readable = {
        identity: response
        for identity, response in found.items()
        if response.ownership.scope == ownership.scope and response.ownership.user_names == ownership.user_names
    }
    for identity in await asyncio.to_thread(outdated, deletions, caller.tenant, readable):
        del readable[identity]
    if caller.bounds:
        readable = await asyncio.to_thread(_within_bounds, view_of(request), readable)
    documents = frozenset(name for response in readable.values() for name in response.ownership.documents)
    return readable, replace(ownership, documents=documents)


def _within_bounds(view: View, stored: dict[str, StoredResponse]) -> dict[str, StoredResponse]:
    """New metadata may have taken a document out of the key's filter."""
    ids = defaultdict(set)
    for response in stored.values():
        for collection, name in response.ownership.documents:
            ids[collection].add(name)
    visible = {(collection, name) for collection, names in ids.items() for name in view.existing(collection, names)}
    return {identity: response for identity, response in stored.items() if response.ownership.documents <= visible}
