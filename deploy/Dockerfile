# From the repository's root:  docker build -f deploy/Dockerfile -t REGISTRY/kvrelay:0.1.0 .
# For `--engine vllm`:         docker build -f deploy/Dockerfile --target vllm -t REGISTRY/kvrelay:0.1.0-vllm .

ARG VLLM_IMAGE=vllm/vllm-openai:v0.32.0

# vLLM stays as its image has it, in /usr/bin/python3. kvrelay and its pins get an environment of their own.
FROM ${VLLM_IMAGE} AS vllm

# The base has the compilers. From 0.35 its Python is too new for kvrelay. The rest is as in the default target.
RUN apt-get update \
    && apt-get install -y --no-install-recommends python3.12-venv wget ibverbs-providers libcap2-bin procps \
    && rm -rf /var/lib/apt/lists/*

RUN cp /usr/bin/setpriv /usr/local/bin/setpriv-ipc-lock \
    && setcap cap_ipc_lock=p /usr/local/bin/setpriv-ipc-lock

# vLLM's releases have NIXL, and other builds of its image may not. uv, unlike pip, keeps the base's choice of NCCL.
RUN /usr/bin/python3 -m pip show --quiet nixl || uv pip install --no-cache --python /usr/bin/python3 nixl

RUN python3.12 -m venv /opt/kvrelay/venv
ENV PATH=/opt/kvrelay/venv/bin:$PATH:/usr/local/nvidia/bin PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1

# Only vLLM's own torch uses the GPUs, so PyTorch's index for CPUs will do, and saves gigabytes.
ARG TORCH_INDEX_URL=

COPY pyproject.toml constraints.txt /opt/kvrelay/
RUN cd /opt/kvrelay \
    && python -c 'import tomllib; p = tomllib.load(open("pyproject.toml", "rb"))["project"]; print(*p["dependencies"], *p["optional-dependencies"]["traces"], sep="\n")' > requirements.txt \
    && if [ -n "$TORCH_INDEX_URL" ]; then pip install -c constraints.txt --no-deps --index-url "$TORCH_INDEX_URL" torch; fi \
    && pip install -c constraints.txt -r requirements.txt

COPY . /opt/kvrelay/source
RUN pip install --no-deps /opt/kvrelay/source && rm -rf /opt/kvrelay/source
RUN python -c 'from kvrelay.core.vllm.environment import check_vllm; check_vllm("/usr/bin/python3", needs_nixl=True)'

# Ubuntu 24.04 has a user 1000 of its own.
RUN if id ubuntu; then userdel --remove ubuntu; fi \
    && useradd --uid 1000 --user-group --create-home kvrelay && install -d -o kvrelay -g kvrelay /cache
USER 1000:1000
WORKDIR /home/kvrelay
RUN echo '{}' > ray_bootstrap_config.yaml

# The base shows every GPU, even to a pod that asked for none. `--gpus` and the device plugin override this.
# No KVRELAY_ variable chooses the engine, since it would beat a config file and the chart's values.
ENV HOME=/home/kvrelay \
    HF_HOME=/cache \
    NVIDIA_VISIBLE_DEVICES=void

EXPOSE 8000
ENTRYPOINT []
CMD ["kvrelay", "--help"]

# The default target, as the last. The CUDA libraries come with torch's wheels, and the driver from the node.
FROM python:3.11-slim-bookworm

# gcc, libc6-dev: Triton builds its launchers, and a CPU worker its kernels. The base has Python's headers.
# wget: KubeRay's default probes, with the base's bash. ibverbs-providers: RDMA, for NCCL.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev wget ibverbs-providers libcap2-bin procps \
    && rm -rf /var/lib/apt/lists/*

# A capability that Kubernetes adds is lost on a user other than root. With RDMA, the chart starts Ray through this
# copy of setpriv, which can pass on IPC_LOCK and nothing else, and only in a container that was given it.
RUN cp /usr/bin/setpriv /usr/local/bin/setpriv-ipc-lock \
    && setcap cap_ipc_lock=p /usr/local/bin/setpriv-ipc-lock

ENV PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore PIP_DISABLE_PIP_VERSION_CHECK=1

# For another CUDA build of torch than the default: the index URL that PyTorch's install page gives for it.
# Only torch comes from there. NIXL comes for CUDA 12 and 13, and its import fails if neither is torch's.
ARG TORCH_INDEX_URL=

# The dependencies are gigabytes, and have a layer that a change to the code leaves alone.
COPY pyproject.toml constraints.txt /opt/kvrelay/
RUN cd /opt/kvrelay \
    && python -c 'import tomllib; p = tomllib.load(open("pyproject.toml", "rb"))["project"]; print(*p["dependencies"], *p["optional-dependencies"]["traces"], sep="\n")' > requirements.txt \
    && if [ -n "$TORCH_INDEX_URL" ]; then pip install -c constraints.txt --no-deps --index-url "$TORCH_INDEX_URL" torch; fi \
    && pip install -c constraints.txt -r requirements.txt \
    && python -c 'import nixl'

COPY . /opt/kvrelay/source
RUN pip install --no-deps /opt/kvrelay/source && rm -rf /opt/kvrelay/source

RUN useradd --uid 1000 --user-group --create-home kvrelay && install -d -o kvrelay -g kvrelay /cache
USER 1000:1000
WORKDIR /home/kvrelay

# Without this file, Ray's head asks the cloud metadata address what machine it is on, even with usage statistics off.
RUN echo '{}' > ray_bootstrap_config.yaml

# NVIDIA_VISIBLE_DEVICES is left unset, or a pod that asked for no GPU would see them all.
# /usr/local/nvidia is where some clusters mount the driver.
ENV HOME=/home/kvrelay \
    HF_HOME=/cache \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    PATH=$PATH:/usr/local/nvidia/bin \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64

EXPOSE 8000
CMD ["kvrelay", "--help"]
