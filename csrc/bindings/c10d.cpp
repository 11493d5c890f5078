// The bindings that need torch's c10d types, whose headers are slow to compile.
#include <torch/csrc/distributed/c10d/comm.hpp>

#include "bindings/grad_bucket.h"
#include "bindings/python.h"
#include "plan/tensors.h"
#include "reducer/channel.h"
#include "transport/c10d.h"
#include "transport/c10d_group.h"
#include "transport/shm.h"
#include "watch/process.h"

namespace instep {
namespace {

using ProcessGroup = c10::intrusive_ptr<c10d::ProcessGroup>;
using Backend = c10::intrusive_ptr<c10d::Backend>;

void check_signals() {
  const py::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
}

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
  explicit PythonInterpreter(py::handle locator) : locator_(locator) {}

  Whereabouts locate(uint64_t thread) override {
    using Counts = std::map<std::string, uint64_t>;
    const py::gil_scoped_acquire gil;
    Whereabouts found;
    try {
      Counts counts;
      std::tie(found.group_destroyed, found.stack, found.collective, found.collective_group,
               counts) =
          locator_.require()
              .attr("locate")(thread)
              .cast<std::tuple<bool, std::string, std::string, std::string, Counts>>();
      for (const auto& [group, count] : counts) found.issued.push_back({group, count});
    } catch (const py::error_already_set& error) {
      if (error.matches(PyExc_KeyboardInterrupt)) PyErr_SetInterrupt();
    } catch (const std::exception&) {
      found.stack = "(not available)";
    }
    return found;
  }

  void check_interrupt() override { check_signals(); }

 private:
  const WeakObject locator_;
};

auto assign(const Tensors& tensors, const std::vector<int64_t>& limits,
            const std::vector<bool>& expect_sparse, const std::vector<int64_t>& indices,
            const LoggerHandle& logger) {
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
  for (const auto& [name, tensor] : params) manifest.params.push_back(describe({name, tensor}));
  for (const auto& [name, tensor] : buffers) manifest.buffers.push_back(describe({name, tensor}));
  PythonWaiter adapted(waiter);
  verify(*make_c10d_mailbox(borrow_group(group), device), manifest, adapted, Log(logger));
}

std::vector<std::string> gather_over(const ProcessGroup& group, c10::Device device,
                                     const std::string& text, py::handle waiter) {
  PythonWaiter adapted(waiter);
  return gather_bytes(*make_c10d_mailbox(borrow_group(group), device), text, adapted);
}

using MemberTuples = std::vector<std::tuple<std::string, int64_t, uint64_t, bool>>;

std::shared_ptr<Watcher> make_watcher(const Backend& backend, const MemberTuples& tuples,
                                      py::handle locator) {
  std::vector<Member> members;
  members.reserve(tuples.size());
  for (const auto& [host, pid, started, is_local] : tuples)
    members.push_back({host, pid, started, is_local});
  return make_guarded<Watcher>(backend->getRank(), std::move(members), make_gloo_courier(backend),
                               std::make_shared<PythonInterpreter>(locator));
}

// Tensors on an accelerator always travel through the user's group.
std::shared_ptr<Channel> make_channel(std::unique_ptr<Mailbox> mailbox,
                                      std::unique_ptr<Transport> cpu, const ProcessGroup& group,
                                      const std::shared_ptr<Vigil>& vigil) {
  auto transport = route_by_device(std::move(cpu),
                                   make_c10d_transport(borrow_group(group), /*is_private=*/false));
  return make_guarded<Channel>(std::move(mailbox), std::move(transport), vigil,
                               vigil->station().log);
}

std::shared_ptr<Channel> shm_channel(const ProcessGroup& group,
                                     const std::shared_ptr<Segment>& segment, bool use_worker,
                                     const std::shared_ptr<Vigil>& vigil) {
  const int rank = group->getRank();
  const int size = group->getSize();
  return make_channel(make_shm_mailbox(segment, rank, size),
                      make_shm_transport(segment, rank, size, use_worker), group, vigil);
}

// Without a backend of its own for `data`, CPU tensors travel through the user's group too.
std::shared_ptr<Channel> c10d_channel(const ProcessGroup& group, const Backend& headers,
                                      const std::optional<Backend>& data,
                                      const std::shared_ptr<Vigil>& vigil) {
  auto cpu = make_c10d_transport(data ? own_group(*data) : borrow_group(group), data.has_value());
  return make_channel(make_c10d_mailbox(own_group(headers), c10::kCPU), std::move(cpu), group,
                      vigil);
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
  module.def("assign", assign, WithoutGil());
  module.def("verify", verify_over, WithoutGil());
  module.def("gather", gather_over, WithoutGil());
  module.def("name_ranks", name_ranks);
}

void bind_connection(py::module_& module) {
  module.def("process_start", [](int64_t pid) { return look_at_process(pid).started; });

  py::class_<Segment, std::shared_ptr<Segment>>(module, "Segment")
      .def_static("create", [](int size) { return Segment::create(shm_segment_bytes(size)); })
      .def_static("attach",
                  [](const std::string& ticket, int size) {
                    return Segment::attach(ticket, shm_segment_bytes(size));
                  })
      .def("ticket", &Segment::ticket);

  py::class_<Watcher, std::shared_ptr<Watcher>>(module, "Watcher")
      .def(py::init(&make_watcher))
      .def("close", &Watcher::close, WithoutGil());

  py::class_<Vigil, std::shared_ptr<Vigil>>(module, "Vigil")
      .def(py::init([](const std::shared_ptr<Watcher>& watcher, Seconds patience, Seconds timeout,
                       const LoggerHandle& logger) {
        return make_guarded<Vigil>(watcher, Deadlines{patience, timeout}, Log(logger));
      }))
      .def("wrapper", &Vigil::wrapper)
      .def("count_round", [](const Vigil& vigil) { vigil.station().rounds.fetch_add(1); })
      .def("still_waiting", &Vigil::still_waiting, WithoutGil())
      .def("failed", &Vigil::failed, WithoutGil())
      .def("leave", &Vigil::leave, WithoutGil());

  py::class_<Channel, std::shared_ptr<Channel>>(module, "Channel")
      .def_static("over_shm", shm_channel)
      .def_static("over_c10d", c10d_channel);
}

}  // namespace instep
