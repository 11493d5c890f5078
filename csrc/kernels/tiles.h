// All that the CUDA packing kernels do apart from being launched.
//
// An extent is cut into vectors at the 16-byte boundaries of its own memory, so only its first and
// last can be partial. A block takes one tile of an extent's vectors, and neighbouring threads take
// neighbouring vectors. The table of extents travels as the kernel's argument: that needs no copy
// to the device, and a CUDA graph captures it.
#pragma once

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <algorithm>
#include <type_traits>

#include "kernels/device.h"

namespace instep::tiles {

inline constexpr uint32_t kThreads = 256;
inline constexpr uint32_t kVectorsPerThread = 4;
inline constexpr size_t kVectorBytes = 16;
// Arguments may take 32,764 bytes, and a small table launches faster.
inline constexpr uint32_t kSmallTable = 128;
inline constexpr uint32_t kLargeTable = 1280;

struct Entry {
  std::byte* data;
  uint64_t offset;  // in the flat buffer, in numbers
  uint32_t count;
  uint32_t first_tile;
};

template <uint32_t kCapacity>
struct Table {
  std::byte* flat;
  bool* non_finite;  // by entry
  double scale;
  uint32_t count;
  uint32_t tiles;
  Entry entries[kCapacity];
};
static_assert(sizeof(Table<kLargeTable>) <= 32764);

template <typename T, int kLanes>
struct alignas(sizeof(T) * kLanes < kVectorBytes ? sizeof(T) * kLanes : kVectorBytes) Vector {
  T lanes[kLanes];
};

// How many numbers lie between the last 16-byte boundary and `data`.
C10_HOST_DEVICE inline uint32_t lead_of(const std::byte* data, size_t width) {
  return reinterpret_cast<uintptr_t>(data) % kVectorBytes / width;
}

template <typename AnyTable>
C10_HOST_DEVICE uint32_t entry_of(const AnyTable& table, uint32_t tile) {
  uint32_t low = 0;
  uint32_t high = table.count;
  while (high - low > 1) {
    const uint32_t middle = (low + high) / 2;
    (table.entries[middle].first_tile <= tile ? low : high) = middle;
  }
  return low;
}

// Lanes outside [0, count) are neither read nor written.
template <int kLanes, typename T>
C10_HOST_DEVICE bool is_whole(const T* base, int64_t first, int64_t count) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(base) + (first * sizeof(T));
  return first >= 0 && first + kLanes <= count && address % alignof(Vector<T, kLanes>) == 0;
}

template <int kLanes, typename T>
C10_HOST_DEVICE Vector<T, kLanes> load(const T* base, int64_t first, int64_t count) {
  if (is_whole<kLanes>(base, first, count)) {
    return *reinterpret_cast<const Vector<T, kLanes>*>(base + first);
  }
  Vector<T, kLanes> vector{};
  for (int lane = 0; lane < kLanes; ++lane) {
    if (first + lane >= 0 && first + lane < count) vector.lanes[lane] = base[first + lane];
  }
  return vector;
}

template <int kLanes, typename T>
C10_HOST_DEVICE void store(T* base, int64_t first, int64_t count, const Vector<T, kLanes>& vector) {
  if (is_whole<kLanes>(base, first, count)) {
    *reinterpret_cast<Vector<T, kLanes>*>(base + first) = vector;
    return;
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    if (first + lane >= 0 && first + lane < count) base[first + lane] = vector.lanes[lane];
  }
}

template <typename To, typename From>
C10_HOST_DEVICE To convert(From value, double scale, bool& is_finite) {
  if constexpr (std::is_integral_v<From>) {
    return value;
  } else {
    using Wide = std::conditional_t<std::is_same_v<From, double>, double, float>;
    if (scale == 0) return static_cast<To>(Wide{0});
    const auto wide = static_cast<Wide>(value);
    is_finite &= wide * 0 == 0;
    return static_cast<To>(wide * static_cast<Wide>(scale));
  }
}

