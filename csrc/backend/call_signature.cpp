#include "backend/call_signature.h"

#include "base/digest.h"
#include "base/text.h"

namespace instep {
namespace {

// What Gloo threw on every rank.
// NOLINTNEXTLINE(misc-multiple-inheritance): the way to nest an exception
struct Refusal : Agreed<std::exception>, std::nested_exception {};

// Gloo aborts the process if an all-to-all receives more than it expects, so check first.
void match_amounts(Communicator& comm, const CallSignature& call) {
  const auto sends = comm.gather(call.sends);
  std::string complaint;
  for (int from = 0; from < comm.size() && complaint.empty(); ++from) {
    if (const int64_t sent = sends[from][comm.rank()]; sent != call.expects[from]) {
      complaint = cat("expects ", count_of(call.expects[from], "element"), " from rank ", from,
                      ", which sends ", sent);
    }
  }
  const std::vector<RankGroup> complaints = group_ranks(comm.gather(complaint));
  if (complaints.empty()) return;
  comm.log().raise<Agreed<DesyncError>>(
      "calls", cat("the sizes in ", call.name, " do not match.\n", format_by_rank(complaints, "  "),
                   "Nothing was exchanged. Each rank must expect what the others send it."));
}

void require_same_call(Communicator& comm, const CallSignature& call) {
  const auto calls = group_ranks(comm.agree(call.digest(), [&] { return call.describe(); }));
  if (!calls.empty()) {
    comm.log().raise<Agreed<DesyncError>>(
        "calls",
        cat("ranks made different calls as the group's collective ", comm.progress().steps + 1,
            ".\n", format_by_rank(calls, "  "),
            "Every rank of a group must call the same collectives in the same order, with the "
            "same\n"
            "shapes and dtypes. Nothing was exchanged. Look for a call that depends on the rank,\n"
            "or a size that depends on its data."),
        {{"ranks", minority_ranks(calls)}});
  }
  if (!call.problem.empty()) {
    comm.log().raise<Agreed<Error>>("argument", cat("all ranks called ", call.describe(), "."));
  }
  if (!call.sends.empty()) match_amounts(comm, call);
}

}  // namespace

void CallSignature::add(const at::Tensor& tensor) {
  const c10::IntArrayRef sizes = tensor.sizes();
  forms.push_back({tensor.scalar_type(), tensor.is_sparse(), {sizes.begin(), sizes.end()}});
}

void CallSignature::require(bool holds, const char* otherwise) {
  if (!holds && problem.empty()) problem = otherwise;
}

uint64_t CallSignature::digest() const {
  uint64_t state = digest_of(name, digest_of(op, digest_of(problem, root)));
  for (const Form& form : forms) {
    state = mix(mix(state, static_cast<uint64_t>(form.dtype)), form.is_sparse ? 1 : 2);
    state = digest_of(form.sizes, state);
  }
  return state;
}

std::string CallSignature::describe() const {
  constexpr size_t kMostForms = 8;
  std::string text(name);
  if (!op.empty()) text += cat("(", op, ")");
  if (root >= 0) text += cat(" with root ", root);
  for (size_t i = 0; i < std::min(forms.size(), kMostForms); ++i) {
    const Form& form = forms[i];
    text += cat(i == 0 ? " of " : ", ", form.is_sparse ? "sparse " : "",
                c10::getDtypeNames(form.dtype).first);
    const std::vector<int64_t> sizes(form.sizes.begin(), form.sizes.end());
    if (sizes != std::vector<int64_t>{-1}) text += " " + list_of(sizes);
  }
  if (forms.size() > kMostForms) {
    text += cat(" and ", forms.size() - kMostForms, " more (digest ", std::hex, digest(), ")");
  }
  return problem.empty() ? text : cat(text, ", but ", problem);
}

void perform(Communicator& comm, const CallSignature& call, const std::function<void()>& move) {
  if (comm.watchdog().is_stopped() && !comm.is_broken()) {
    throw Error("the process group has been shut down.");
  }
  comm.set_call([&call] { return call.describe(); });
  try {
    comm.run([&] {
      require_same_call(comm, call);
      move();
    });
  } catch (const Recoverable& error) {
    ++comm.progress().steps;
    if (const auto* refusal = dynamic_cast<const Refusal*>(&error)) refusal->rethrow_nested();
    throw;
  }
  ++comm.progress().steps;
}

void pass_on(Communicator& comm, const std::function<std::unique_ptr<Work>()>& start) {
  const auto require_same_outcome = [&](bool has_begun, const std::string& reason) {
    const auto reasons =
        comm.agree(has_begun ? 1 : 0, [&] { return reason.substr(0, reason.find('\n')); });
    if (reasons.empty()) return;
    comm.log().raise<DesyncError>(
        "calls",
        cat("Gloo refused a collective on some ranks, and began it on the others.\n",
            format_by_rank(group_ranks(reasons), "  "), "Correct those ranks' arguments."));
  };
  std::unique_ptr<Work> work;
  try {
    work = start();
  } catch (const std::exception& error) {
    require_same_outcome(false, error.what());
    throw Refusal();
  }
  require_same_outcome(true, "");
  work->wait(comm.watchdog());
}

}  // namespace instep
