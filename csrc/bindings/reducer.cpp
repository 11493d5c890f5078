#include "bindings/python.h"
#include "observers/observers.h"
#include "reductions/reductions.h"

namespace instep {
namespace {

class PythonWrapper final : public Wrapper {
 public:
  explicit PythonWrapper(py::handle object) : object_(object) {}

  void on_accelerator() override { call("on_accelerator"); }
  bool is_syncing() override {
    const py::gil_scoped_acquire gil;
    return object_.require().attr("is_syncing")().cast<bool>();
  }
  void before_step() override { call("before_step"); }
  void after_step() override { call("after_step"); }

 private:
  void call(const char* method) {
    const py::gil_scoped_acquire gil;
    object_.require().attr(method)();
  }

  const WeakObject object_;
};

class PythonHook final : public CommHook {
 public:
  explicit PythonHook(py::handle runner) : runner_(runner) {}

  void start(const HookBucket& bucket) override {
    const py::gil_scoped_acquire gil;
    runner_.require().attr("start")(make_grad_bucket(bucket));
  }

  std::optional<at::Tensor> take(Seconds limit) override {
    const py::gil_scoped_acquire gil;
    return runner_.require().attr("take")(limit).cast<std::optional<at::Tensor>>();
  }

 private:
  const WeakObject runner_;
};

using ParamTuples = std::vector<std::tuple<std::string, py::object, Tensors, bool, bool>>;
using BufferTuples = std::vector<std::tuple<std::string, py::object, Tensors>>;

std::shared_ptr<const at::Tensor> handle_on(py::object tensor) {
  if (!is_tensor(tensor.ptr())) throw py::type_error("expected a tensor");
  PyObject* object = tensor.release().ptr();
  return {&THPVariable_Unpack(object),
          [object](const at::Tensor*) { drop_from_any_thread(object); }};
}

bool set_params(Reducer& reducer, const ParamTuples& tuples) {
  std::vector<ParamSpec> params;
  params.reserve(tuples.size());
  for (const auto& [name, tensor, inner, expects_sparse, is_delayed] : tuples) {
    params.push_back({{name, handle_on(tensor), inner}, expects_sparse, is_delayed});
  }
  const py::gil_scoped_release release;
  return reducer.set_params(std::move(params));
}

void set_buffers(Reducer& reducer, const BufferTuples& tuples) {
  std::vector<HeldTensor> buffers;
  buffers.reserve(tuples.size());
  for (const auto& [name, tensor, inner] : tuples)
    buffers.push_back({name, handle_on(tensor), inner});
  const py::gil_scoped_release release;
  reducer.with_context([&](StepContext& c) { c.replica.set_buffers(std::move(buffers)); });
}

std::shared_ptr<Reducer> make_reducer(bool as_views, py::handle wrapper,
                                      const LoggerHandle& logger) {
  const auto dist_autograd = make_dist_autograd(as_views, Log(logger));
  auto reducer =
      guarded(new Reducer(std::make_shared<PythonWrapper>(wrapper), dist_autograd, Log(logger)));
  reducer->with_context([&](StepContext& context) {
    context.observers = {make_drift_check(), make_non_finite_check(), make_straggler_check(),
                         make_second_order(reducer), dist_autograd};
  });
  return reducer;
}

void use_all_reduce(Reducer& reducer, bool as_views, py::handle hook_runner) {
  auto reduction = hook_runner.is_none()
                       ? make_all_reduce(as_views)
                       : make_hook_reduction(std::make_shared<PythonHook>(hook_runner), as_views);
  const py::gil_scoped_release release;
  reducer.set_reduction(std::move(reduction));
}

using ShardingTuples =
    std::vector<std::optional<std::pair<std::shared_ptr<GradShard>, at::Tensor>>>;

void use_reduce_scatter(Reducer& reducer, const ShardingTuples& tuples, size_t backpressure_bytes) {
  std::vector<Sharding> shardings;
  shardings.reserve(tuples.size());
  for (const auto& pair : tuples) {
    shardings.push_back(pair ? Sharding{pair->first, pair->second} : Sharding{});
  }
  reducer.set_reduction(make_reduce_scatter(std::move(shardings), backpressure_bytes));
  reducer.forbid_tentative_steps();
}

// As a tuple, which is quicker to cross into Python with than a bound class.
using RangeTuple = std::pair<uint64_t, uint64_t>;

RangeTuple begin_call(Reducer& reducer, bool syncs) {
  const NodeRange range = reducer.begin_call(syncs);
  return {range.thread, range.first};
}

void end_call(Reducer& reducer, RangeTuple started, py::handle output, bool syncs,
              bool is_forward) {
  const Tensors outputs = syncs ? find_outputs(output) : Tensors();
  const py::gil_scoped_release release;
  reducer.end_call({started.first, started.second, started.second}, outputs, syncs, is_forward);
}

void expect_backward(Reducer& reducer, py::handle output) {
  const Tensors outputs = find_outputs(output);
  const py::gil_scoped_release release;
  reducer.expect_backward(outputs, /*arms=*/true);
}

// Under join(): tells shadowing ranks what comes next, by a code that is the caller's to define.
// Returns whether any rank shadows.
bool announce(Reducer& reducer, uint64_t code) {
  reducer.forbid_tentative_steps();
  bool is_shadowed = false;
  reducer.exchange(OpKind::kAnnounce, code, [&](StepContext& context, const Headers& headers) {
    is_shadowed = std::ranges::count(headers, OpKind::kShadow, &Header::kind) > 0;
    context.earlier_means.in_join(is_shadowed);
  });
  return is_shadowed;
}

// What the other ranks were doing and, for an announcement, their codes combined with "or".
std::pair<std::string, uint64_t> shadow(Reducer& reducer, double weight, bool has_joined) {
  const Headers headers = reducer.shadow(weight, has_joined ? Header::kJoined : 0, !has_joined);
  if (have_all_joined(headers)) return {"all_joined", 0};
  const OpKind kind = headers[leader_of(headers)].kind;
  uint64_t code = 0;
  for (const Header& header : headers) code |= header.detail;
  if (kind == OpKind::kAnnounce) return {"announcement", code};
  if (kind == OpKind::kBuffers) return {"buffers", 0};
  return {kind == OpKind::kNoBackward ? "no_backward" : "step", 0};
}

Fields describe_stats(const StepContext& context) {
  const Stats& totals = context.stats;
  std::vector<std::string> unused;
  for (const size_t index : totals.unused) {
    if (index < context.replica.params().size())
      unused.push_back(context.replica.params()[index].name);
  }
  return {{"steps", static_cast<int64_t>(totals.steps)},
          {"compute_seconds", totals.compute},
          {"communication_seconds", totals.communication},
          {"waiting_seconds", totals.waiting},
          {"other_seconds", totals.other},
          {"bytes", static_cast<int64_t>(totals.bytes)},
          {"buckets_started_early", static_cast<int64_t>(totals.buckets_started_early)},
          {"no_overlap_reason", name_of(totals.hold)},
          {"unused_parameters", unused}};
}

void set_setting(Reducer& reducer, const std::string& name, const std::string& value) {
  reducer.with_context([&](StepContext& c) { c.replica.set_setting(name, value); });
}

// A method that returns what `use(context)` does.
auto on_context(auto use) {
  return [use](Reducer& reducer) { return reducer.with_context(use); };
}

auto params_where(bool Param::* flag) {
  return on_context([flag](const StepContext& context) {
    std::vector<size_t> indices;
    for (size_t i = 0; i < context.replica.params().size(); ++i) {
      if (context.replica.params()[i].*flag) indices.push_back(i);
    }
    return indices;
  });
}

std::shared_ptr<GradShard> make_shard(const RangeTuples& ranges, int64_t start,
                                      at::Tensor local_shard) {
  return std::make_shared<GradShard>(ranges_of(ranges), start, std::move(local_shard));
}

}  // namespace

// The reducer's lock is always taken without the GIL, because its holder may call into Python.
void bind_reducer(py::module_& module) {
  module.def("steps_of_process", steps_of_process);
  py::class_<ReducerOptions>(module, "ReducerOptions")
      .def(py::init<>())
      .def_readwrite("bucket_limits", &ReducerOptions::bucket_limits)
      .def_readwrite("rebuilds_once", &ReducerOptions::rebuilds_once)
      .def_readwrite("wire_dtype", &ReducerOptions::wire_dtype)
      .def_readwrite("has_lazy_buckets", &ReducerOptions::has_lazy_buckets)
      .def_readwrite("finalizes_manually", &ReducerOptions::finalizes_manually)
      .def_readwrite("has_step_callbacks", &ReducerOptions::has_step_callbacks)
      .def_readwrite("is_strict", &ReducerOptions::is_strict)
      .def_readwrite("checks_drift", &ReducerOptions::checks_drift)
      .def_readwrite("checks_finite", &ReducerOptions::checks_finite);

  const auto has_rebuilt = [](const StepContext& c) { return c.shared.rebuilds > 0; };
  const auto local_buffers = [](const StepContext& c) { return c.replica.local_buffers(); };
  const auto pending_buffers = [](const StepContext& c) { return c.buffers.flats(); };
  const auto take_pending_buffers = [](StepContext& c) { c.buffers.apply(c.replica); };
  const auto averaging_state = [](const StepContext& c) {
    return std::pair(c.shared.steps, c.has_local_gradients);
  };
  const auto skip_announced = [](Reducer& self) { self.exchange(OpKind::kNoBackward, 0); };
  py::class_<Reducer, std::shared_ptr<Reducer>>(module, "Reducer")
      .def(py::init(&make_reducer))
      .def("set_options", &Reducer::set_options, WithoutGil())
      .def("set_communicator", &Reducer::set_communicator, WithoutGil())
      .def("use_all_reduce", use_all_reduce)
      .def("use_reduce_scatter", use_reduce_scatter, WithoutGil())
      .def("set_params", set_params)
      .def("set_buffers", set_buffers)
      .def("set_setting", set_setting, WithoutGil())
      .def("set_weight", &Reducer::set_weight, WithoutGil())
      .def("begin_call", begin_call, WithoutGil())
      .def("end_call", end_call)
      .def("expect_backward", expect_backward)
      .def("reduce_now", &Reducer::reduce_now, WithoutGil())
      .def("finalize", &Reducer::finalize, WithoutGil())
      .def("share_state", &Reducer::share_state, WithoutGil())
      .def("share_buffers", &Reducer::share_buffers, WithoutGil())
      .def("pending_buffers", on_context(pending_buffers), WithoutGil())
      .def("take_pending_buffers", on_context(take_pending_buffers), WithoutGil())
      .def("verify_values", verify_values, WithoutGil())
      .def("announce", announce, WithoutGil())
      .def("skip_announced_step", skip_announced, WithoutGil())
      .def("shadow", shadow, WithoutGil())
      .def("model_digest", &Reducer::model_digest, WithoutGil())
      .def("averaging_state", on_context(averaging_state), WithoutGil())
      .def("is_stepping", &Reducer::is_stepping, WithoutGil())
      .def("dirty_params", params_where(&Param::is_dirty), WithoutGil())
      .def("used_params", params_where(&Param::was_used), WithoutGil())
      .def("local_buffers", on_context(local_buffers), WithoutGil())
      .def("stats", on_context(describe_stats), WithoutGil())
      .def("has_rebuilt_plan", on_context(has_rebuilt), WithoutGil());

  py::class_<GradShard, std::shared_ptr<GradShard>>(module, "GradShard")
      .def(py::init(&make_shard))
      .def_property_readonly("local_shard", &GradShard::local_shard)
      .def_property(
          "unreduced", [](const GradShard& shard) { return shard.unreduced; },
          [](GradShard& shard, const std::optional<at::Tensor>& unreduced) {
            shard.unreduced = unreduced.value_or(at::Tensor());
          });
}

}  // namespace instep
