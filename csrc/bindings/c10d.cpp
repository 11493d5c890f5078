// The bindings that need torch's c10d types, whose headers are slow to compile.
#include <torch/csrc/distributed/c10d/comm.hpp>

#include "backend/backend.h"
#include "backend/collectives.h"
#include "bindings/python.h"
#include "comm/topology.h"
#include "monitor/diagnose.h"
#include "monitor/process.h"
#include "plan/tensors.h"
#include "reductions/reductions.h"
#include "transport/c10d/c10d_group.h"
#include "transport/shm/shm_peer_channel.h"

namespace instep {
namespace {

using ProcessGroup = c10::intrusive_ptr<c10d::ProcessGroup>;
using Backend = c10::intrusive_ptr<c10d::Backend>;

// Lives only during a call from Python, which holds the object.
class PythonWaiter final : public Waiter {
 public:
  explicit PythonWaiter(py::handle object) : object_(object) {}

  void still_waiting(Seconds since) override {
    const py::gil_scoped_acquire gil;
    object_.attr("still_waiting")(since);
  }
  void failed(const std::string& what) override {
    const py::gil_scoped_acquire gil;
    object_.attr("failed")(what);
  }

 private:
  const py::handle object_;
};

class PythonInterpreter final : public Interpreter {
 public:
  explicit PythonInterpreter(py::handle sampler) : sampler_(sampler) {}

  StackInfo sample_stack(uint64_t thread) override {
    using Counts = std::map<std::string, std::pair<uint64_t, uint64_t>>;
    const py::gil_scoped_acquire gil;
    const py::object sampler = sampler_.get();
    StackInfo found{.stack = "(not available)"};
    if (sampler.is_none()) return found;
    call_without_unwinding("instep's stack sampler", [&] {
      Counts counts;
      std::tie(found.group_destroyed, found.stack, found.collective, found.collective_group, counts,
               found.has_other_threads) =
          sampler.attr("sample")(thread)
              .cast<std::tuple<bool, std::string, std::string, std::string, Counts, bool>>();
      for (const auto& [group, count] : counts)
        found.issued.push_back({group, count.first, count.second});
    });
    return found;
  }

  void check_interrupt(bool is_overdue) override { check_signals(is_overdue); }

