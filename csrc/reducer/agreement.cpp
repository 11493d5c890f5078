#include "reducer/agreement.h"

#include <algorithm>

#include "base/digest.h"

namespace instep {
namespace {

std::vector<uint64_t> models_in(const Headers& headers) {
  std::vector<uint64_t> models(headers.size());
  std::ranges::transform(headers, models.begin(), &Header::model);
  return models;
}

// A step checks later: ranks whose graphs differ may begin it on either side of a collective.
bool moves_tensors_at_once(Purpose purpose) {
  return purpose == Purpose::kShareState || purpose == Purpose::kBuffers ||
         purpose == Purpose::kSecondOrder;
}

struct PlanReport {
  uint64_t digest = 0;
  std::vector<std::string> places;  // by parameter

  void fields(auto& io) { io(digest, places); }
};

// `name_of` and each report's `places` take the same indices.
void require_same_places(const std::vector<PlanReport>& reports, const auto& name_of,
                         const char* problem, const char* advice, const Log& log) {
  std::vector<std::string> places(reports.size());
  for (size_t i = 0; i < reports.front().places.size(); ++i) {
    std::ranges::transform(reports, places.begin(),
                           [i](const PlanReport& report) { return report.places[i]; });
    const std::vector<Faction> factions = factions_of(places);
    if (factions.size() <= 1) continue;
    const std::string& name = name_of(i);
    log.raise<MismatchError>(
        "mismatch", cat(problem, "\n  ", name, " is in\n", tabulate(factions, "    "), advice),
        {{"names", std::vector{name}}, {"ranks", odd_ranks(factions)}});
  }
}

}  // namespace

uint64_t Agreement::digest() const {
  return mix(replica_.model_digest(), planner_.digest());
}

bool Agreement::holds(const Headers& headers) const {
  const Purpose purpose = headers[leader_of(headers)].purpose;
  const bool copies_buffers = purpose == Purpose::kBuffers || purpose == Purpose::kShareState;
  return have_one_purpose(headers) && (!copies_buffers || all_equal(headers, &Header::buffers)) &&
         (all_equal(headers, &Header::model) || tolerated_ == models_in(headers));
}

void Agreement::settle(Channel& channel, const Headers& headers) {
  if (holds(headers)) return;
  const bool has_one_purpose = have_one_purpose(headers);
  const Purpose purpose = headers[leader_of(headers)].purpose;
  const bool copies_params = has_one_purpose && purpose == Purpose::kShareState;
  const bool copies_buffers = copies_params || (has_one_purpose && purpose == Purpose::kBuffers);

  std::vector<Manifest> manifests = channel.gather(replica_.manifest());
  const std::vector<bool> trainable = trainable_somewhere(manifests);
  for (Manifest& manifest : manifests) {
    if (!has_one_purpose) {
      // One rank has run a forward more, so buffers that grow in forward differ as a mere symptom.
      for (TensorEntry& buffer : manifest.buffers) buffer.sizes = buffer.strides = {};
    } else if (!copies_buffers) {
      manifest.buffers.clear();
    }
    if (!copies_params) {
      describe_only(manifest, trainable);
    } else if (!headers.front().has(Header::kConstructing)) {
      for (TensorEntry& entry : manifest.params) entry.requires_grad = true;
    }
  }
  const Comparison comparison = require_same(manifests, channel.log());
  if (!has_one_purpose) {
    channel.log().raise<DesyncError>("purpose",
                                     describe_purposes(headers, channel.vigil().station().steps));
  }
  if (!comparison.warning.empty() && !std::exchange(has_warned_, true)) {
    warn_of_names(comparison, channel.log());
  }
  if (copies_buffers) require_same_split(channel, copies_params);
  if (copies_params) return;
  replica_.set_trainable_somewhere(trainable);
  replan_();
  tolerated_ = require_same_plan(channel);
}

std::vector<uint64_t> Agreement::require_same_plan(Channel& channel) const {
  const Plan& plan = planner_.plan();
  PlanReport mine{digest(), std::vector<std::string>(plan.bucket_of.size())};
  for (size_t bucket = 0; bucket < plan.buckets.size(); ++bucket) {
    const std::vector<size_t>& members = plan.buckets[bucket].members;
    for (size_t place = 0; place < members.size(); ++place) {
      mine.places[members[place]] = cat("bucket ", bucket + 1, ", place ", place + 1,
                                        bucket < plan.timely ? "" : ", after backward");
    }
  }
  const std::vector<PlanReport> reports = channel.gather(mine);
  require_same_places(
      reports, [this](size_t i) { return replica_.params()[i].name; },
      "ranks would put different gradients in a bucket.",
      "Pass the same delay_all_reduce_named_params on every rank, and split the model\n"
      "between devices in the same way.",
      channel.log());
  std::vector<uint64_t> digests(reports.size());
  std::ranges::transform(reports, digests.begin(), &PlanReport::digest);
  return digests;
}

void Agreement::require_same_split(Channel& channel, bool with_params) const {
  const std::vector<const HeldTensor*> tensors = replica_.tensors(with_params);
  PlanReport mine;
  for (const size_t part : parts_by_device(tensors)) mine.places.push_back(cat("part ", part + 1));
  require_same_places(
      channel.gather(mine), [&](size_t i) { return tensors[i]->name; },
      "ranks split the model between devices differently.",
      "Put the same layers together on every rank. The devices' numbers may differ.",
      channel.log());
}

Headers Agreement::meet(Channel& channel, const Header& header) {
  Headers headers;
  do {
    channel.post_header(header);
    headers = channel.collect_headers();
  } while (has_withdrawals(headers));
  settle(channel, headers);
  if (moves_tensors_at_once(headers[leader_of(headers)].purpose)) {
    channel.require_equal_collectives(headers);
  }
  return headers;
}

}  // namespace instep
