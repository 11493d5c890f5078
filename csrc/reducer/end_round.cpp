#include "reducer/end_round.h"

namespace instep {

void EndRound::post(Header header, std::vector<uint8_t> states) {
  states_ = std::move(states);
  header.detail = digest_of(states_);
  comm().post_header(header);
  context_.record.waiting -= now();  // until `collect`
}

void EndRound::collect() {
  headers_ = comm().collect_headers(comm().watchdog());
  context_.record.agreed = now();
  context_.record.waiting += context_.record.agreed;
  context_.order_guard.end_step(headers_);
  if (all_equal(headers_, &Header::detail)) return;
  for (const std::vector<uint8_t>& theirs : comm().gather(states_)) {
    std::ranges::transform(states_, theirs, states_.begin(), std::bit_or());
  }
}

void EndRound::check_order(const Headers& begin_headers, Hold hold) const {
  comm().require_equal_collectives(headers_);
  if (hold != Hold::kNone || ranks_with(headers_, Header::kInterleaved).empty()) return;
  const auto is_predicted = [&](const Headers& headers) {
    return ranks_with(headers, Header::kPredicted).size() == headers.size();
  };
  if (is_predicted(begin_headers) && is_predicted(headers_)) return;
  if (are_alike(comm().gather(context_.order_guard.launch_order()))) return;
  const uint64_t step = comm().progress().steps + 1;
  comm().log().raise<DesyncError>(
      "order",
      is_predicted(begin_headers)
          ? cat("in step ", step,
                " ranks issued a collective at different points of a backward whose graph had not\n"
                "changed, so it may have paired with a bucket of gradients. Restart the job, and "
                "issue\nit at the same point on every rank, or after backward.")
          : cat("a collective ran during backward for the first time in step ", step,
                ", on ranks whose graphs differ,\n"
                "so it may have paired with a bucket of gradients. Restart the job, and have the "
                "first\nbackward run such a collective too: buckets then keep out of its way."));
}

}  // namespace instep