 private:
  const WeakObject sampler_;
};

// Borrows the tensors: counting references to them would take longer than all the rest.
auto assign(const py::tuple& objects, const std::vector<int64_t>& limits,
            const std::vector<bool>& expect_sparse, const std::vector<int64_t>& indices,
            const LoggerHandle& logger) {
  std::vector<const at::Tensor*> tensors;
  tensors.reserve(objects.size());
  for (const py::handle object : objects) {
    if (!is_tensor(object.ptr())) throw py::type_error("expected a tensor");
    tensors.push_back(&THPVariable_Unpack(object.ptr()));
  }
  std::pair<std::vector<std::vector<size_t>>, std::vector<size_t>> result;
  for (Bucket& bucket : assign_tensors(tensors, limits, expect_sparse, indices, Log(logger))) {
    result.first.push_back(std::move(bucket.members));
    result.second.push_back(bucket.limit);
  }
  return result;
}

using NamedTensors = std::vector<std::pair<std::string, at::Tensor>>;

void verify_over(const ProcessGroup& group, c10::Device device, const NamedTensors& params,
                 const NamedTensors& buffers, py::handle waiter, const LoggerHandle& logger) {
  Manifest manifest;
  for (const auto& [name, tensor] : params) manifest.params.push_back(describe(name, tensor));
  for (const auto& [name, tensor] : buffers) manifest.buffers.push_back(describe(name, tensor));
  PythonWaiter adapted(waiter);
  verify(*make_c10d_control(borrow_group(group), device), manifest, adapted, Log(logger));
}

std::vector<std::string> gather_over(const ProcessGroup& group, const std::string& text,
                                     py::handle waiter) {
  PythonWaiter adapted(waiter);
  return gather_bytes(*make_c10d_control(borrow_group(group), c10::kCPU), text, adapted);
}

using ProcessTuples = std::vector<std::tuple<std::string, int64_t, uint64_t, bool>>;

// `backend` links the ranks `on_gloo`, and `segment`, if there is one, the ranks `on_host`.
std::shared_ptr<PeerMonitor> make_peer_monitor(const Backend& backend, std::vector<int> on_gloo,
                                               const std::shared_ptr<Segment>& segment,
                                               std::vector<int> on_host,
                                               const ProcessTuples& tuples, py::handle sampler) {
  std::vector<ProcessInfo> processes;
  processes.reserve(tuples.size());
  for (const auto& [host, pid, started, is_local] : tuples)
    processes.push_back({host, pid, started, is_local});
  const int rank = on_gloo.at(backend->getRank());
  std::vector<PeerLinks> links;
  links.push_back({make_gloo_peer_channel(backend), std::move(on_gloo)});
  if (segment) {
    auto channel = std::make_unique<ShmPeerChannel>(
        std::shared_ptr<std::byte>(segment, segment->data()),
        std::ranges::find(on_host, rank) - on_host.begin(), on_host.size());
    links.push_back({std::move(channel), std::move(on_host)});
  }
  auto* monitor = new std::shared_ptr(PeerMonitor::start(
      rank, std::move(processes), std::move(links), std::make_shared<PythonInterpreter>(sampler)));
  return {guarded(monitor), monitor->get()};
}

bool have_answered(PeerMonitor& monitor, Seconds asked) {
  const auto is_due = [](const PeerStatus& peer) {
    return peer.is_linked && peer.is_silent && !peer.is_gone && !peer.exit_notice;
  };
  return std::ranges::none_of(monitor.group_status(kEveryWrapper, asked, asked).peers, is_due);
}

// From the answers to a question asked at `asked`. A stack may be cut within a character.
std::optional<std::pair<py::bytes, Ranks>> explain_collective(PeerMonitor& monitor, Seconds asked,
                                                              Seconds waited) {
  std::optional<py::gil_scoped_release> release(std::in_place);
  GroupStatus status = monitor.group_status(kEveryWrapper, asked, asked);
  status.mine.stack_info = monitor.interpreter().sample_stack(monitor.training_thread());
  const auto found = describe_blocked_collective(std::move(status), waited);
  release.reset();
  if (!found) return std::nullopt;
  return std::pair(py::bytes(found->message), found->ranks);
}

// The same for a deadlock among buckets, which it announces to all ranks.
std::optional<std::pair<py::bytes, Ranks>> announce_crossed_buckets(PeerMonitor& monitor,
                                                                    Seconds asked) {
  std::optional<py::gil_scoped_release> release(std::in_place);
  GroupStatus status = monitor.group_status(kEveryWrapper, asked, asked);
  status.mine.stack_info = monitor.interpreter().sample_stack(monitor.training_thread());
  for (const Progress& progress : status.mine.by_wrapper) {
    status.wrapper = progress.wrapper;
    if (const auto found = diagnose_crossed_buckets(status)) {
      monitor.announce(status.wrapper, *found);
      release.reset();
      return std::pair(py::bytes(found->message), found->ranks);
    }
  }
  return std::nullopt;
}

bool has_crossed_buckets(PeerMonitor& monitor) {
  const GroupStatus status = monitor.group_status(kEveryWrapper, now(), now());
  return std::ranges::any_of(status.mine.by_wrapper, [&](const Progress& progress) {
    return monitor.diagnosis(progress.wrapper).value_or(Diagnosis()).cause == "order";
  });
}

// `connector.connect()` returns a topology, a watchdog and the user's group.
std::shared_ptr<Communicator> make_communicator(Holder holder, py::handle connector,
                                                const LoggerHandle& logger) {
  return guarded(new Communicator(
      holder, Log(logger), [holder, weak = std::make_shared<WeakObject>(connector)] {
        const py::gil_scoped_acquire gil;
        auto [topology, watchdog, group] =
            weak->require()
                .attr("connect")()
                .cast<std::tuple<Topology, std::shared_ptr<Watchdog>, ProcessGroup>>();
        return connect(topology, holder, std::move(watchdog), borrow_group(group),
                       static_cast<const torch::CustomClassHolder*>(group.get()));
      }));
}

// One round of the call `name`, whose tensors are on `devices`. See Communicator::agree.
std::vector<py::bytes> agree(Communicator& comm, const std::string& name,
                             const std::vector<c10::Device>& devices, const std::string& message) {
  std::optional<py::gil_scoped_release> release(std::in_place);
  std::vector<std::string> all;
  comm.set_call([name] { return name; });
  comm.use_devices(devices);
  comm.run([&] { all = comm.agree(digest_of(message, message.size()), [&] { return message; }); });
  release.reset();
  return {all.begin(), all.end()};
}

// The peers then know that this rank has not done its part, though it is no round behind them.
void leave_in_exchange(Watchdog& watchdog, const std::string& how) {
  const InExchange activity(watchdog.progress());
  watchdog.leave(how);
}

void await_device(Communicator& comm, c10::Device device) {
  comm.run(
      [&] { poll_stream("instep::wait_for_device", current_stream(device), comm.watchdog()); });
}

void abort_call(Communicator& comm) {
  if (!comm.is_connected()) return;
  const InExchange activity(comm.progress());
  comm.fail(std::make_exception_ptr(std::exception()));
}

// For the differentiable collectives, whose ranks have agreed on the call. Tensors are on the CPU.
void bind_collectives(py::class_<Communicator, std::shared_ptr<Communicator>>& type) {
  using Tensor = const at::Tensor&;
  const auto add = [&](const char* name, auto method) { type.def(name, method, WithoutGil()); };
  add("broadcast", [](Communicator& comm, Tensor tensor, int root) {
    comm.run([&] { broadcast(comm, tensor, root); });
  });
  add("sum", [](Communicator& comm, Tensor tensor, std::optional<int> root) {
    comm.run([&] { reduce(comm, {&tensor, 1}, {}, root); });
  });
  add("all_gather", [](Communicator& comm, Tensor output, Tensor input) {
    comm.run([&] { all_gather(comm, {&output, 1}, input); });
  });
  add("reduce_scatter", [](Communicator& comm, Tensor output, Tensor input) {
    comm.run([&] { reduce_scatter(comm, output, {&input, 1}, {}); });
  });
  add("all_to_all", [](Communicator& comm, Tensor output, Tensor input, const RankBytes& sent) {
    comm.run([&] { all_to_all(comm, output, input, sent); });
  });
}

std::pair<Backend, py::cpp_function> make_python_backend(std::shared_ptr<Communicator> comm,
                                                         const Backend& gloo,
                                                         py::object keep_alive) {
  auto [backend, stop] =
      make_backend(std::move(comm), gloo, {keep_alive.release().ptr(), drop_from_any_thread});
  return {std::move(backend), py::cpp_function(stop, WithoutGil())};
}

}  // namespace

py::object make_grad_bucket(const HookBucket& bucket) {
  std::vector<size_t> offsets;
  std::vector<size_t> lengths;
  std::vector<c10::IntArrayRef> sizes;
  if (!bucket.buffer.is_sparse()) {
    for (const at::Tensor& param : bucket.params) {
      offsets.push_back(offsets.empty() ? 0 : offsets.back() + lengths.back());
      lengths.push_back(param.numel());
      sizes.push_back(param.sizes());
    }
  }
  return py::cast(std::make_shared<c10d::GradBucket>(bucket.index, bucket.count, bucket.buffer,
                                                     offsets, lengths, sizes, bucket.params,
                                                     std::nullopt));
}

void bind_functions(py::module_& module) {
  module.def("assign", assign);
  module.def("verify", verify_over, WithoutGil());
  module.def("gather", gather_over, WithoutGil());
  module.def("name_ranks", name_ranks);
  module.def("format_by_rank",
             [](const std::vector<std::string>& by_rank, const std::string& margin) {
               return format_by_rank(group_ranks(by_rank), margin);
             });
  module.def("minority_ranks", [](const std::vector<std::string>& by_rank) {
    return minority_ranks(group_ranks(by_rank));
  });
  // Python sees the options of some backends only.
  module.def("timeout_of", [](const Backend& backend) {
    const auto options = backend->getBackendOptions();
    if (!options) throw Error("this backend has no options.");
    return std::chrono::duration<Seconds>(options->timeout).count();
  });
}

void bind_connection(py::module_& module) {
  // 0 for a process that has ended, or that /proc does not show.
  module.def("process_start", [](int64_t pid) {
    const ProcessState state = look_at_process(pid);
    return state.life == ProcessState::kEnded ? 0 : state.started;
  });

  module.def("obey_sigterm_only_from", obey_sigterm_only_from);

  module.def("polling_store", make_polling_store);
  module.def("deadline_store", make_deadline_store);
  py::class_<Segment, std::shared_ptr<Segment>>(module, "Segment")
      .def_static("create", Segment::create)
      .def_static("attach", Segment::attach)
      .def("handle", &Segment::handle);

  py::class_<PeerMonitor, std::shared_ptr<PeerMonitor>>(module, "PeerMonitor")
      .def(py::init(&make_peer_monitor))
      .def_static("segment_bytes", ShmPeerChannel::bytes_for)
      .def("has_own_explanation", &PeerMonitor::has_own_explanation, WithoutGil())
      .def("training_thread", &PeerMonitor::training_thread, WithoutGil())
      .def(
          "ask", [](PeerMonitor& monitor) { monitor.ask(kEveryWrapper); }, WithoutGil())
      .def("have_answered", have_answered, WithoutGil())
      .def("explain_collective", explain_collective)
      .def("announce_crossed_buckets", announce_crossed_buckets)
      .def("has_crossed_buckets", has_crossed_buckets, WithoutGil())
      .def("close", &PeerMonitor::close, WithoutGil());

  py::class_<Watchdog, std::shared_ptr<Watchdog>>(module, "Watchdog")
      .def(py::init([](const std::shared_ptr<PeerMonitor>& monitor, Seconds patience,
                       Seconds timeout, const LoggerHandle& logger) {
        return guarded(new Watchdog(monitor, Deadlines{patience, timeout}, Log(logger)));
      }))
      .def("wrapper", &Watchdog::wrapper)
      .def("set_holder",
           [](const Watchdog& watchdog, Holder holder) { watchdog.progress().holder = holder; })
      .def("count_round", [](const Watchdog& watchdog) { watchdog.progress().rounds.fetch_add(1); })
      .def("still_waiting", &Watchdog::still_waiting, WithoutGil())
      .def("failed", &Watchdog::failed, WithoutGil())
      .def("leave", &Watchdog::leave, WithoutGil())
      .def("leave_in_exchange", leave_in_exchange, WithoutGil());

  module.def("segment_bytes", [](int rank, std::vector<int> host_of, size_t threads) {
    return segment_bytes({rank, std::move(host_of)}, threads);
  });
  py::class_<Topology>(module, "Topology")
      .def(py::init([](int rank, std::vector<int> host_of, std::shared_ptr<Segment> segment,
                       bool has_spare_core, size_t threads) {
        return Topology{
            {rank, std::move(host_of)}, std::move(segment), {}, {}, has_spare_core, threads};
      }))
      .def("link_headers",
           [](Topology& topology, const Backend& gloo) {
             topology.make_control = [gloo] { return make_gloo_control(gloo); };
           })
      .def("link_data",
           [](Topology& topology, Backend gloo, Backend in_order) {
             topology.data = own_group(std::move(gloo), std::move(in_order));
           })
      .def("borrow_data", [](Topology& topology, ProcessGroup group) {
        topology.data = borrow_group(std::move(group));
      });

  py::enum_<Holder>(module, "Holder")
      .value("WRAPPER", Holder::kWrapper)
      .value("OPTIMIZER", Holder::kOptimizer)
      .value("BACKEND", Holder::kBackend)
      .value("LOOP", Holder::kLoop);
  py::class_<Communicator, std::shared_ptr<Communicator>> communicator(module, "Communicator");
  bind_collectives(communicator);
  communicator.def(py::init(&make_communicator))
      .def(
          "connect", [](Communicator& comm) { comm.run([] {}); }, WithoutGil())
      .def("set_timeout",
           [](Communicator& comm, Seconds timeout) { comm.watchdog().set_timeout(timeout); })
      .def("agree", agree)
      .def("await_device", await_device, WithoutGil())
      .def("abort_call", abort_call, WithoutGil())
      .def("set_updating", &Communicator::set_updating)
      .def("count_call", [](const Communicator& comm) { ++comm.progress().steps; });
  module.def("make_backend", make_python_backend);
}

}  // namespace instep
