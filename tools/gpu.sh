#!/usr/bin/env bash
# tools/gpu.sh build | test [pytest's arguments] | bench
#
# The tests and the benchmark that need a GPU, with the Python, torch, pytest and CMake that are
# already installed. No part needs a network, and each is ended after 20 minutes. SIMULATE=1 runs
# the same commands on the simulated accelerator.
set -euo pipefail
cd "$(dirname "$0")/.."
python=$(command -v "${PYTHON:-python3}")
package=$PWD/build/gpu/python
export PYTHONPATH=$package

if [ -n "${SIMULATE:-}" ]; then
  simulator=$PWD/tests/simulator:$PWD/tests/simulator/autoload
  marker=sim targets=(_C _simulator) bench_options=(--models small --rounds 1 --steps 1)
else
  simulator=
  marker=cuda targets=(_C) bench_options=()
fi

build() {
  local cards='import torch; print(*{"%d.%d" % torch.cuda.get_device_capability(i) for i in range(torch.cuda.device_count())})'
  export TORCH_CUDA_ARCH_LIST=${TORCH_CUDA_ARCH_LIST:-$("$python" -c "$cards")}
  mkdir -p "$package"
  tar -c -C python --exclude '*.so' --exclude _built_for.txt instep | tar -x -C "$package"
  cmake -S . -B build/gpu -DPython_EXECUTABLE="$python" -DINSTEP_OUTPUT_DIR="$package/instep" \
    -DINSTEP_UNITY=ON -DINSTEP_SIMULATOR=ON
  cmake --build build/gpu --target "${targets[@]}" -j "$(nproc)"
}

# Starting CUDA and NCCL takes most of each test's time, so several files run at once.
run_tests() {
  local status=0
  PYTHONPATH=$package:$simulator "$python" -m instep doctor || status=1
  if [ $# -gt 0 ]; then
    "$python" -m pytest -m $marker "$@" || status=1
  else
    "$python" -m pytest -m $marker --collect-only -qq | sed -n 's/: [0-9]*$//p' |
      xargs -n 1 -P $(($(nproc) / 3 + 1)) "$python" -m pytest -m $marker -q -p no:cacheprovider ||
      status=1
  fi
  return $status
}

bench() {
  PYTHONPATH=$package:$simulator "$python" benchmarks/gpu.py "${bench_options[@]}"
}

case ${1:-} in
  build | test | bench) ;;
  *) echo "usage: tools/gpu.sh build | test [pytest's arguments] | bench" >&2 && exit 2 ;;
esac
if [ -z "${HAS_DEADLINE:-}" ]; then
  HAS_DEADLINE=1 exec timeout --verbose --kill-after 5 1200 tools/gpu.sh "$@"
fi
if [ "$1" = test ]; then run_tests "${@:2}"; else "$1"; fi
