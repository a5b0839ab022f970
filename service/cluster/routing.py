"""Which replica gets a request. Ray's proxies import this too, so it imports nothing heavy."""

import hashlib
import random
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica


@dataclass(frozen=True)
class Route:
    held: Mapping[str, int]
    """How many of the request's tokens each replica has on its disk."""
    seed: str
    """Settles ties the same way every time, so that a conversation's turns meet their KV."""
    declined: Collection[str] = ()
    """Replicas that have been found overloaded."""

    def rank(self, replica: str) -> tuple[int, bytes]:
        return self.held.get(replica, 0), hashlib.sha256(f"{replica} {self.seed}".encode()).digest()


class SegmentRouter(RequestRouter):
    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        """Ray takes the least busy of the first group that has room. A request with no route goes by load alone."""
        route: Route | None = None
        if pending_request:
            pending_request.routing_context.should_backoff = True
            route = pending_request.kwargs.get("route")
        anywhere = random.sample(candidate_replicas, len(candidate_replicas))
        if route is None:
            return [anywhere[:2], anywhere]
        willing = [replica for replica in anywhere if replica.replica_id.unique_id not in route.declined]
        willing.sort(key=lambda replica: route.rank(replica.replica_id.unique_id), reverse=True)
        return [*([replica] for replica in willing), anywhere]
