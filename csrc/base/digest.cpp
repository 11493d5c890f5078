#include "base/digest.h"

#include <algorithm>
#include <array>
#include <cstring>

namespace instep {

uint64_t digest_bytes(std::span<const std::byte> bytes, uint64_t seed) {
  uint64_t state = mix(seed + 1, bytes.size());
  // Independent lanes hide the latency of the multiplication.
  std::array<uint64_t, 8> lanes{};
  if (bytes.size() >= sizeof lanes) {
    for (; bytes.size() >= sizeof lanes; bytes = bytes.subspan(sizeof lanes)) {
#pragma GCC unroll 8
      for (size_t lane = 0; lane < lanes.size(); ++lane) {
        uint64_t word = 0;
        std::memcpy(&word, bytes.data() + (lane * sizeof word), sizeof word);
        lanes[lane] = mix(lanes[lane] + 1, word);
      }
    }
    for (const uint64_t lane : lanes) state = mix(state, lane);
  }
  while (!bytes.empty()) {
    uint64_t word = 0;
    const size_t taken = std::min(sizeof word, bytes.size());
    std::memcpy(&word, bytes.data(), taken);
    state = mix(state, word);
    bytes = bytes.subspan(taken);
  }
  return state;
}

}  // namespace instep
