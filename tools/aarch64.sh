#!/usr/bin/env bash
# Cross-compiles the kernels and algorithms for aarch64, counts their vector instructions, and
# runs their tests under emulation. Needs g++-aarch64-linux-gnu, qemu-user and googletest's sources.
set -euo pipefail
cd "$(dirname "$0")/.."
gtest=${GTEST_SOURCE:-/usr/src/googletest}/googletest
out=build/aarch64
mkdir -p $out
compile() { aarch64-linux-gnu-g++ -std=c++20 -ffp-contract=off -Icsrc "$@"; }

compile -O3 -DINSTEP_LEVEL_SYMBOL=kPortableKernels -DINSTEP_LEVEL_NAME='"portable"' \
  -c csrc/kernels/lanes.cpp -o $out/lanes.o
aarch64-linux-gnu-objdump -d $out/lanes.o | grep -oP '\s\K(fadd|fmul|fdiv)\sv\d+\.(4s|2d)' |
  sed -E 's/\sv[0-9]+//' | sort | uniq -c

compile -O1 -static -I"$gtest" -I"$gtest/include" "$gtest"/src/gtest{-all,_main}.cc $out/lanes.o \
  csrc/base/{digest,text}.cpp csrc/kernels/dispatch.cpp csrc/transport/weights.cpp \
  csrc/transport/shm/{collective_op,executor,futex_event,segment,shm_algorithm}.cpp \
  csrc/transport/hierarchical/hierarchical_algorithm.cpp \
  tests/cpp/{algorithm,kernels}_test.cpp -o $out/tests
qemu-aarch64 $out/tests --gtest_brief=1
