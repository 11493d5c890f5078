#include "reducer/agreement.h"

#include <algorithm>

#include "base/digest.h"

namespace instep {
namespace {

// A step is left out, and compares collective counts later: ranks whose graphs differ may begin it
// on either side of one of the user's collectives.
bool moves_tensors_at_once(OpKind kind) {
  return kind == OpKind::kShareState || kind == OpKind::kBuffers || kind == OpKind::kSecondOrder;
}

struct PlanReport {
  uint64_t digest = 0;
  std::vector<std::string> positions;  // by parameter

  void fields(auto& io) { io(digest, positions); }
};

// `name_of` and each report's `positions` take the same indices.
void require_same_positions(const std::vector<PlanReport>& reports, const auto& name_of,
                            const char* problem, const char* advice, const Log& log) {
  std::vector<std::string> positions(reports.size());
  for (size_t i = 0; i < reports.front().positions.size(); ++i) {
    std::ranges::transform(reports, positions.begin(),
                           [i](const PlanReport& report) { return report.positions[i]; });
    const std::vector<RankGroup> groups = group_ranks(positions);
    if (groups.size() <= 1) continue;
    const std::string& name = name_of(i);
    log.raise<MismatchError>(
        "mismatch", cat(problem, "\n  ", name, " is in\n", format_by_rank(groups, "    "), advice),
        {{"names", std::vector{name}}, {"ranks", minority_ranks(groups)}});
  }
}

}  // namespace

bool Agreement::holds(const Headers& headers) const {
  if (!have_one_kind(headers) ||
      (copies_buffers(headers) && !all_equal(headers, &Header::buffers))) {
    return false;
  }
  if (all_equal(headers, &Header::model)) return true;
  const auto plan_of = [state = shared_.digest()](const Header& h) { return h.model ^ state; };
  return std::ranges::equal(headers, tolerated_, {}, plan_of);
}

void Agreement::settle(Communicator& comm, const Headers& headers) {
  if (holds(headers)) return;
  const bool has_one_kind = have_one_kind(headers);
  const OpKind kind = headers[leader_of(headers)].kind;
  const bool copies_params = has_one_kind && kind == OpKind::kShareState;
  const bool with_buffers = has_one_kind && copies_buffers(headers);

  const bool sorts_buffers = with_buffers && !headers.front().has(Header::kConstructing);
  if (sorts_buffers) replica_.set_local_buffers({});
  std::vector<Manifest> manifests = comm.gather(replica_.manifest());
  if (sorts_buffers) replica_.set_local_buffers(remove_resized_buffers(manifests));
  const std::vector<bool> trainable = trainable_somewhere(manifests);
  for (Manifest& manifest : manifests) {
    if (!has_one_kind) {
      // One rank has run an extra forward, so buffers that grow in forward differ. Ignore their
      // sizes.
      for (TensorEntry& buffer : manifest.buffers) buffer.sizes = buffer.strides = {};
    } else if (!with_buffers) {
      manifest.buffers.clear();
    }
    if (!copies_params) {
      describe_only(manifest, trainable);
    } else if (!headers.front().has(Header::kConstructing)) {
      for (TensorEntry& entry : manifest.params) entry.requires_grad = true;
    }
  }
  has_warned_ |= require_same(manifests, has_one_kind && !has_warned_, comm.log());
  if (!has_one_kind) {
    comm.log().raise<DesyncError>("purpose", describe_kinds(headers, comm.progress().steps));
  }
  if (with_buffers) require_same_split(comm, copies_params);
  if (copies_params) return;
  replica_.set_trainable_somewhere(trainable);
  adopt_furthest_state(comm);
  replan_();
  tolerated_ = require_same_plan(comm);
}

void Agreement::adopt_furthest_state(Communicator& comm) {
  const std::vector<SharedState> states = comm.gather(shared_);
  shared_ = std::ranges::max(states, {}, &SharedState::steps);
  shared_.hold = std::ranges::max(states, {}, &SharedState::hold).hold;
}

std::vector<uint64_t> Agreement::require_same_plan(Communicator& comm) const {
  const Plan& plan = planner_.plan();
  PlanReport mine{plan_digest(), std::vector<std::string>(plan.bucket_of.size())};
  for (size_t bucket = 0; bucket < plan.buckets.size(); ++bucket) {
    const std::vector<size_t>& members = plan.buckets[bucket].members;
    for (size_t position = 0; position < members.size(); ++position) {
      mine.positions[members[position]] =
          cat("bucket ", bucket + 1, ", place ", position + 1,
              bucket < plan.early_buckets ? "" : ", after backward");
    }
  }
  const std::vector<PlanReport> reports = comm.gather(mine);
  require_same_positions(
      reports, [this](size_t i) { return replica_.params()[i].name; },
      "ranks would put different gradients in a bucket.",
      "Pass the same delay_all_reduce_named_params on every rank, and split the model\n"
      "between devices in the same way.",
      comm.log());
  std::vector<uint64_t> digests(reports.size());
  std::ranges::transform(reports, digests.begin(), &PlanReport::digest);
  return digests;
}

void Agreement::require_same_split(Communicator& comm, bool with_params) const {
  const std::vector<const HeldTensor*> tensors = replica_.tensors(with_params);
  PlanReport mine;
  for (const size_t part : parts_by_device(tensors))
    mine.positions.push_back(cat("part ", part + 1));
  require_same_positions(
      comm.gather(mine), [&](size_t i) { return tensors[i]->name; },
      "ranks split the model between devices differently.",
      "Put the same layers together on every rank. The devices' numbers may differ.", comm.log());
}

Headers Agreement::meet(Communicator& comm, const Header& header) {
  Headers headers = comm.exchange(header);
  while (has_withdrawals(headers)) headers = comm.exchange(header);
  settle(comm, headers);
  if (moves_tensors_at_once(headers[leader_of(headers)].kind)) {
    comm.require_equal_collectives(headers);
  }
  return headers;
}

}  // namespace instep
