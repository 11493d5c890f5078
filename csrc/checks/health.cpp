#include "checks/health.h"

#include <algorithm>
#include <set>

#include "base/digest.h"

namespace instep {
namespace {

constexpr size_t kMostNames = 6;

std::span<const std::byte> memory_of(const at::Tensor& tensor) {
  // A wrapper that offloads parameters may have taken their storage away.
  if (!tensor.is_cpu() || !is_plain_block(tensor) || tensor.storage().nbytes() == 0) return {};
  return {static_cast<const std::byte*>(tensor.const_data_ptr()), tensor.nbytes()};
}

Tensors planned_values(const Replica& replica) {
  Tensors tensors;
  for (const Param& param : replica.params()) {
    if (param.is_planned()) add_values_of(param, tensors);
  }
  return tensors;
}

Tensors on_devices(const Replica& replica) {
  if (std::ranges::all_of(replica.devices(), &c10::Device::is_cpu)) return {};
  Tensors tensors = planned_values(replica);
  std::erase_if(tensors, [](const at::Tensor& tensor) {
    return tensor.is_cpu() || tensor.is_meta() || !is_plain_block(tensor) ||
           tensor.storage().nbytes() == 0;
  });
  return tensors;
}

uint64_t digest_of_values(const at::Tensor& param) {
  if (param.is_meta()) return 0;
  const at::Tensor tensor = param.detach().cpu();
  if (tensor.layout() == at::kStrided) {
    return digest_bytes(memory_of(is_plain_block(tensor) ? tensor : tensor.clone()));
  }
  const at::Tensor coo = (tensor.is_sparse() ? tensor : tensor.to_sparse()).coalesce();
  return digest_bytes(memory_of(coo._values().contiguous()),
                      digest_bytes(memory_of(coo._indices().contiguous())));
}

}  // namespace

void DriftCheck::replan(const Replica& replica) {
  ends_.clear();
  tensors_.clear();
  size_t bytes = 0;
  for (const Param& param : replica.params()) {
    if (!param.is_planned()) continue;
    if (param.inner.empty()) tensors_.push_back(&param.tensor());
    for (const at::Tensor& inner : param.inner) tensors_.push_back(&inner);
  }
  for (const at::Tensor* tensor : tensors_) ends_.push_back(bytes += memory_of(*tensor).size());
  sampled_step_.reset();
}

void DriftCheck::sample(const Replica& replica, uint64_t step) {
  if (!enabled_ || ends_.empty() || std::exchange(sampled_step_, step) == step) return;
  const uint64_t window = step % kWindows;
  size_t at = ends_.back() * window / kWindows;
  const size_t end = ends_.back() * (window + 1) / kWindows;
  uint64_t checksum = 0;
  for (size_t i = std::ranges::upper_bound(ends_, at) - ends_.begin(); at < end; ++i) {
    const size_t start = i == 0 ? 0 : ends_[i - 1];
    const size_t bytes = std::min(end, ends_[i]) - at;
    const auto memory = memory_of(*tensors_[i]);
    if (memory.size() == ends_[i] - start) {
      checksum = digest_bytes(memory.subspan(at - start, bytes), checksum);
    }
    at += bytes;
  }
  checksum_ = DeviceChecksum::is_due(step) ? on_devices_.advance(on_devices(replica), step) : 0;
  if (checksum_) checksum_ = mix(checksum, *checksum_);
}

void DriftCheck::sign(Header& header, const Replica& replica, uint64_t step) {
  sample(replica, step);
  header.checksum = checksum_.value_or(0);
  if (!enabled_ || !checksum_) header.flags |= Header::kUnchecked;
}

void DriftCheck::compare(const Headers& headers, Communicator& comm, const Replica& replica,
                         uint64_t step) {
  const auto is_unchecked = [](const Header& h) { return h.has(Header::kUnchecked); };
  if (all_equal(headers, &Header::checksum) || std::ranges::any_of(headers, is_unchecked) ||
      !limit_.is_open(step)) {
    return;
  }
  limit_.close(step);
  if (auto drift = find_drift(comm, replica, /*with_frozen=*/false)) {
    comm.log().warn("drift", drift->message, std::move(drift->fields));
  }
}

std::optional<Event> find_drift(Communicator& comm, const Replica& replica, bool with_frozen) {
  std::vector<uint64_t> mine;
  for (const Param& param : replica.params()) {
    Tensors values;
    if (with_frozen || param.is_planned()) add_values_of(param, values);
    uint64_t& digest = mine.emplace_back(0);
    for (const at::Tensor& tensor : values) digest = mix(digest, digest_of_values(tensor));
  }
  const auto all = comm.gather(mine);

  std::vector<std::string> names;
  std::set<int64_t> odd;
  std::string lines;
  for (size_t i = 0; i < mine.size(); ++i) {
    if (std::ranges::all_of(all, [&](const auto& theirs) { return theirs[i] == mine[i]; }))
      continue;
    std::vector<std::string> values;
    values.reserve(all.size());
    for (const auto& theirs : all) values.push_back(std::to_string(theirs[i]));
    const Ranks ranks = minority_ranks(group_ranks(values));
    odd.insert(ranks.begin(), ranks.end());
    names.push_back(replica.params()[i].name);
    if (names.size() <= kMostNames)
      lines += cat("  ", names.back(), " differs on ", name_ranks(ranks), "\n");
  }
  if (names.empty()) return std::nullopt;
  if (names.size() > kMostNames) {
    lines += cat("  and ", count_of(names.size() - kMostNames, "more parameter"), "\n");
  }
  return Event{
      "",
      cat("the replicas have drifted apart after ",
          count_of(comm.watchdog().progress().steps, "step"), ".\n", lines,
          "Common causes: training through ddp.module, which does not synchronise; an update that\n"
          "depends on the rank (its learning rate, its own loss); a checkpoint loaded on one "
          "rank;\n"
          "faulty hardware. If each rank should have its own value, put the parameter on the\n"
          "module's ignore list."),
      {{"names", names}, {"ranks", Ranks(odd.begin(), odd.end())}}};
}

void warn_of_non_finite(const Headers& headers, const Replica& replica, uint64_t step,
                        RateLimit& limit, const Log& log) {
  const auto as_step = [](const Header& header) { return NonFinite::from(header.non_finite).step; };
  // Accelerators report late. Take the earliest step, since a NaN in a later one came from the
  // mean.
  const Header& first = *std::ranges::min_element(headers, {}, as_step);
  if (first.non_finite < 0 || !limit.is_open(step)) return;
  limit.close(step);
  step = as_step(first);
  std::vector<std::string> by_rank(headers.size());
  std::vector<std::string> names;
  Ranks ranks;
  for (size_t rank = 0; rank < headers.size(); ++rank) {
    if (as_step(headers[rank]) != step) continue;
    names.push_back(by_rank[rank] =
                        replica.params().at(NonFinite::from(headers[rank].non_finite).param).name);
    ranks.push_back(static_cast<int64_t>(rank));
  }
  log.warn(
      "non_finite",
      cat("a gradient held NaN or infinity in step ", step + 1,
          ", before averaging. It was first seen in:\n", format_by_rank(group_ranks(by_rank), "  "),
          "Under loss scaling this is routine. Otherwise check that rank's batch, or run it\n"
          "with torch.autograd.set_detect_anomaly(True). Repeats are reported ever more rarely."),
      {{"names", names}, {"ranks", ranks}, {"step", static_cast<int64_t>(step + 1)}});
}

}  // namespace instep
