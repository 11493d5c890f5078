// Cuts a collective on an accelerator into calls of the backend. It goes by sizes alone, so that
// all ranks cut alike, and touches no tensor's memory.
//
// Large tensors are handed to the backend where they lie, and the rest in one buffer. A backend
// that coalesces gets them all in one call, unless the buffer overflows.
//
// A reduce-scatter or all-gather needs one equal row for each rank. A large tensor with equal
// shards is that already. Other shards are packed into padded rows, unless the padding would cost
// more than a call for each owner.
//
// NCCL has no complex numbers, so they are summed as pairs. Copies travel as bytes.
#pragma once

#include "transport/device/packing.h"

namespace instep {

struct CallLimits {
  size_t in_place_bytes = 8 << 20;  // a tensor this large is never packed, unless it is cast
  size_t spill_bytes = 1 << 20;     // one this large is not packed if that saves a call
  size_t buffer_bytes = 32 << 20;
  size_t latency_bytes = 4 << 20;  // what a link moves in the time that a call costs
};

struct DeviceCall {
  enum class Kind : uint8_t { kAllReduce, kReduce, kReduceScatter, kAllGather, kBroadcast };

  Kind kind = Kind::kAllReduce;
  int root = 0;                      // of a reduce or broadcast
  at::ScalarType dtype = at::kByte;  // on the wire
  std::optional<double> scale;       // this rank's share, in a sum
  c10::Device device = c10::kCPU;

  Pieces in_place;

  int64_t buffer_length = 0;
  bool has_padding = false;
  Pieces packed;    // into the buffer before the call
  Pieces unpacked;  // from it afterwards
};
using DeviceCalls = std::vector<DeviceCall>;

struct CallPlanner {
  CallLimits limits;
  int rank;
  int size;
  // Whether the backend has coalesced calls, reduce, and in-place reduce-scatter and all-gather.
  bool is_like_nccl;

  DeviceCalls all_reduce(const TensorRefs& refs, double scale, at::ScalarType wire) const;
  DeviceCalls reduce_scatter(const Shards& shards, double scale, at::ScalarType wire) const;
  DeviceCalls all_gather(const Shards& shards) const;
  DeviceCalls broadcast(const TensorRefs& refs, int root) const;
};

}  // namespace instep
