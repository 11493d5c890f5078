#include "reducer/interleaving.h"

#include <algorithm>
#include <utility>

namespace instep {

bool Interleaving::begin_step() {
  step_began_ = foreign();
  places_.clear();
  return std::exchange(has_seen_in_call_, false) || experience_ != Experience::kAlone;
}

void Interleaving::issue(const std::function<size_t()>& issue) {
  const uint64_t before = foreign();
  const size_t buckets = issue();
  places_.insert(places_.end(), buckets, before - step_began_);
  own_ += foreign() - before;
}

const std::vector<uint64_t>& Interleaving::close() {
  std::erase(places_, foreign() - step_began_);
  return places_;
}

void Interleaving::end_step(const Headers& endings) {
  if (std::ranges::any_of(endings, [](const Header& h) { return h.has(Header::kInterleaved); })) {
    experience_ = Experience::kInterleaved;
  } else if (experience_ == Experience::kNone) {
    experience_ = Experience::kAlone;
  }
}

}  // namespace instep
