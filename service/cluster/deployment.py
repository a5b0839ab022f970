"""The Ray Serve application, and `kvblend serve --replicas`, which runs it."""

import logging
import re
import signal
import time
from contextlib import closing, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from service.cluster.connection import connected, share_out
from service.http.listening import announce, listen
from service.http.middleware.access import check_exposure
from service.settings import RaySettings, RoutingSettings, ServerSettings
from storage.cluster.catalog import SharedCatalog
from storage.errors import UserError

if TYPE_CHECKING:
    from ray.serve import Application

_NAME = "kvblend"
_QUIET = {"log_level": "WARNING", "enable_access_log": False}  # Ray's access log has paths, which hold documents' ids
# A replica refuses by its own limits. Were Ray to hold work back, replicas could wait for each other for ever.
_NO_LIMIT = 100_000
_ROUTER: dict[str, Any] = {"request_router_class": "service.cluster.routing:SegmentRouter"}


def build(settings: ServerSettings, routing: RoutingSettings, **options: Any) -> "Application":
    from ray import serve
    from ray.serve.config import RequestRouterConfig

    from service.cluster.replica import Replica
    from service.runtime.worker import LAST_WORD_SECONDS

    if settings.cluster is None:
        raise UserError("Replicas need --catalog and --object-store, to share their documents.")
    deployment = serve.deployment(
        name="replicas",
        max_ongoing_requests=_NO_LIMIT,
        request_router_config=RequestRouterConfig(**_ROUTER),
        graceful_shutdown_timeout_s=settings.drain_seconds + LAST_WORD_SECONDS,
        logging_config=_QUIET,
        **options,
    )(serve.ingress()(Replica))
    return deployment.bind(settings, settings.cluster, routing)


def serve(settings: ServerSettings, ray: RaySettings, routing: RoutingSettings) -> None:
    """Until it is interrupted. Then the replicas drain and stop."""
    check_exposure(settings)
    with listen(settings) as listener:  # Ray would retry a port that is taken, and cannot pick a free one
        host, port = listener.getsockname()[:2]
    if settings.cluster:
        with closing(SharedCatalog(settings.cluster, None)) as catalog:
            catalog.objects.check()
    if ray.address is None:
        settings = replace(settings, store=settings.store.absolute())
    with connected(ray), suppress(KeyboardInterrupt):
        from ray import serve

        signal.signal(signal.SIGTERM, signal.default_int_handler)
        count, resources = share_out(ray, settings.model.device)
        application = build(settings, routing, num_replicas=count, ray_actor_options=resources)
        logging.getLogger("ray.serve").setLevel(logging.WARNING)
        serve.start(http_options={"host": host, "port": port}, logging_config=_QUIET)
        try:
            try:
                replicas = serve.run(application, name=_NAME)
            except RuntimeError as error:
                cause = re.sub(r"^[\w.]+Error: ", "", str(error).strip().splitlines()[-1])
                raise UserError(f"The replicas did not start: {cause}") from error
            announce(settings, host, port)
            with suppress(KeyboardInterrupt):
                while True:
                    time.sleep(0.2)  # `signal.pause` would miss a signal that came just before, or to another thread
            # Ray does not tell a replica that it is draining. One that is down need not know.
            with suppress(Exception):
                replicas.broadcast("drain").results(timeout_s=1)
        finally:
            serve.delete(_NAME)
            if not serve.status().applications:
                serve.shutdown()  # or its proxy keeps the port
