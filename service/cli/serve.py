"""`kvblend serve`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from blender.settings import DEFAULT_MODEL, ModelSettings
from service.cli import options
from service.cli.config import keys_of, load
from service.cli.declared import values_for, with_options
from service.cli.options import option
from service.runtime import logs
from service.settings import Limits, RaySettings, RoutingSettings, ServerSettings
from storage.errors import UserError


@with_options(ServerSettings, Limits, RoutingSettings)
def serve(
    context: typer.Context,
    *,
    config: Annotated[
        Path | None,
        option("--config", "A YAML file with options by their long names, and `keys`.", callback=load, is_eager=True),
    ] = None,
    model: options.Model = DEFAULT_MODEL,
    store: options.Store = ServerSettings.store,
    max_store_size: options.MaxStoreSize = None,
    quantization: options.Quantized = None,
    chat_template: options.ChatTemplate = None,
    device: options.Device = "auto",
    dtype: options.Dtype = "auto",
    kv_dtype: options.KvDtype = None,
    profile: options.ProfilePath = None,
    int8: options.Int8 = None,
    catalog: options.CatalogUrl = None,
    object_store: options.ObjectStore = None,
    replicas: Annotated[int | None, option("--replicas", "Run this many on Ray Serve.", min=1)] = None,
    ray_address: options.RayAddress = None,
    ray_cpus: options.RayCpus = None,
    **declared: Any,
) -> None:
    """Run the HTTP service."""
    settings = ServerSettings(
        ModelSettings(model, device, dtype, kv_dtype, profile, int8, quantization, chat_template),
        store,
        max_store_size,
        options.cluster_address(catalog, object_store),
        Limits(**values_for(Limits, declared)),
        keys_of(context),
        **values_for(ServerSettings, declared),
    )
    if replicas is None:
        unused = ["ray_address", "ray_cpus", *(() if context.obj else ("routing", "spill_at"))]
        options.refuse(context, unused, "needs --replicas")
    ray = RaySettings(replicas, ray_address, ray_cpus) if replicas else None
    routing = RoutingSettings(**values_for(RoutingSettings, declared))
    (context.obj or _run)(settings, ray, routing)


def parse(words: list[str]) -> tuple[ServerSettings, RaySettings | None, RoutingSettings]:
    """The settings that these options stand for, for a caller that runs the server itself."""
    command = typer.Typer(add_completion=False)
    parsed: list[tuple[ServerSettings, RaySettings | None, RoutingSettings]] = []
    command.command()(serve)
    command(words, standalone_mode=False, obj=lambda *found: parsed.append(found))
    return parsed[0]


def _run(settings: ServerSettings, ray: RaySettings | None, routing: RoutingSettings) -> None:
    logs.configure(settings.log_format)
    if ray is None:
        from service.http import server

        server.serve(settings)
    elif settings.cluster is None:
        raise UserError("--replicas needs --catalog and --object-store, through which they share their documents.")
    else:
        options.need_cluster_extra("--replicas", "ray")
        from service.cluster import deployment

        deployment.serve(settings, ray, routing)
