#include "autograd/engine.h"

#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/variable.h>

#include <algorithm>
#include <map>

#include "autograd/backward_call.h"
#include "base/digest.h"
#include "base/errors.h"

namespace instep {
namespace {

namespace ag = torch::autograd;
// A std::shared_ptr up to torch 2.11, and a c10::intrusive_ptr after.
using NodePtr = decltype(ag::impl::grad_accumulator(std::declval<at::Tensor>()));
using WeakListener = std::weak_ptr<BackwardListener>;

template <typename N, typename Ptr = NodePtr, typename... Args>
Ptr make_node(Args&&... args) {
  if constexpr (std::is_same_v<Ptr, std::shared_ptr<ag::Node>>) {
    return std::make_shared<N>(std::forward<Args>(args)...);
  } else {
    return c10::make_intrusive<N>(std::forward<Args>(args)...);
  }
}

PythonProbes python_probes{[](ag::Node&) { return false; }, [] { return true; }};

bool is_python_function(const ag::Node& node) {
  return std::string_view(typeid(node).name()).ends_with("PyNodeE");
}

// Under autocast all forwards share one cast of each parameter, so it belongs to none of them.
bool is_cast_of_leaf(const ag::Node& node) {
  return node.num_outputs() == 1 && node.next_edge(0).is_valid() &&
         node.next_edge(0).function->num_outputs() == 0 && node.name() == "ToCopyBackward0";
}

// Removes `hook`, unless a backward is running: the engine may be iterating over `hooks`.
template <typename Hook>
void remove_hook(std::vector<std::unique_ptr<Hook>>& hooks, const Hook* hook) {
  if (task::id() != task::kNone) return;
  std::erase_if(hooks, [&](const auto& candidate) { return candidate.get() == hook; });
}

template <typename Hook>
struct Uncompiled : Hook {
  void compiled_args(torch::dynamo::autograd::CompiledNodeArgs&) const override {
    throw Error(
        "compiled autograd cannot run instep's reducer. Set torch._dynamo.config.optimize_ddp = "
        "\"python_reducer\" before wrapping the model, or turn compiled autograd off.");
  }
};

struct BeforeGradient final : Uncompiled<ag::FunctionPreHook> {
  BeforeGradient(WeakListener to, size_t index) : listener(std::move(to)), param(index) {}

  Tensors operator()(const Tensors& grads) override {
    if (auto live = listener.lock()) live->before_gradient(param, grads[0]);
    return grads;
  }

  WeakListener listener;
  size_t param;
};

struct AfterGradient final : Uncompiled<ag::FunctionPostHook> {
  AfterGradient(WeakListener to, size_t index, const ag::Node& on)
      : listener(std::move(to)), param(index), node(on) {}

  Tensors operator()(const Tensors& outputs, const Tensors& inputs) override {
    if (auto live = listener.lock())
      live->after_gradient(param, inputs[0], is_shared_by_wrappers());
    return outputs;
  }

  bool is_shared_by_wrappers() const {
    return std::ranges::any_of(node.post_hooks(), [this](const auto& hook) {
      if (hook.get() == this) return false;
      const auto* other = dynamic_cast<const AfterGradient*>(hook.get());
      return other != nullptr && !other->listener.expired();
    });
  }

  WeakListener listener;
  size_t param;
  const ag::Node& node;
};

struct OutputMark final : Uncompiled<ag::FunctionPreHook> {
  explicit OutputMark(WeakListener to) : listener(std::move(to)) {}

  Tensors operator()(const Tensors& grads) override {
    if (auto live = listener.lock()) live->on_output();
    return grads;
  }

  WeakListener listener;
};

struct LeafMark {
  ~LeafMark() {
    hook->listener.reset();
    remove_hook<ag::FunctionPreHook>(node->pre_hooks(), hook);
  }

