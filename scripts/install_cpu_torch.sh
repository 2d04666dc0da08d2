#!/bin/sh
# usage: install_cpu_torch.sh PYTHON
# On Linux, pip's default torch brings several GB of CUDA. Without an NVIDIA GPU, install the CPU build first.
set -eu
python=$1
torch="torch==${TORCH_VERSION:-2.13.0}+cpu"

# Elsewhere the default build has no CUDA in it.
[ "$(uname -s)" = Linux ] || exit 0
if nvidia-smi -L 2>/dev/null | grep -q '^GPU '; then exit 0; fi

echo "No NVIDIA GPU: looking for $torch"
# pip's own sources come first: they may hold a mirror or a local wheel, and be all that this machine can reach.
"$python" -m pip install --quiet --no-compile --no-deps --timeout 15 --retries 1 "$torch" 2>/dev/null && exit 0
"$python" -m pip install --no-compile --no-deps --timeout 15 --retries 1 \
    --index-url "${TORCH_CPU_INDEX:-https://download.pytorch.org/whl/cpu}" "$torch" && exit 0
echo "No CPU build of torch could be had, so pip will take the default one, which is several GB." >&2
