# docker build --target cpu (the default) or --target cuda. For Ray replicas, add --build-arg EXTRAS=[cluster].
# Nothing here names an architecture, so the cpu target is for amd64 and arm64 alike.

FROM python:3.11.13-slim-bookworm AS base
# The kernels are compiled at start, for the processor or GPU that is there. KubeRay's probes call wget.
RUN apt-get update -q \
    && apt-get install -qy --no-install-recommends g++ wget \
    && rm -rf /var/lib/apt/lists/*
ENV PATH=/opt/kvblend/bin:$PATH

FROM base AS build
ENV PIP_CONSTRAINT=/source/constraints.txt PIP_NO_CACHE_DIR=1
WORKDIR /source
RUN python -m venv /opt/kvblend
COPY constraints.txt .

FROM build AS build-cpu
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install --no-deps --index-url "$TORCH_INDEX" torch
COPY . .
ARG EXTRAS=
RUN pip install ".$EXTRAS"

# This build of torch brings CUDA's libraries and Triton with it. The driver comes from the host.
FROM build AS build-cuda
RUN pip install torch
COPY . .
ARG EXTRAS=
RUN pip install ".$EXTRAS"

FROM base AS service
RUN useradd --uid 10001 --create-home kvblend \
    && install -d -o kvblend -g kvblend /store /cache
USER 10001
WORKDIR /home/kvblend
# With this host it does not start until it has an API key.
ENV KVBLEND_HOST=0.0.0.0 KVBLEND_PORT=8000 KVBLEND_STORE=/store XDG_CACHE_HOME=/cache
# With usage statistics off, Ray's head would still report that, and without this file ask the clouds' metadata addresses.
ENV RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=none
RUN touch ~/ray_bootstrap_config.yaml
VOLUME /store /cache
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=10s --start-period=30m \
    CMD wget -q --no-proxy --tries=1 -O /dev/null "http://127.0.0.1:$KVBLEND_PORT/ready"
CMD ["kvblend", "serve"]

FROM service AS cuda
ENV KVBLEND_DEVICE=cuda NVIDIA_DRIVER_CAPABILITIES=compute,utility TRITON_CACHE_DIR=/cache/triton
COPY --from=build-cuda /opt/kvblend /opt/kvblend

FROM service AS cpu
COPY --from=build-cpu /opt/kvblend /opt/kvblend