  NodePtr node;
  OutputMark* hook = nullptr;
};

// Calls the listeners when one graph task ends. If the task fails, the engine drops its callbacks
// unrun, and the destructor reports the failure. On the CPU the destructor runs before the
// exception reaches the user. On a device thread it may run later, so there the listeners go to the
// task's BackwardCall, as those of a nested task always do.
class BackwardFinalizer {
 public:
  explicit BackwardFinalizer(int task) : task_(task), call_(BackwardCall::current()) {
    if (call_) call_->expect_listeners();
  }
  BackwardFinalizer(const BackwardFinalizer&) = delete;
  BackwardFinalizer& operator=(const BackwardFinalizer&) = delete;
  ~BackwardFinalizer() {
    if (call_) {
      call_->take_over(take());
    } else {
      for (const auto& listener : take()) listener->on_backward_failure(false);
    }
  }

  static void add(std::shared_ptr<BackwardListener> listener) {
    const int id = task::id();
    std::unique_lock lock(mutex());
    std::shared_ptr<BackwardFinalizer> finalizer = by_task()[id].lock();
    const bool is_new = !finalizer;
    if (is_new) by_task()[id] = finalizer = std::make_shared<BackwardFinalizer>(id);
    finalizer->listeners_.push_back(std::move(listener));
    lock.unlock();
    if (is_new) queue(finalizer);
  }

  static void postpone() {
    std::unique_lock lock(mutex());
    const auto found = by_task().find(task::id());
    const auto finalizer = found == by_task().end() ? nullptr : found->second.lock();
    lock.unlock();
    if (finalizer) queue(finalizer);
  }

 private:
  using Listeners = std::vector<std::shared_ptr<BackwardListener>>;

  // Hands the listeners of a nested task to the task around it, once the node that started the
  // nested one has returned.
  struct Relay final : ag::FunctionPostHook {
    explicit Relay(const Listeners& waiting) : listeners(waiting.begin(), waiting.end()) {}

    Tensors operator()(const Tensors& outputs, const Tensors&) override {
      for (const WeakListener& listener : std::exchange(listeners, {})) {
        if (auto live = listener.lock()) add(std::move(live));
      }
      return outputs;
    }

    std::vector<WeakListener> listeners;
  };

  // Never destroyed: the engine's threads may outlive static objects.
  static std::mutex& mutex() {
    static auto* const mutex = new std::mutex;
    return *mutex;
  }
  static std::map<int, std::weak_ptr<BackwardFinalizer>>& by_task() {
    static auto* const map = new std::map<int, std::weak_ptr<BackwardFinalizer>>;
    return *map;
  }

  static void queue(const std::shared_ptr<BackwardFinalizer>& finalizer) {
    task::then([finalizer, turn = ++finalizer->queued_] {
      if (turn == finalizer->queued_) finalizer->run();
    });
  }

  Listeners take() {
    const std::scoped_lock lock(mutex());
    by_task().erase(task_);
    std::ranges::sort(listeners_, {}, &BackwardListener::serial);
    return std::exchange(listeners_, {});
  }

  void run() {
    const Listeners listeners = take();
    if (const auto call = std::exchange(call_, nullptr)) {
      call->take_over(call->is_nested() ? listeners : Listeners());
      if (call->is_nested()) return;
    }
    if (task::is_in_function()) {
      ag::get_current_node()->add_post_hook(std::make_unique<Relay>(listeners));
      return;
    }
    std::exception_ptr error;
    bool is_ours = false;
    for (const auto& listener : listeners) {
      if (error) {
        listener->on_backward_failure(/*at_once=*/!is_ours);
        continue;
      }
      try {
        listener->on_backward_end();
      } catch (const Error&) {
        error = std::current_exception();
        is_ours = true;  // so the other ranks have it too, and will not keep us waiting
      } catch (...) {
        error = std::current_exception();
      }
    }
    if (error) throw_through_engine(error);
  }

  const int task_;
  std::shared_ptr<BackwardCall> call_;
  std::atomic<uint64_t> queued_ = 0;
  Listeners listeners_;
};

struct CustomBackward final : ag::Node {
  explicit CustomBackward(std::function<Tensors(Tensors)> function)
      : backward(std::move(function)) {}

  std::string name() const override { return "InstepMeanBackward"; }

  const std::function<Tensors(Tensors)> backward;

