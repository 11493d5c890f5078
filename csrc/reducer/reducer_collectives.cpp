// The exchanges that the wrapper asks of the Reducer outside a backward.
#include "reducer/broadcast.h"
#include "reducer/reducer.h"

namespace instep {

int Reducer::share_state(bool is_candidate) {
  const Lock lock(mutex_);
  refresh();
  int root = 0;
  communicate([&](Channel& channel) {
    Header header = header_for(Purpose::kShareState);
    header.model = digest(replica_.manifest());  // with the buffers' names
    if (is_candidate) header.flags |= Header::kCandidate;
    const Headers headers = channel.meet(header, replica_);
    for (int rank = 0; rank < channel.size(); ++rank) {
      if (headers[rank].has(Header::kCandidate)) root = rank;
    }
    Tensors tensors = buffers_of(replica_);
    for (const Param& param : replica_.params()) tensors.push_back(param.tensor);
    broadcast(channel, tensors, root);
  });
  return root;
}

void Reducer::share_buffers() {
  const Lock lock(mutex_);
  if (task::id() != task::kNone) return;  // a checkpoint is running the forward again
  const Seconds start = now();
  communicate([&](Channel& channel) {
    const Headers headers = channel.meet(header_for(Purpose::kBuffers), replica_);
    broadcast(channel, buffers_of(replica_), leader_of(headers));
  });
  record_.buffer_time += now() - start;
  if (call_started_) *call_started_ += now() - start;
  interleaving_.begin_call();  // the module's own part of the call starts here
}

void Reducer::audit() {
  const Lock lock(mutex_);
  refresh();
  communicate([&](Channel& channel) {
    channel.meet(header_for(Purpose::kAudit), replica_);
    if (auto drift = find_drift(channel, replica_)) {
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
  open_step(/*creates_graph=*/false);
  on_backward_end();
}

bool Reducer::announce(uint64_t code) {
  const Lock lock(mutex_);
  Header header = header_for(Purpose::kAnnounce);
  header.detail = code;
  bool is_followed = false;
  communicate([&](Channel& channel) {
    const Headers headers = channel.meet(header, replica_);
    is_followed = std::ranges::find(headers, Purpose::kFollow, &Header::purpose) != headers.end();
  });
  interleaving_.begin_call();  // Join's own notice is no sign of what backward will do
  return is_followed;
}

void Reducer::rest() {
  const Lock lock(mutex_);
  communicate([&](Channel& channel) { channel.meet(header_for(Purpose::kRest), replica_); });
}

Followed Reducer::follow(double weight, bool has_joined) {
  const Lock lock(mutex_);
  if (step_) log_.raise("argument", "a rank cannot skip or join in the middle of a backward.");
  refresh();
  Followed followed{};
  communicate([&](Channel& channel) {
    Header header = header_for(Purpose::kFollow);
    header.weight = weight;
    if (has_joined) header.flags |= Header::kJoined;
    const Headers headers = channel.meet(header, replica_);
    const int leader = leader_of(headers);
    followed.purpose = headers[leader].purpose;
    for (const Header& theirs : headers) followed.code |= theirs.detail;
    if (followed.purpose == Purpose::kBuffers) {
      broadcast(channel, buffers_of(replica_), leader);
    } else if (followed.purpose == Purpose::kBegin || followed.purpose == Purpose::kFollow) {
      followed.purpose = Purpose::kBegin;
      weight_.reset();
      calls_.forget_expectations();
      interleaving_.begin_step();
      if (const auto context = Context::of_thread();
          context && headers[leader].has(Header::kInContext)) {
        diversion_.emplace(replica_, *context, gradients_as_views_);
        diversion_->take_the_rest();
      }
      step_.emplace(workshop(), channel, headers);
      step_->finish(channel);
      finish_step();
    }
  });
  return followed;
}

}  // namespace instep
