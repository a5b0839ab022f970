"""`kvblend serve`."""

from typing import Annotated

import typer

from blender.settings import DEFAULT_MODEL, MemorySettings, ModelSettings
from service.cli import options
from service.cli.options import option, size
from service.runtime import logs
from service.settings import Limits, LogFormat, RaySettings, Routing, RoutingSettings, ServerSettings
from storage.errors import UserError


def serve(
    context: typer.Context,
    *,
    model: options.Model = DEFAULT_MODEL,
    store: options.Store = ServerSettings.store,
    max_store_size: options.MaxStoreSize = None,
    host: Annotated[str, option("--host", "The address to listen on.")] = ServerSettings.host,
    port: Annotated[int, option("--port", "0 picks a free one.", min=0, max=65535)] = ServerSettings.port,
    api_key: Annotated[list[str] | None, option("--api-key", "KEY or TENANT:KEY. Repeatable.")] = None,
    allow_no_key: Annotated[bool, option("--allow-no-key", "Listen beyond loopback without an API key.")] = False,
    allowed_host: Annotated[
        list[str] | None, option("--allowed-host", "A host name that a server without a key answers to. Repeatable.")
    ] = None,
    served_model_name: Annotated[
        list[str] | None, option("--served-model-name", "Another name for the model in requests. Repeatable.")
    ] = None,
    device: options.Device = "auto",
    dtype: options.Dtype = "auto",
    kv_dtype: options.KvDtype = ModelSettings.kv_dtype,
    profile: options.ProfilePath = None,
    int8: options.Int8 = None,
    learn: Annotated[bool, option("--learn/--no-learn", "Precompute text from prompts in idle time.")] = True,
    max_learned_size: Annotated[
        int, size("--max-learned-size", "Disk for KV that is learned from prompts. 0 forgets all of it.")
    ] = ServerSettings.max_learned_size,
    memory_cache_size: Annotated[
        int, size("--memory-cache-size", "Memory for segments that were read lately.")
    ] = ServerSettings.memory_cache_size,
    prefix_cache_size: Annotated[
        int, size("--prefix-cache-size", "How much of the pool may keep system prompts and earlier turns.")
    ] = MemorySettings.prefix_cache_size,
    gpu_cache_size: Annotated[
        int, size("--gpu-cache-size", "On a GPU, its memory for segments that were read lately.")
    ] = ServerSettings.gpu_cache_size,
    kv_pool_size: Annotated[
        int | None, size("--kv-pool-size", "Memory for the KV of all requests. The default follows what is free.")
    ] = None,
    int8_pool: Annotated[bool, option("--int8-pool", "Keep that KV as int8. No mode is exact then.")] = False,
    max_running: Annotated[int, option("--max-running", "Answers in one decode batch.", min=1)] = Limits.max_running,
    stall_seconds: Annotated[
        float, option("--stall-seconds", "/health fails when one layer takes this long.", min=0)
    ] = ServerSettings.stall_seconds,
    drain_seconds: Annotated[
        int, option("--drain-seconds", "How long admitted requests get to finish after SIGTERM.", min=0)
    ] = ServerSettings.drain_seconds,
    log_format: Annotated[LogFormat, option("--log-format", "auto is text on a terminal, else JSON.")] = "auto",
    max_body_size: Annotated[int, size("--max-body-size", "The largest request body.")] = Limits.max_body_size,
    max_json_depth: Annotated[
        int, option("--max-json-depth", "The deepest JSON nesting.", min=1, max=190)
    ] = Limits.max_json_depth,
    max_precompute_documents: Annotated[
        int, option("--max-precompute-documents", "Documents in one precompute call.", min=1)
    ] = Limits.max_precompute_documents,
    max_precompute_tokens: Annotated[
        int, option("--max-precompute-tokens", "Tokens in one precompute call.", min=1)
    ] = Limits.max_precompute_tokens,
    max_query_documents: Annotated[
        int, option("--max-query-documents", "Documents in one query.", min=1)
    ] = Limits.max_query_documents,
    max_waiting: Annotated[
        int, option("--max-waiting", "Requests that may wait behind the running ones.", min=0)
    ] = Limits.max_waiting,
    catalog: options.CatalogUrl = None,
    object_store: options.ObjectStore = None,
    replicas: Annotated[int | None, option("--replicas", "Run this many on Ray Serve.", min=1)] = None,
    ray_address: options.RayAddress = None,
    ray_cpus: options.RayCpus = None,
    routing: Annotated[Routing, option("--routing", "How a request finds its replica.")] = RoutingSettings.routing,
    spill_at: Annotated[
        int, option("--spill-at", "A replica with this many requests passes further ones on.", min=1)
    ] = RoutingSettings.spill_at,
) -> None:
    """Run the HTTP service."""
    settings = ServerSettings(
        model=ModelSettings(model, device, dtype, kv_dtype, profile, int8),
        store=store,
        max_store_size=max_store_size,
        cluster=options.cluster_address(catalog, object_store),
        host=host,
        port=port,
        served_model_names=tuple(served_model_name or ()),
        api_keys=tuple(api_key or ()),
        allow_no_key=allow_no_key,
        allowed_hosts=tuple(allowed_host or ()),
        learn=learn,
        max_learned_size=max_learned_size,
        memory_cache_size=memory_cache_size,
        gpu_cache_size=gpu_cache_size,
        memory=MemorySettings(kv_pool_size, int8_pool, prefix_cache_size),
        stall_seconds=stall_seconds,
        drain_seconds=drain_seconds,
        log_format=log_format,
        limits=Limits(
            max_body_size=max_body_size,
            max_json_depth=max_json_depth,
            max_precompute_documents=max_precompute_documents,
            max_precompute_tokens=max_precompute_tokens,
            max_query_documents=max_query_documents,
            max_waiting=max_waiting,
            max_running=max_running,
        ),
    )
    if replicas is None:
        unused = ["ray_address", "ray_cpus", *(() if context.obj else ("routing", "spill_at"))]
        options.refuse(context, unused, "needs --replicas")
    ray = RaySettings(replicas, ray_address, ray_cpus) if replicas else None
    (context.obj or _run)(settings, ray, RoutingSettings(routing, spill_at))  # a RayService takes the settings itself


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