 protected:
  Tensors apply(Tensors&& grads) override { return backward(std::move(grads)); }
};

std::atomic<Translator> installed_translator = nullptr;

}  // namespace

struct GradHook::Hooks {
  NodePtr node;  // a parameter holds its accumulator only weakly
  BeforeGradient* before;
  AfterGradient* after;
};

GradHook::GradHook(const at::Tensor& param, size_t index, const WeakListener& listener) {
  NodePtr node = ag::impl::grad_accumulator(param);
  auto before = std::make_unique<BeforeGradient>(listener, index);
  auto after = std::make_unique<AfterGradient>(listener, index, *node);
  hooks_ = std::make_unique<Hooks>(Hooks{node, before.get(), after.get()});
  node->add_pre_hook(std::move(before));
  node->add_post_hook(std::move(after));
}

GradHook::~GradHook() {
  hooks_->before->listener.reset();
  hooks_->after->listener.reset();
  remove_hook<ag::FunctionPreHook>(hooks_->node->pre_hooks(), hooks_->before);
  remove_hook<ag::FunctionPostHook>(hooks_->node->post_hooks(), hooks_->after);
}

bool GradHook::is_current(const at::Tensor& param) const {
  return ag::impl::try_get_grad_accumulator(param) == hooks_->node;
}

void GradHook::renumber(size_t index) {
  hooks_->before->param = hooks_->after->param = index;
}

bool GradHook::has_python_hooks() const {
  return python_probes.has_hooks(*hooks_->node);
}

std::shared_ptr<void> mark_output(const at::Tensor& output, const WeakListener& listener) {
  auto hook = std::make_unique<OutputMark>(listener);
  if (const NodePtr& node = output.grad_fn()) {
    // First of all hooks, so that the step has begun even if one of the user's raises.
    auto& hooks = node->tensor_pre_hooks();
    hooks.insert(hooks.begin(), std::move(hook));
    return nullptr;
  }
  auto mark = std::make_shared<LeafMark>();
  mark->node = ag::impl::grad_accumulator(output);
  mark->hook = hook.get();
  mark->node->add_pre_hook(std::move(hook));
  return mark;
}

NodeRange NodeRange::starting_now() {
  const uint64_t next = at::sequence_number::peek();
  return {at::RecordFunction::currentThreadId(), next, next};
}

NodeRange NodeRange::ending_now() const {
  const NodeRange here = starting_now();
  return {thread, first, here.thread == thread ? here.first : first};
}

int task::id() {
  return ag::get_current_graph_task_id();
}

bool task::is_in_function() {
  const NodePtr node = ag::get_current_node();
  if (!node) return false;
  const ag::Node& current = *node;
  if (is_python_function(current)) return python_probes.is_called_from_function();
  return std::string_view(typeid(current).name()).find("CppNode") != std::string_view::npos;
}

bool task::accumulates_everywhere() {
  const auto* selection = ag::get_current_graph_task_exec_info();
  return selection != nullptr && selection->empty();
}

bool task::is_distributed() {
  // The distributed engine walks the graph itself, and keeps no list of its nodes.
  const auto* nodes = ag::get_current_graph_task_nodes_in_graph();
  return nodes != nullptr && nodes->empty() && !accumulates_everywhere();
}

bool task::passes_through(std::span<const NodeRange> ranges) {
  const auto* nodes = ag::get_current_graph_task_nodes_in_graph();
  if (nodes == nullptr || ranges.empty()) return false;
  const uint64_t newest = std::ranges::max(ranges, {}, &NodeRange::end).end;
  return std::ranges::any_of(*nodes, [&](const ag::Node* node) {
    const uint64_t number = node->sequence_nr();
    const auto holds_it = [&](const NodeRange& range) {
      return range.first <= number && number < range.end && range.thread == node->thread_id();
    };
    return number < newest && std::ranges::any_of(ranges, holds_it) && !is_cast_of_leaf(*node);
  });
}

bool task::may_reenter() {
  const auto* nodes = ag::get_current_graph_task_nodes_in_graph();
  return nodes != nullptr && std::ranges::any_of(*nodes, [](const ag::Node* node) {
           // Names are slow to make, so only Python functions are asked for theirs.
           return is_python_function(*node) && node->name().find("Checkpoint") != std::string::npos;
         });
}

task::PythonCode task::find_python_code() {
  PythonCode found;
  const auto* nodes = ag::get_current_graph_task_nodes_in_graph();
  if (nodes == nullptr) return found;
  for (ag::Node* node : *nodes) {
    found.hooks = found.hooks || python_probes.has_hooks(*node);
    found.functions = found.functions || is_python_function(*node);
  }
  return found;
}

std::optional<task::GraphDigest> task::digest_graph() {
  const auto* in_graph = ag::get_current_graph_task_nodes_in_graph();
  if (in_graph == nullptr || in_graph->empty() || !accumulates_everywhere()) return std::nullopt;
  // The engine runs the newest node that is ready, and an accumulator as soon as it is ready.
  const auto is_leaf = [](const ag::Node& node) { return node.num_outputs() == 0; };
  std::vector<ag::Node*> nodes;
  for (ag::Node* node : *in_graph) {
    if (node->device() != (*in_graph->begin())->device()) return std::nullopt;
    if (!is_leaf(*node)) nodes.push_back(node);
  }
  std::ranges::sort(nodes, std::greater(), &ag::Node::sequence_nr);

  GraphDigest digest;
  std::optional<uint64_t> last_serial;
  const auto add_node = [&](ag::Node& node) {
    digest.graph = mix(digest.graph, reinterpret_cast<uintptr_t>(&typeid(node)));
    const size_t before = node.tensor_pre_hooks().size() + node.pre_hooks().size();
    digest.hooks = mix(mix(digest.hooks, before), node.post_hooks().size());
  };
  const auto add_leaf = [&](ag::Node& leaf) {
    add_node(leaf);
    for (const auto& hook : leaf.post_hooks()) {
      const auto* ours = dynamic_cast<const AfterGradient*>(hook.get());
      const auto listener = ours != nullptr ? ours->listener.lock() : nullptr;
      if (!listener) continue;
      const uint64_t serial = listener->serial();
      digest.graph = mix(mix(digest.graph, serial), ours->param);
      digest.is_joint |= last_serial.value_or(serial) != serial;
      if (std::exchange(last_serial, serial) != serial)
        digest.turns = mix(digest.turns, serial + 1);
    }
  };
  for (ag::Node* node : nodes) {
    add_node(*node);
    for (const ag::Edge& edge : node->next_edges()) {
      if (!edge.is_valid()) continue;
      if (is_leaf(*edge.function)) {
        add_leaf(*edge.function);
        continue;
      }
      const auto next = std::ranges::lower_bound(nodes, edge.function->sequence_nr(),
                                                 std::greater(), &ag::Node::sequence_nr);
      digest.graph = mix(digest.graph, next - nodes.begin());
    }
  }
  if (!digest.is_joint) digest.turns = 0;
  return digest;
}

void task::then(std::function<void()> callback) {
  ag::Engine::get_default_engine().queue_callback(std::move(callback));
}

void call_at_end(std::shared_ptr<BackwardListener> listener) {
  BackwardFinalizer::add(std::move(listener));
}

void postpone_end() {
  BackwardFinalizer::postpone();
}

void set_python_probes(PythonProbes probes) {
  python_probes = probes;
}

void set_translator(Translator translator) {
  installed_translator = translator;
}

void throw_through_engine(const std::exception_ptr& error) {
  if (const Translator translate = installed_translator; translate && !task::is_distributed()) {
    translate(error);
  }
  std::rethrow_exception(error);
}

void attach_backward(const Tensors& inputs, const Tensors& outputs,
                     std::function<Tensors(Tensors)> backward) {
  const NodePtr node = make_node<CustomBackward>(std::move(backward));
  for (const at::Tensor& input : inputs) {
    node->add_next_edge(input.defined() ? ag::impl::gradient_edge(input) : ag::Edge());
  }
  for (const at::Tensor& output : outputs) {
    ag::impl::set_gradient_edge(output, {node, node->add_input_metadata(output)});
  }
}

}  // namespace instep