// One thread's share of one tile. Returns whether its numbers were finite.
template <typename Own, typename Wire, bool kPacks, typename AnyTable>
C10_HOST_DEVICE bool move(const AnyTable& table, uint32_t index, uint32_t tile, uint32_t thread) {
  using From = std::conditional_t<kPacks, Own, Wire>;
  using To = std::conditional_t<kPacks, Wire, Own>;
  constexpr int kLanes = kVectorBytes / sizeof(Own);
  const Entry entry = table.entries[index];
  std::byte* flat = table.flat != nullptr ? table.flat + (entry.offset * sizeof(Wire)) : entry.data;
  const auto* from = reinterpret_cast<const From*>(kPacks ? entry.data : flat);
  auto* to = reinterpret_cast<To*>(kPacks ? flat : entry.data);
  const int64_t vector = (int64_t{tile - entry.first_tile} * kThreads * kVectorsPerThread) + thread;
  const int64_t first = (vector * kLanes) - lead_of(entry.data, sizeof(Own));
  constexpr int64_t kStride = int64_t{kThreads} * kLanes;

  // All loads before any store: the two may be the same memory, so the compiler would not dare.
  Vector<From, kLanes> loaded[kVectorsPerThread];
  for (uint32_t v = 0; v < kVectorsPerThread; ++v) {
    loaded[v] = load<kLanes>(from, first + (v * kStride), entry.count);
  }
  bool is_finite = true;
  for (uint32_t v = 0; v < kVectorsPerThread; ++v) {
    Vector<To, kLanes> result{};
    for (int lane = 0; lane < kLanes; ++lane) {
      result.lanes[lane] = convert<To>(loaded[v].lanes[lane], table.scale, is_finite);
    }
    store<kLanes>(to, first + (v * kStride), entry.count, result);
  }
  return is_finite;
}

// Calls run(Own(), Wire()) with the job's types. Returns false if there is no kernel for them.
template <typename Run>
bool with_types(const PackJob& job, Run run) {
  const auto tries = [&](Number own, auto own_type, Number wire, auto wire_type) {
    if (job.own != own || job.wire != wire) return false;
    run(own_type, wire_type);
    return true;
  };
  using enum Number;
  return tries(kFloat32, float(), kFloat32, float()) ||
         tries(kFloat32, float(), kFloat16, c10::Half()) ||
         tries(kFloat32, float(), kBFloat16, c10::BFloat16()) ||
         tries(kFloat64, double(), kFloat64, double()) ||
         tries(kFloat16, c10::Half(), kFloat16, c10::Half()) ||
         tries(kBFloat16, c10::BFloat16(), kBFloat16, c10::BFloat16()) ||
         tries(kUInt8, uint8_t(), kUInt8, uint8_t());
}

// Calls launch(table) on each of the job's tables. No extent is empty.
template <uint32_t kCapacity, typename Launch>
void for_tables_of(const PackJob& job, size_t width, Launch launch) {
  const size_t per_tile = kVectorBytes / width * kThreads * kVectorsPerThread;
  Table<kCapacity> table{job.flat, job.non_finite, job.scale};
  for (size_t i = 0; i < job.extents.size(); ++i) {
    const auto [data, count, offset] = job.extents[i];
    table.entries[table.count++] = {data, offset, static_cast<uint32_t>(count), table.tiles};
    table.tiles += (lead_of(data, width) + count + per_tile - 1) / per_tile;
    if (table.count < kCapacity && i + 1 < job.extents.size()) continue;
    launch(table);
    if (table.non_finite != nullptr) table.non_finite += table.count;
    table.count = table.tiles = 0;
  }
}

template <typename Launch>
void for_tables(const PackJob& job, size_t width, bool may_be_large, Launch launch) {
  if (may_be_large && job.extents.size() > kSmallTable) {
    return for_tables_of<kLargeTable>(job, width, launch);
  }
  for_tables_of<kSmallTable>(job, width, launch);
}

}  // namespace instep::tiles
