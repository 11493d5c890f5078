#include "transport/c10d/device_calls.h"

#include <algorithm>
#include <deque>
#include <numeric>

namespace instep {
namespace {

using Kind = DeviceCall::Kind;
using Row = std::deque<Piece>;

// Each piece in a buffer starts at a multiple of this many numbers, the boundary of a vector.
constexpr int64_t kAlignment = 16;

int64_t room_for(int64_t count) {
  return (count + kAlignment - 1) / kAlignment * kAlignment;
}

// Builds the calls of one collective, each of which starts as a copy of `blank`.
class CallBuilder {
 public:
  CallBuilder(const CallPlanner& planner, DeviceCall blank)
      : planner_(planner), blank_(std::move(blank)) {}

  // For tensors that have no shards.
  DeviceCalls whole(const auto& refs) && {
    Pieces pieces;
    for (const TensorRef& ref : refs) pieces.push_back(piece_of(ref));
    add_unsharded(std::move(pieces));
    return std::move(calls_);
  }

  DeviceCalls sharded(const Shards& shards) && {
    Pieces wholes;
    std::vector<bool> may_stay;
    for (const Sharded& sharded : shards) {
      wholes.push_back(piece_of(sharded));
      may_stay.push_back(planner_.is_like_nccl && has_equal_shards(sharded) && !casts(sharded));
    }
    const std::vector<bool> stays = choose_in_place(wholes, may_stay);

    DeviceCall call = blank_;
    std::vector<Row> rows(planner_.size);
    for (size_t i = 0; i < shards.size(); ++i) {
      if (wholes[i].count == 0) continue;
      if (stays[i]) {
        call.in_place.push_back(wholes[i]);
        continue;
      }
      const int64_t per_element = wholes[i].count / shards[i].tensor.numel();
      for (const auto& [owner, start, length] : shards[i].ranges) {
        if (length > 0)
          rows[owner].push_back({shards[i], start * per_element, length * per_element});
      }
    }
    const int64_t capacity =
        std::max(kAlignment, buffer_length() / planner_.size / kAlignment * kAlignment);
    while (planner_.is_like_nccl && are_worth_padding(rows, capacity, !call.in_place.empty())) {
      fill(call, rows, capacity);
      add(std::exchange(call, blank_));
    }
    add(std::move(call));
    blank_.kind = blank_.scale ? Kind::kReduce : Kind::kBroadcast;
    for (blank_.root = 0; blank_.root < planner_.size; ++blank_.root) {
      add_unsharded({rows[blank_.root].begin(), rows[blank_.root].end()});
    }
    return std::move(calls_);
  }

 private:
  int64_t length_of(size_t bytes) const {
    return static_cast<int64_t>(bytes / c10::elementSize(blank_.dtype));
  }
  int64_t buffer_length() const { return length_of(planner_.limits.buffer_bytes); }
  bool coalesces() const {
    return planner_.is_like_nccl && blank_.kind != Kind::kReduce && blank_.kind != Kind::kBroadcast;
  }
  bool casts(const TensorRef& ref) const {
    return dtype_behind(blank_.dtype, ref.tensor) != blank_.dtype;
  }
  Piece piece_of(const TensorRef& ref) const {
    const size_t width = c10::elementSize(dtype_behind(blank_.dtype, ref.tensor));
    return {ref, 0, static_cast<int64_t>(ref.tensor.nbytes() / width)};
  }
  bool has_equal_shards(const Sharded& sharded) const {
    const auto& ranges = sharded.ranges;
    return std::ranges::count(ranges, ranges.front().length, &ShardRange::length) == planner_.size;
  }

  // The large pieces, and then as many of the next largest as keep the rest within one buffer. If
  // only one would be left to pack, that too.
  std::vector<bool> choose_in_place(const Pieces& pieces, const std::vector<bool>& may_stay) const {
    std::vector<size_t> by_size(pieces.size());
    std::iota(by_size.begin(), by_size.end(), 0);
    std::ranges::sort(by_size, {}, [&](size_t i) { return std::pair(-pieces[i].count, i); });
    int64_t left = 0;
    for (const Piece& piece : pieces) left += room_for(piece.count);
    std::vector<bool> stays(pieces.size());
    for (const size_t i : by_size) {
      const int64_t count = pieces[i].count;
      const bool spills =
          coalesces() && left > buffer_length() && count >= length_of(planner_.limits.spill_bytes);
      stays[i] = may_stay[i] && (count >= length_of(planner_.limits.in_place_bytes) || spills ||
                                 left == room_for(count));
      if (stays[i]) left -= room_for(count);
    }
    return stays;
  }

