#include "observers/device_checksum.h"

#include <ATen/ops/cat.h>

#include <algorithm>
#include <map>

#include "plan/tensors.h"
#include "transport/device/packing.h"

namespace instep {
namespace {

// Smaller parts are joined first, up to kMostJoined, since each sum is a launch.
constexpr size_t kSummedAlone = size_t{4} << 20;
constexpr size_t kMostJoined = size_t{32} << 20;

// The sum of the bit patterns, wrapping around, so that the order of additions does not matter.
class Adder {
 public:
  void add(const at::Tensor& part) {
    if (part.nbytes() >= kSummedAlone) return add_now(part);
    waiting_.push_back(part);
    waiting_bytes_ += part.nbytes();
    if (waiting_bytes_ >= kMostJoined) total();
  }

  const at::Tensor& total() {
    if (!waiting_.empty()) add_now(at::cat(std::exchange(waiting_, {})));
    waiting_bytes_ = 0;
    return total_;
  }

 private:
  void add_now(const at::Tensor& part) {
    const at::Tensor sum = part.sum(part.scalar_type());
    total_ = total_.defined() ? total_.add_(sum) : sum;
  }

  std::vector<at::Tensor> waiting_;
  size_t waiting_bytes_ = 0;
  at::Tensor total_;
};

at::ScalarType integer_within(const at::Tensor& tensor) {
  if (tensor.element_size() >= 4) return at::kInt;
  return tensor.element_size() == 2 ? at::kShort : at::kByte;
}

}  // namespace

std::optional<uint64_t> DeviceChecksum::advance(const std::vector<at::Tensor>& tensors,
                                                uint64_t step) {
  if (tensors.empty()) return 0;
  if (is_capturing(tensors.front().device())) return std::nullopt;
  const std::optional<uint64_t> result = collect(step);

  int64_t length = 0;
  for (const at::Tensor& tensor : tensors) length += tensor.numel();
  const auto window = static_cast<int64_t>(step / kPeriod % kWindows);
  int64_t first = length * window / int64_t{kWindows};
  int64_t end = length * (window + 1) / int64_t{kWindows};
  std::map<uint32_t, Adder> adders;
  for (const at::Tensor& tensor : tensors) {
    const int64_t from = std::clamp<int64_t>(first, 0, tensor.numel());
    const int64_t to = std::clamp<int64_t>(end, 0, tensor.numel());
    first -= tensor.numel();
    end -= tensor.numel();
    if (from == to) continue;
    const at::Tensor words = flat_view(tensor, integer_within(tensor));
    const int64_t each = words.numel() / tensor.numel();
    adders[bucket_key_of(words.scalar_type(), words.device()).id].add(
        words.slice(0, from * each, to * each));
  }
  for (auto& [key, adder] : adders) sums_.emplace_back(adder.total());
  started_ = step;
  return result;
}

std::optional<uint64_t> DeviceChecksum::collect(uint64_t step) {
  const std::deque<HostCopy> sums = std::exchange(sums_, {});
  if (!started_ || *started_ + kPeriod != step) return std::nullopt;
  uint64_t total = 0;
  for (const HostCopy& sum : sums) {
    const at::Tensor on_host = sum.get();
    if (!on_host.defined()) return std::nullopt;
    total += on_host.item<int64_t>();
  }
  return total;
}

}  // namespace instep
