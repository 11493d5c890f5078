// The exchanges that the wrapper asks of the Reducer outside a backward.
#include "base/digest.h"
#include "comm/broadcast.h"
#include "reducer/reducer.h"

namespace instep {
namespace {

// torch broadcasts once after a step, at the next forward of any kind.
void broadcast_buffers(Channel& channel, const Headers& headers, const Replica& replica) {
  const auto is_due = [](const Header& header) {
    return header.purpose == Purpose::kBuffers && !header.has(Header::kEvaluated);
  };
  if (std::ranges::any_of(headers, is_due)) {
    broadcast(channel, buffers_of(replica), leader_of(headers));
  }
}

}  // namespace

int Reducer::share_state(bool is_candidate, bool is_constructing) {
  const Lock lock(mutex_);
  refresh();
  int root = 0;
  communicate([&](Channel& channel) {
    Header header = header_for(Purpose::kShareState);
    header.model = digest(replica_.manifest());  // with the buffers' names
    const std::vector<const HeldTensor*> held = replica_.tensors(/*with_params=*/true);
    for (const size_t part : parts_by_device(held)) header.model = mix(header.model, part);
    if (is_candidate) header.flags |= Header::kCandidate;
    if (is_constructing) header.flags |= Header::kConstructing;
    const Headers headers = agreement_.meet(channel, header);
    for (int rank = 0; rank < channel.size(); ++rank) {
      if (headers[rank].has(Header::kCandidate)) root = rank;
    }
    Tensors tensors;
    for (const HeldTensor* one : held) add_values_of(*one, tensors);
    pending_buffers_.clear();
    broadcast(channel, tensors, root);
  });
  return root;
}

void Reducer::share_buffers(bool has_evaluated) {
  const Lock lock(mutex_);
  if (step_ && task::id() != task::kNone) return;  // a checkpoint is running the forward again
  refuse_if_unfinalized();
  const Seconds start = now();
  communicate([&](Channel& channel) {
    Header header = header_for(Purpose::kBuffers);
    if (has_evaluated) header.flags |= Header::kEvaluated;
    broadcast_buffers(channel, agreement_.meet(channel, header), replica_);
    pending_buffers_.clear();
  });
  record_.buffer_time += now() - start;
  if (call_started_) *call_started_ += now() - start;
  interleaving_.begin_call();  // the module's own part of the call starts here
}

void Reducer::take_pending_buffers() {
  const Lock lock(mutex_);
  pending_buffers_.apply(replica_);
}

void Reducer::audit(bool with_frozen) {
  const Lock lock(mutex_);
  refuse_if_unfinalized();
  refresh();
  communicate([&](Channel& channel) {
    agreement_.meet(channel, header_for(Purpose::kAudit));
    if (auto drift = find_drift(channel, replica_, with_frozen)) {
      log_.raise<MismatchError>("drift", drift->message, std::move(drift->fields));
    }
  });
}

void Reducer::reduce_now() {
  const Lock lock(mutex_);
  if (step_) log_.raise("argument", "reduce() cannot be called in the middle of a backward.");
  refresh();
  refuse_if_broken();
  if (step_callbacks_) wrapper_->before_step();
  open_step(/*creates_graph=*/false, /*is_tentative=*/false);
  end_step();
}

bool Reducer::announce(uint64_t code) {
  const Lock lock(mutex_);
  Header header = header_for(Purpose::kAnnounce);
  header.detail = code;
  calls_.rule_out_doubt();
  bool is_followed = false;
  communicate([&](Channel& channel) {
    const Headers headers = agreement_.meet(channel, header);
    is_followed = std::ranges::find(headers, Purpose::kFollow, &Header::purpose) != headers.end();
  });
  interleaving_.begin_call();  // Join's own notice is no sign of what backward will do
  return is_followed;
}

void Reducer::rest() {
  const Lock lock(mutex_);
  communicate([&](Channel& channel) { agreement_.meet(channel, header_for(Purpose::kRest)); });
}

Followed Reducer::follow(double weight, bool has_joined) {
  const Lock lock(mutex_);
  if (step_) log_.raise("argument", "a rank cannot skip or join in the middle of a backward.");
  refresh();
  calls_.rule_out_doubt();
  Followed followed{};
  communicate([&](Channel& channel) {
    Header header = header_for(Purpose::kFollow);
    header.weight = weight;
    if (has_joined) header.flags |= Header::kJoined;
    const Headers headers = agreement_.meet(channel, header);
    const int leader = leader_of(headers);
    followed.purpose = headers[leader].purpose;
    for (const Header& theirs : headers) followed.code |= theirs.detail;
    if (followed.purpose == Purpose::kBuffers) {
      broadcast_buffers(channel, headers, replica_);
      pending_buffers_.clear();
    } else if (followed.purpose == Purpose::kBegin || followed.purpose == Purpose::kFollow) {
      followed.purpose = Purpose::kBegin;
      weight_.reset();
      calls_.disarm();
      interleaving_.begin_step();
      if (const auto context = Context::of_thread();
          context && headers[leader].has(Header::kInContext)) {
        diversion_.emplace(replica_, *context, gradients_as_views_);
        diversion_->take_the_rest();
      }
      step_.emplace(workshop(), channel, headers);
      step_->open(channel);
      step_->launch();
      step_->finish();
      finish_step();
      if (is_manual_ && !has_joined) deferral_ = Deferral::kNothing;
    }
  });
  return followed;
}

}  // namespace instep
