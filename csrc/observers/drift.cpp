#include <set>

#include "observers/device_checksum.h"
#include "observers/distances.h"
#include "observers/observers.h"

namespace instep {
namespace {

constexpr size_t kMostNames = 6;

// A wrapper that offloads parameters may have taken their storage away.
bool is_readable(const at::Tensor& tensor) {
  return is_plain_block(tensor) && tensor.storage().nbytes() > 0;
}

std::span<const std::byte> memory_of(const at::Tensor& tensor) {
  if (!tensor.is_cpu() || !is_readable(tensor)) return {};
  return {static_cast<const std::byte*>(tensor.const_data_ptr()), tensor.nbytes()};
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

// Compares the parameters' bits across ranks. All ranks get the same result.
Drift find_drift(Communicator& comm, const Replica& replica, bool with_frozen) {
  std::vector<uint64_t> mine;
  for (const Param& param : replica.params()) {
    Tensors values;
    if (with_frozen || param.is_planned()) add_values_of(param, values);
    uint64_t& digest = mine.emplace_back(0);
    for (const at::Tensor& tensor : values) digest = mix(digest, digest_of_values(tensor));
  }
  const auto all = comm.gather(mine);
  Drift drift;
  for (size_t i = 0; i < mine.size(); ++i) {
    if (std::ranges::all_of(all, [&](const auto& theirs) { return theirs[i] == mine[i]; }))
      continue;
    std::vector<std::string> values;
    values.reserve(all.size());
    for (const auto& theirs : all) values.push_back(std::to_string(theirs[i]));
    drift[i] = minority_ranks(group_ranks(values));
  }
  return drift;
}

Event describe_drift(const Drift& drift, const Replica& replica, uint64_t steps) {
  std::vector<std::string> names;
  std::set<int64_t> odd;
  std::string lines;
  for (const auto& [index, ranks] : drift) {
    odd.insert(ranks.begin(), ranks.end());
    names.push_back(replica.params()[index].name);
    if (names.size() <= kMostNames)
      lines += cat("  ", names.back(), " differs on ", name_ranks(ranks), "\n");
  }
  if (names.size() > kMostNames) {
    lines += cat("  and ", count_of(names.size() - kMostNames, "more parameter"), "\n");
  }
  return {
      "",
      cat("the replicas have drifted apart after ", count_of(steps, "step"), ".\n", lines,
          "Common causes: training through ddp.module, which does not synchronise; an update that\n"
          "depends on the rank (its learning rate, its own loss); a hook that steps an optimizer "
          "in\nbackward; a checkpoint loaded on one rank; faulty hardware. If each rank should "
          "have its\nown value, put the parameter on the module's ignore list."),
      {{"names", names}, {"ranks", Ranks(odd.begin(), odd.end())}}};
}

// Each step checksums one of kWindows windows of the planned CPU parameters, and a DeviceChecksum
// rolls over the rest. Only when ranks differ is everything compared.
class DriftCheck final : public StepObserver {
 public:
  void on_replan(const Replica& replica) override {
    ends_.clear();
    tensors_.clear();
    for (const Param& param : replica.params()) {
      if (!param.is_planned()) continue;
      if (param.inner.empty()) tensors_.push_back(&param.tensor());
      for (const at::Tensor& inner : param.inner) tensors_.push_back(&inner);
    }
    size_t bytes = 0;
    for (const at::Tensor* tensor : tensors_) ends_.push_back(bytes += memory_of(*tensor).size());
    sampled_step_.reset();
  }

  // Takes the step's checksum, unless it has been taken. The first forward is the time for it: some
  // methods give each rank its own weights between there and backward, and take them back after.
  void on_call(const StepContext& context) override {
    const uint64_t step = context.shared.steps;
    if (!context.options.checks_drift || ends_.empty() ||
        std::exchange(sampled_step_, step) == step) {
      return;
    }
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
    checksum_ = DeviceChecksum::is_due(step) ? on_devices_.advance(device_tensors(), step) : 0;
    if (checksum_) checksum_ = mix(checksum, *checksum_);
  }

  void on_end_header(Step& step, Header& end) override {
    on_call(step.context());
    end.checksum = checksum_.value_or(0);
    if (step.context().options.is_strict) end.flags |= Header::kStrict;
    // A joined rank's optimizer stands still, so its parameters fall behind on purpose.
    if (!step.context().options.checks_drift || !checksum_ ||
        step.begin_header().has(Header::kJoined)) {
      end.flags |= Header::kUnchecked;
    }
  }

  void on_averaged(Step& step) override {
    SharedState& shared = step.context().shared;
    const Headers& headers = step.end_round().headers();
    const bool may_warn = shared.drift_warnings.is_open(shared.steps);
    const bool is_due = shared.next_comparison != 0 && shared.steps >= shared.next_comparison;
    const bool is_news = may_warn && !all_equal(headers, &Header::checksum);
    if ((!is_due && !is_news) || !ranks_with(headers, Header::kUnchecked).empty()) return;
    const Replica& replica = step.context().replica;
    const Drift drift = find_drift(step.comm(), replica, /*with_frozen=*/false);
    if (ranks_with(headers, Header::kStrict).size() < headers.size()) {
      shared.next_comparison = 0;
    } else if (is_due || shared.next_comparison == 0) {
      refuse_if_lasting(step, drift);
    }
    if (!may_warn) return;
    shared.drift_warnings.close(shared.steps);
    if (drift.empty()) return;
    Event event = describe_drift(drift, replica, step.comm().progress().steps);
    step.comm().log().warn("drift", event.message, std::move(event.fields));
  }

 private:
  static constexpr uint64_t kWindows = 80;
  static constexpr uint64_t kLeastGap = 8;  // steps between two comparisons

  void refuse_if_lasting(Step& step, const Drift& drift) {
    SharedState& shared = step.context().shared;
    const Replica& replica = step.context().replica;
    const auto findings = distances_.measure(step.comm(), replica, drift, shared.steps);
    Drift lasting;
    for (auto finding = findings.begin(); const auto& entry : drift) {
      if (*finding++ == Distances::kStillApart) lasting.insert(entry);
    }
    if (!lasting.empty()) {
      sampled_step_.reset();  // the step will not count, and the replicas may be mended
      Event event = describe_drift(lasting, replica, step.comm().progress().steps);
      step.comm().log().raise<MismatchError>(
          "drift", event.message + " To train on regardless, set INSTEP_STRICT=0.",
          std::move(event.fields));
    }
    if (std::ranges::count(findings, Distances::kClose) == std::ssize(findings)) {
      shared.next_comparison = 0;
      return;
    }
    if (shared.next_comparison == 0) shared.apart_since = shared.steps;
    shared.next_comparison =
        shared.steps + std::max(kLeastGap, (shared.steps - shared.apart_since) / 4);
  }

  Tensors device_tensors() const {
    Tensors found;
    for (const at::Tensor* tensor : tensors_) {
      if (!tensor->is_cpu() && !tensor->is_meta() && is_readable(*tensor)) found.push_back(*tensor);
    }
    return found;
  }

  std::vector<const at::Tensor*> tensors_;  // the replica's, until it next changes
  std::vector<size_t> ends_;                // of each, in bytes laid end to end
  std::optional<uint64_t> sampled_step_;
  std::optional<uint64_t> checksum_;
  DeviceChecksum on_devices_;
  Distances distances_;
};

}  // namespace

std::shared_ptr<StepObserver> make_drift_check() {
  return std::make_shared<DriftCheck>();
}

void verify_values(Reducer& reducer, bool with_frozen) {
  reducer.exchange(OpKind::kVerify, 0, [&](StepContext& context, const Headers&) {
    const Drift drift = find_drift(*context.comm, context.replica, with_frozen);
    if (drift.empty()) return;
    Event event = describe_drift(drift, context.replica, context.comm->progress().steps);
    context.comm->log().raise<MismatchError>("drift", event.message, std::move(event.fields));
  });
}

}  // namespace instep
