#include "reducer/channel.h"

#include <algorithm>

#include "kernels/digest.h"

namespace instep {
namespace {

uint64_t digest_of_models(const Headers& headers) {
  uint64_t state = 0;
  for (const Header& header : headers) state = mix(state, header.model);
  return state;
}

}  // namespace

void Channel::post(std::string_view message) {
  vigil_->station().rounds.fetch_add(1);
  mailbox_->post(message);
}

bool Channel::is_agreed(const Headers& headers) const {
  const Purpose purpose = headers[leader_of(headers)].purpose;
  const bool copies_buffers = purpose == Purpose::kBuffers || purpose == Purpose::kShareState;
  return have_one_purpose(headers) && (!copies_buffers || all_equal(headers, &Header::buffers)) &&
         (all_equal(headers, &Header::model) || tolerated_ == digest_of_models(headers));
}

void Channel::settle(const Headers& headers, const Replica& replica) {
  if (is_agreed(headers)) return;
  Manifest manifest = replica.manifest();
  if (!have_one_purpose(headers)) {
    // One rank has run a forward more, so buffers that grow in forward differ as a mere symptom.
    for (TensorEntry& buffer : manifest.buffers) buffer.sizes = buffer.strides = {};
  }
  const Comparison comparison = require_same(*this, manifest, *vigil_, log_);
  if (!have_one_purpose(headers)) {
    log_.raise<DesyncError>("purpose", describe_purposes(headers, vigil_->station().steps));
  }
  if (!tolerated_) warn_of_names(comparison, log_);
  tolerated_ = digest_of_models(headers);
}

Headers Channel::meet(const Header& header, const Replica& replica) {
  post_header(header);
  Headers headers = collect_headers();
  settle(headers, replica);
  return headers;
}

}  // namespace instep
