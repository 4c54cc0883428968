#!/bin/sh
# Installs requirements-gpu.lock for the `python` on PATH. The arguments are the installer: sh install_gpu.sh pip install
set -eu

# Transformer Engine's extension compiles against the PyTorch that is installed. Its other packages come last, because
# they would break `import megatron.core` if that build failed.
others=$(mktemp)
trap 'rm "$others"' EXIT
grep -v '^transformer-engine' requirements-gpu.lock >"$others"
"$@" --no-deps --requirement "$others"

# The headers of the cuDNN, NCCL and cuBLAS that PyTorch loads.
nvidia=$(python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/nvidia
export CPATH="$nvidia/cudnn/include:$nvidia/nccl/include:$nvidia/cu13/include"
export CUDA_HOME="${CUDA_HOME:-/usr/local/cuda}" MAX_JOBS="${MAX_JOBS:-8}" NVTE_PYTORCH_FORCE_BUILD=TRUE
"$@" --no-deps --no-build-isolation "$(grep '^transformer-engine-torch==' requirements-gpu.lock)"
"$@" --no-deps --requirement requirements-gpu.lock
