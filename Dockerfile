# The Vulkan driver for `litesplit verify`. On Debian 12's own, LiteRT's accelerator finds no adapter.
FROM mambaorg/micromamba:2 AS vulkan
USER root
RUN micromamba create -y -p /opt/share/litesplit/vulkan -c conda-forge mesa-lavapipe libvulkan-loader

# PyPI's torch brings its own CUDA libraries, so a GPU host needs only its driver and the NVIDIA container toolkit.
FROM python:3.12-slim

# For Triton and --compile.
RUN apt-get update && apt-get install --yes --no-install-recommends g++ && rm -r /var/lib/apt/lists

COPY --from=vulkan /opt/share /opt/share
ENV XDG_DATA_HOME=/opt/share

WORKDIR /source
COPY constraints.txt ./
RUN pip install --no-cache-dir --constraint constraints.txt torch
COPY pyproject.toml README.md ./
COPY app ./app
# "[ray]" for a cluster.
ARG EXTRAS=""
RUN pip install --no-cache-dir --constraint constraints.txt ".[grpc]" ".$EXTRAS" \
    && useradd --create-home --uid 10001 litesplit \
    && install --directory --owner litesplit /data

USER litesplit
WORKDIR /data
VOLUME /data
# Inside a container loopback reaches nobody. Who can connect is decided where the port is published.
# TRITON_HOME keeps our kernels' binaries in the volume. TRITON_CACHE_DIR would also take --compile's out of their bound.
ENV LITESPLIT_HOST=0.0.0.0 \
    LITESPLIT_ALLOW_OPEN_ACCESS=true \
    LITESPLIT_PORT=8000 \
    LITESPLIT_STORE=/data/store \
    LITESPLIT_CACHE=/data/cache \
    TRITON_HOME=/data/cache \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
# GKE mounts the driver here, and leaves the linker's cache as it is. Where that has no libcuda, Triton looks here too.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    PATH=$PATH:/usr/local/nvidia/bin
# The second is for LITESPLIT_GRPC_PORT=8001.
EXPOSE 8000 8001

HEALTHCHECK --interval=15s --timeout=5s --start-period=60s \
    CMD ["python", "-c", "import http.client as h, os; c = h.HTTPConnection('127.0.0.1', int(os.environ['LITESPLIT_PORT']), timeout=4); c.request('GET', '/readyz'); raise SystemExit(c.getresponse().status != 200)"]
# Process 1 would lose a signal that comes while Python itself starts. A blocked one waits for litesplit.
CMD ["env", "--block-signal=TERM,INT", "litesplit", "serve"]
