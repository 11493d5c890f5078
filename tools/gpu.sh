#!/usr/bin/env bash
# The GPU tests and benchmark, with the Python, torch, pytest and CMake that are already installed.
# It needs no network, and builds only for the cards that are there.
set -euo pipefail
cd "$(dirname "$0")/.."
python=$(command -v "${PYTHON:-python3}")
cards='import torch; print(*{"%d.%d" % torch.cuda.get_device_capability(i) for i in range(torch.cuda.device_count())})'
export TORCH_CUDA_ARCH_LIST=${TORCH_CUDA_ARCH_LIST:-$("$python" -c "$cards")}
export PYTHONPATH=$PWD/build/gpu/python

mkdir -p "$PYTHONPATH"
tar -c -C python --exclude '*.so' --exclude _built_for.txt instep | tar -x -C "$PYTHONPATH"
cmake -S . -B build/gpu -DPython_EXECUTABLE="$python" -DINSTEP_OUTPUT_DIR="$PYTHONPATH/instep"
cmake --build build/gpu --target _C -j "$(nproc)"

status=0
"$python" -m instep doctor || status=1
"$python" -m pytest tests/python/test_cuda.py || status=1
"$python" benchmarks/gpu.py || status=1
exit $status
