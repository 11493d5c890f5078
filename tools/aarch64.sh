#!/usr/bin/env bash
# Cross-compiles the kernels and the ring for aarch64, counts the vector instructions in them, and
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
  csrc/kernels/{digest,dispatch}.cpp csrc/log/text.cpp \
  csrc/transport/{bell,driver,exchange,ring,segment,shares,two_level}.cpp \
  tests/cpp/{engine,kernels}_test.cpp -o $out/tests
qemu-aarch64 $out/tests --gtest_brief=1
