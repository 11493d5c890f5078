#include "reducer/reducer.h"

#include "bindings/grad_bucket.h"
#include "bindings/python.h"
#include "comm/optimizer_communicator.h"

namespace instep {
namespace {

class PythonWrapper final : public Wrapper {
 public:
  explicit PythonWrapper(py::handle object) : object_(object) {}

  std::shared_ptr<Communicator> connect() override {
    const py::gil_scoped_acquire gil;
    return object_.require().attr("connect")().cast<std::shared_ptr<Communicator>>();
  }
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
  reducer.set_buffers(std::move(buffers));
}

using ShardingTuples =
    std::vector<std::optional<std::pair<std::shared_ptr<GradShard>, at::Tensor>>>;

void set_shardings(Reducer& reducer, const ShardingTuples& tuples, size_t backpressure_bytes) {
  std::vector<Sharding> shardings;
  shardings.reserve(tuples.size());
  for (const auto& pair : tuples) {
    shardings.push_back(pair ? Sharding{pair->first, pair->second} : Sharding{});
  }
  reducer.set_shardings(std::move(shardings), backpressure_bytes);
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
  reducer.expect_backward(outputs);
}

std::pair<std::string, uint64_t> shadow(Reducer& reducer, double weight, bool has_joined) {
  const auto [kind, code] = reducer.shadow(weight, has_joined);
  if (kind == OpKind::kAnnounce) return {"announcement", code};
  if (kind == OpKind::kBuffers) return {"buffers", 0};
  return {kind == OpKind::kNoBackward ? "no_backward" : "step", 0};
}

Fields stats(const Reducer& reducer) {
  const Stats totals = reducer.stats();
  return {{"steps", static_cast<int64_t>(totals.steps)},
          {"compute_seconds", totals.compute},
          {"communication_seconds", totals.communication},
          {"waiting_seconds", totals.waiting},
          {"bytes", static_cast<int64_t>(totals.bytes)},
          {"buckets_started_early", static_cast<int64_t>(totals.buckets_started_early)},
          {"no_overlap_reason", name_of(totals.hold)},
          {"unused_parameters", reducer.unused_names()}};
}

std::shared_ptr<GradShard> make_shard(const std::vector<std::tuple<int, int64_t, int64_t>>& tuples,
                                      int64_t start, at::Tensor local_shard) {
  std::vector<ShardRange> ranges;
  ranges.reserve(tuples.size());
  for (const auto& [owner, first, length] : tuples) ranges.push_back({owner, first, length});
  return std::make_shared<GradShard>(std::move(ranges), start, std::move(local_shard));
}

std::vector<py::bytes> compare_messages(OptimizerCommunicator& comm, const std::string& message) {
  std::optional<py::gil_scoped_release> release(std::in_place);
  const std::vector<std::string> all = comm.compare(message);
  release.reset();
  return {all.begin(), all.end()};
}

}  // namespace

// The reducer's lock is always taken without the GIL, because its holder may call into Python.
void bind_reducer(py::module_& module) {
  py::class_<Reducer, std::shared_ptr<Reducer>>(module, "Reducer")
      .def(py::init([](bool as_views, py::handle wrapper, const LoggerHandle& logger) {
        return make_guarded<Reducer>(as_views, std::make_shared<PythonWrapper>(wrapper),
                                     Log(logger));
      }))
      .def("set_params", set_params)
      .def("set_buffers", set_buffers)
      .def("set_setting", &Reducer::set_setting, WithoutGil())
      .def("set_comm_hook",
           [](Reducer& reducer, py::handle runner) {
             auto hook = std::make_shared<PythonHook>(runner);
             const py::gil_scoped_release release;
             reducer.set_comm_hook(std::move(hook));
           })
      .def("set_bucket_limits", &Reducer::set_bucket_limits, WithoutGil())
      .def("set_shardings", set_shardings, WithoutGil())
      .def("model_digest", &Reducer::model_digest, WithoutGil())
      .def("reduce_now", &Reducer::reduce_now, WithoutGil())
      .def("set_wire_dtype", &Reducer::set_wire_dtype, WithoutGil())
      .def("set_drift_check", &Reducer::set_drift_check, WithoutGil())
      .def("turn_checks_off", &Reducer::turn_checks_off, WithoutGil())
      .def("set_step_callbacks", &Reducer::set_step_callbacks, WithoutGil())
      .def("set_lazy_buckets", &Reducer::set_lazy_buckets, WithoutGil())
      .def("set_manual_finalization", &Reducer::set_manual_finalization, WithoutGil())
      .def("finalize", &Reducer::finalize, WithoutGil())
      .def("take_pending_buffers", &Reducer::take_pending_buffers, WithoutGil())
      .def("averaging_state", &Reducer::averaging_state, WithoutGil())
      .def(
          "dirty_params", [](const Reducer& self) { return self.params_where(&Param::is_dirty); },
          WithoutGil())
      .def(
          "used_params", [](const Reducer& self) { return self.params_where(&Param::was_used); },
          WithoutGil())
      .def("set_weight", &Reducer::set_weight, WithoutGil())
      .def("begin_call", begin_call, WithoutGil())
      .def("end_call", end_call)
      .def("expect_backward", expect_backward)
      .def("share_state", &Reducer::share_state, WithoutGil())
      .def("share_buffers", &Reducer::share_buffers, WithoutGil())
      .def("verify_values", &Reducer::verify_values, WithoutGil())
      .def("announce", &Reducer::announce, WithoutGil())
      .def("skip_announced_step", &Reducer::skip_announced_step, WithoutGil())
      .def("shadow", shadow, WithoutGil())
      .def("stats", stats, WithoutGil())
      .def("has_rebuilt_plan", &Reducer::has_rebuilt_plan, WithoutGil())
      .def("is_stepping", &Reducer::is_stepping, WithoutGil());
}

void bind_sharded(py::module_& module) {
  module.def("format_by_rank",
             [](const std::vector<std::string>& by_rank, const std::string& indent) {
               return format_by_rank(group_ranks(by_rank), indent);
             });

  py::class_<GradShard, std::shared_ptr<GradShard>>(module, "GradShard")
      .def(py::init(&make_shard))
      .def_property_readonly("local_shard", &GradShard::local_shard)
      .def_property(
          "unreduced", [](const GradShard& shard) { return shard.unreduced; },
          [](GradShard& shard, const std::optional<at::Tensor>& unreduced) {
            shard.unreduced = unreduced.value_or(at::Tensor());
          });

  py::class_<OptimizerCommunicator, std::shared_ptr<OptimizerCommunicator>>(module,
                                                                            "OptimizerCommunicator")
      .def(py::init([](const std::shared_ptr<Communicator>& comm) {
        return make_guarded<OptimizerCommunicator>(comm);
      }))
      .def("begin", &OptimizerCommunicator::begin)
      .def("end", &OptimizerCommunicator::end)
      .def("compare", compare_messages)
      .def("broadcast", &OptimizerCommunicator::broadcast, WithoutGil());
}

}  // namespace instep
