#include "backend/call_signature.h"

#include "base/digest.h"
#include "base/text.h"

namespace instep {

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

std::string describe_calls(const std::vector<std::string>& by_rank, uint64_t number) {
  return cat(
      "ranks made different calls as the group's collective ", number, ".\n",
      format_by_rank(group_ranks(by_rank), "  "),
      "Every rank of a group must call the same collectives in the same order, with the same\n"
      "shapes and dtypes. Nothing was exchanged. Look for a call that depends on the rank,\n"
      "or a size that depends on its data.");
}

}  // namespace instep
