// The exchanges that the wrapper asks of the Reducer outside a backward.
#include "base/digest.h"
#include "comm/broadcast.h"
#include "reducer/reducer.h"

namespace instep {
namespace {

// torch broadcasts once after a step, at the next forward of any kind.
void broadcast_buffers(Communicator& comm, const Headers& headers, const Replica& replica) {
  const auto is_due = [](const Header& header) {
    return header.kind == OpKind::kBuffers && !header.has(Header::kEvaluated);
  };
  if (std::ranges::any_of(headers, is_due)) {
    broadcast(comm, buffers_of(replica), leader_of(headers));
  }
}

}  // namespace

int Reducer::share_state(bool is_candidate, bool is_constructing) {
  const Lock lock(mutex_);
  refresh();
  int root = 0;
  communicate([&](Communicator& comm) {
    Header header = header_for(OpKind::kShareState);
    header.model = digest(replica_.manifest());  // with the buffers' names
    const std::vector<const HeldTensor*> held = replica_.tensors(/*with_params=*/true);
    for (const size_t part : parts_by_device(held)) header.model = mix(header.model, part);
    if (is_candidate) header.flags |= Header::kCandidate;
    if (is_constructing) header.flags |= Header::kConstructing;
    const Headers headers = agreement_.meet(comm, header);
    for (int rank = 0; rank < comm.size(); ++rank) {
      if (headers[rank].has(Header::kCandidate)) root = rank;
    }
    Tensors tensors;
    for (const HeldTensor* one : held) add_values_of(*one, tensors);
    pending_buffers_.clear();
    broadcast(comm, tensors, root);
  });
  return root;
}

void Reducer::share_buffers(bool has_evaluated) {
  const Lock lock(mutex_);
  if (step_ && task::id() != task::kNone) return;  // a checkpoint is running the forward again
  refuse_if_unfinalized();
  const Seconds start = now();
  communicate([&](Communicator& comm) {
    Header header = header_for(OpKind::kBuffers);
    if (has_evaluated) header.flags |= Header::kEvaluated;
    broadcast_buffers(comm, agreement_.meet(comm, header), replica_);
    pending_buffers_.clear();
  });
  record_.buffer_time += now() - start;
  if (call_started_) *call_started_ += now() - start;
  order_guard_.begin_call();  // the module's own part of the call starts here
}

void Reducer::take_pending_buffers() {
  const Lock lock(mutex_);
  pending_buffers_.apply(replica_);
}

void Reducer::verify_values(bool with_frozen) {
  const Lock lock(mutex_);
  refuse_if_unfinalized();
  refresh();
  communicate([&](Communicator& comm) {
    agreement_.meet(comm, header_for(OpKind::kVerify));
    if (auto drift = find_drift(comm, replica_, with_frozen)) {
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
  Header header = header_for(OpKind::kAnnounce);
  header.detail = code;
  calls_.rule_out_doubt();
  bool is_shadowed = false;
  communicate([&](Communicator& comm) {
    const Headers headers = agreement_.meet(comm, header);
    is_shadowed = std::ranges::find(headers, OpKind::kShadow, &Header::kind) != headers.end();
  });
  order_guard_.begin_call();  // do not count Join's own all-reduce as the user's
  return is_shadowed;
}

void Reducer::skip_announced_step() {
  const Lock lock(mutex_);
  communicate([&](Communicator& comm) { agreement_.meet(comm, header_for(OpKind::kNoBackward)); });
}

Shadowed Reducer::shadow(double weight, bool has_joined) {
  const Lock lock(mutex_);
  if (step_) log_.raise("argument", "a rank cannot skip or join in the middle of a backward.");
  refresh();
  calls_.rule_out_doubt();
  Shadowed shadowed{};
  communicate([&](Communicator& comm) {
    Header header = header_for(OpKind::kShadow);
    header.weight = weight;
    if (has_joined) header.flags |= Header::kJoined;
    const Headers headers = agreement_.meet(comm, header);
    const int leader = leader_of(headers);
    shadowed.kind = headers[leader].kind;
    for (const Header& theirs : headers) shadowed.code |= theirs.detail;
    if (shadowed.kind == OpKind::kBuffers) {
      broadcast_buffers(comm, headers, replica_);
      pending_buffers_.clear();
    } else if (shadowed.kind == OpKind::kBegin || shadowed.kind == OpKind::kShadow) {
      shadowed.kind = OpKind::kBegin;
      weight_.reset();
      calls_.disarm();
      order_guard_.begin_step();
      if (const auto context = DistContext::of_thread();
          context && headers[leader].has(Header::kInContext)) {
        dist_scope_.emplace(replica_, *context, gradients_as_views_);
        dist_scope_->load_gradients();
      }
      step_.emplace(step_context(), comm, headers);
      step_->open(comm);
      step_->launch();
      step_->finish();
      finish_step();
      if (is_manual_ && !has_joined) deferral_ = Deferral::kNothing;
    }
  });
  return shadowed;
}

}  // namespace instep