  void add_unsharded(Pieces pieces) {
    std::erase_if(pieces, [](const Piece& piece) { return piece.count == 0; });
    std::vector<bool> may_stay;
    for (const Piece& piece : pieces) may_stay.push_back(!casts(piece.ref));
    const std::vector<bool> stays = choose_in_place(pieces, may_stay);
    DeviceCall call = blank_;
    Row row;
    for (size_t i = 0; i < pieces.size(); ++i) {
      stays[i] ? call.in_place.push_back(std::move(pieces[i]))
               : row.push_back(std::move(pieces[i]));
      if (stays[i] && !coalesces()) add(std::exchange(call, blank_));
    }
    for (; !row.empty(); add(std::exchange(call, blank_))) fill(call, {&row, 1}, buffer_length());
    add(std::move(call));
  }

  // How much of a buffer's row of `capacity` the front of `row` takes up.
  static int64_t next_length(const Row& row, int64_t capacity) {
    int64_t length = 0;
    for (size_t i = 0; i < row.size() && length < capacity; ++i) length += room_for(row[i].count);
    return std::min(length, capacity);
  }

  // `has_call` says that the next buffer would join a call that is made anyway.
  bool are_worth_padding(std::span<const Row> rows, int64_t capacity, bool has_call) const {
    int64_t longest = 0;
    int64_t total = 0;
    int64_t calls_saved = has_call ? 0 : -1;
    for (const Row& row : rows) {
      const int64_t length = next_length(row, capacity);
      longest = std::max(longest, length);
      total += length;
      calls_saved += row.empty() ? 0 : 1;
    }
    const int64_t padding = (longest * std::ssize(rows)) - total;
    return total > 0 && padding <= calls_saved * length_of(planner_.limits.latency_bytes);
  }

  // Moves the front of each row into the call's buffer. The last piece may be cut in two.
  void fill(DeviceCall& call, std::span<Row> rows, int64_t capacity) const {
    int64_t length = 0;
    for (const Row& row : rows) length = std::max(length, next_length(row, capacity));
    int64_t used = 0;
    for (int index = 0; index < std::ssize(rows); ++index) {
      const bool is_by_rank = call.kind == Kind::kReduceScatter || call.kind == Kind::kAllGather;
      const bool owns =
          call.kind == Kind::kAllReduce || (is_by_rank ? index : call.root) == planner_.rank;
      Row& row = rows[index];
      for (int64_t at = 0; at < length && !row.empty();) {
        Piece& rest = row.front();
        const Piece piece{rest.ref, rest.start, std::min(rest.count, length - at),
                          (index * length) + at};
        rest.start += piece.count;
        rest.count -= piece.count;
        if (rest.count == 0) row.pop_front();
        at += room_for(piece.count);
        used += piece.count;
        // All ranks add to a sum, and its owner gets it. A copy goes from its owner to the others.
        if (call.scale || owns) call.packed.push_back(piece);
        if (call.scale.has_value() == owns) call.unpacked.push_back(piece);
      }
    }
    call.buffer_length = length * std::ssize(rows);
    call.has_padding = used < call.buffer_length;
  }

  void add(DeviceCall call) {
    if (call.buffer_length > 0 || !call.in_place.empty()) calls_.push_back(std::move(call));
  }

  const CallPlanner& planner_;
  DeviceCall blank_;
  DeviceCalls calls_;
};

DeviceCall blank_sum(Kind kind, const TensorRef& first, double scale, at::ScalarType wire) {
  return {.kind = kind,
          .dtype = c10::toRealValueType(wire),
          .scale = scale,
          .device = first.tensor.device()};
}

}  // namespace

DeviceCalls CallPlanner::all_reduce(const TensorRefs& refs, double scale,
                                    at::ScalarType wire) const {
  return CallBuilder(*this, blank_sum(Kind::kAllReduce, refs.front(), scale, wire)).whole(refs);
}

DeviceCalls CallPlanner::reduce_scatter(const Shards& shards, double scale,
                                        at::ScalarType wire) const {
  // Gloo's reduce is no quicker than its all-reduce, and other backends may have none.
  if (!is_like_nccl) {
    return CallBuilder(*this, blank_sum(Kind::kAllReduce, shards.front(), scale, wire))
        .whole(shards);
  }
  return CallBuilder(*this, blank_sum(Kind::kReduceScatter, shards.front(), scale, wire))
      .sharded(shards);
}

DeviceCalls CallPlanner::all_gather(const Shards& shards) const {
  return CallBuilder(*this, {.kind = Kind::kAllGather, .device = shards.front().tensor.device()})
      .sharded(shards);
}

DeviceCalls CallPlanner::broadcast(const TensorRefs& refs, int root) const {
  return CallBuilder(
             *this,
             {.kind = Kind::kBroadcast, .root = root, .device = refs.front().tensor.device()})
      .whole(refs);
}

}  // namespace instep
