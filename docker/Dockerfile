# From the repository's root: docker build -f docker/Dockerfile -t postrain .
# The devel image, because tilelang, FlashInfer and DeepGEMM compile their kernels at run time. Not the one with cuDNN,
# because Transformer Engine would load that release beside PyTorch's.
FROM nvidia/cuda:13.0.2-devel-ubuntu24.04

# KubeRay's health probes call wget, and NCCL needs the verbs libraries between nodes.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ibverbs-providers libgomp1 python3-dev python3-venv wget \
    && rm -rf /var/lib/apt/lists/*

ENV PATH=/opt/venv/bin:$PATH CUDA_HOME=/usr/local/cuda
WORKDIR /opt/postrain
COPY requirements-gpu.lock docker/install_gpu.sh ./
# How many of Transformer Engine's files compile at a time. Each takes about 2 GB.
ARG MAX_JOBS=8
RUN python3 -m venv /opt/venv && sh install_gpu.sh pip install --no-cache-dir

# What FlashInfer would download or compile at start-up, since compute nodes are often offline.
# `vllm download-kernels` runs the same command, but fails on a machine without a GPU.
ARG DOWNLOAD_OPTIONS=""
RUN PIP_NO_CACHE_DIR=1 python -m flashinfer download-kernels $DOWNLOAD_OPTIONS

COPY pyproject.toml README.md LICENSE docker/check_imports.py ./
COPY postrain postrain
RUN pip install --no-cache-dir --no-deps . && pip check

WORKDIR /workspace
RUN python /opt/postrain/check_imports.py
CMD ["python", "-m", "postrain", "--help"]
