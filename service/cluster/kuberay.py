"""For a RayService, whose `import_path` is `service.cluster.kuberay:application`."""

from collections.abc import Mapping
from typing import Any

from ray.serve import Application

from service.cli import options, serve
from service.cluster.deployment import build
from service.http.middleware.access import check_exposure
from service.settings import ServerSettings


def application(args: Mapping[str, Any]) -> Application:
    """`args["options"]` is a list of `kvblend serve`'s options. KVBLEND_* variables count as they do there."""
    options.ignore_service_links()
    words = [*map(str, args.get("options", ())), "--host", "0.0.0.0"]  # where KubeRay's proxies listen
    settings, ray, routing = serve.parse(words)
    if ray is not None:
        raise ValueError("A RayService sets the replicas and their resources in `deployments`, not in `options`.")
    if settings.port != ServerSettings.port:
        raise ValueError("A RayService sets the port in `http_options`, not in `options`.")
    check_exposure(settings)
    return build(settings, routing)
