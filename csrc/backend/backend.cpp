#include "backend/backend.h"

#include <unistd.h>

#include "backend/arguments.h"
#include "backend/work.h"
#include "transport/c10d/c10d_group.h"

namespace instep {
namespace {

using NativeWork = c10::intrusive_ptr<c10d::Work>;

std::function<void()> interrupt_check(const std::shared_ptr<Communicator>& comm) {
  return [weak = std::weak_ptr(comm)] {
    if (const auto live = weak.lock()) live->watchdog().check_interrupt(/*since=*/0);
  };
}

void finish_all(const std::shared_ptr<Communicator>& comm, Queue& queue) {
  queue.wait(*queue.submit([] {}, false), interrupt_check(comm));
}

void stop(const std::shared_ptr<Communicator>& comm, Queue& queue, bool finishes) {
  if (finishes && !queue.is_inside_job()) finish_all(comm, queue);
  comm->watchdog().stop();
  queue.close();
}

class Backend final : public c10d::Backend {
 public:
  Backend(std::shared_ptr<Communicator> comm, c10::intrusive_ptr<c10d::Backend> gloo,
          std::shared_ptr<void> keep_alive)
      : c10d::Backend(comm->rank(), comm->size()),
        keep_alive_(std::move(keep_alive)),
        comm_(std::move(comm)),
        gloo_(std::move(gloo)) {
    comm_->watchdog().set_blocked_query([queue = queue_.get()] { return queue->blocks_caller(); });
  }

  // It refers to the parts, because even a weak c10 pointer would delay the destructor.
  std::function<void(bool)> stopper() const {
    return [comm = std::weak_ptr(comm_), queue = std::weak_ptr(queue_)](bool finishes) {
      const auto live_comm = comm.lock();
      if (const auto live = queue.lock(); live && live_comm) stop(live_comm, *live, finishes);
    };
  }

  ~Backend() override {
    // Gloo's destructor would wait for a collective that was given up.
    if (getpid() != pid_ || *is_gloo_busy_) (void)gloo_.release();
    if (getpid() == pid_) Backend::abort();
  }

  const std::string getBackendName() const override { return "instep"; }  // NOLINT: c10d's type
  c10::intrusive_ptr<Options> getBackendOptions() override { return gloo_->getBackendOptions(); }
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return issued_; }
  void setTimeout(std::chrono::milliseconds timeout) override {
    comm_->watchdog().set_timeout(std::chrono::duration<double>(timeout).count());
    gloo_->setTimeout(timeout);
  }

  void waitForPendingWorks() override { finish_all(comm_, *queue_); }
  void abort() override { stop(comm_, *queue_, /*finishes=*/false); }
  void shutdown() override {
    stop(comm_, *queue_, /*finishes=*/true);
    comm_->watchdog().leave("destroyed its process group");
  }

  NativeWork barrier(const c10d::BarrierOptions& options) override {
    return submit({.name = "barrier"}, options.asyncOp, {}, [](Communicator&) {});
  }

  NativeWork broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    CallSignature call = rooted("broadcast", tensors, options.rootRank, size_);
    if (tensors.size() != 1 || !are_dense(tensors)) {
      return pass(std::move(call), options, tensors, &c10d::Backend::broadcast, tensors);
    }
    if (options.rootRank != rank_) require_writable(tensors, call);
    return submit(std::move(call), options.asyncOp, tensors,
                  [tensor = tensors[0], root = options.rootRank](Communicator& comm) {
                    instep::broadcast(comm, tensor, root);
                  });
  }

  NativeWork allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    CallSignature call = call_on("all_reduce", tensors);
    if (tensors.size() == 1 && are_dense(tensors))
      return reduce_all(std::move(call), tensors, options);
    operation_for(options.reduceOp, {}, call);
    return pass(std::move(call), options, tensors, &c10d::Backend::allreduce, tensors);
  }
  NativeWork allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return allreduce(tensors, options);
  }
  NativeWork allreduce_coalesced(Tensors& tensors,
                                 const c10d::AllreduceCoalescedOptions& options) override {
    return reduce_all(call_on("all_reduce_coalesced", tensors), tensors, options);
  }
  NativeWork reduce(Tensors& tensors, const c10d::ReduceOptions& options) override {
    CallSignature call = rooted("reduce", tensors, options.rootRank, size_);
    call.require(tensors.size() == 1, "it takes one tensor");
    return reduce_all(std::move(call), tensors, options);
  }

  NativeWork allgather(Lists& outputs, Tensors& inputs,
                       const c10d::AllgatherOptions& options) override {
    if (inputs.size() != 1 || outputs.size() != 1) {
      return pass(call_on("all_gather", inputs), options, flatten(outputs),
                  &c10d::Backend::allgather, outputs, inputs);
    }
    return gather_parts("all_gather", {{inputs[0], outputs[0]}}, true, options);
  }
  NativeWork _allgather_base(at::Tensor& output, at::Tensor& input,
                             const c10d::AllgatherOptions& options) override {
    return gather_parts("all_gather_into_tensor", {{input, {output}}}, false, options);
  }
  NativeWork allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                             const c10d::AllgatherOptions& options) override {
    return gather_parts("all_gather_into_tensor", pair_up(inputs, outputs), false, options);
  }
  NativeWork allgather_coalesced(Lists& outputs, Tensors& inputs,
                                 const c10d::AllgatherOptions& options) override {
    return pass(call_on("all_gather_coalesced", inputs), options, flatten(outputs),
                &c10d::Backend::allgather_coalesced, outputs, inputs);
  }

  NativeWork reduce_scatter(Tensors& outputs, Lists& inputs,
                            const c10d::ReduceScatterOptions& options) override {
    std::vector<Parted> parts(outputs.size());
    for (size_t i = 0; i < outputs.size(); ++i) parts[i] = {outputs[i], inputs.at(i)};
    return scatter_parts("reduce_scatter", std::move(parts), true, options);
  }
  NativeWork _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                                  const c10d::ReduceScatterOptions& options) override {
    return scatter_parts("reduce_scatter_tensor", {{output, {input}}}, false, options);
  }
  NativeWork reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                             const c10d::ReduceScatterOptions& options) override {
    return scatter_parts("reduce_scatter_tensor", pair_up(outputs, inputs), false, options);
  }

  NativeWork gather(Lists& outputs, Tensors& inputs, const c10d::GatherOptions& options) override {
    return pass(rooted("gather", inputs, options.rootRank, size_), options, flatten(outputs),
                &c10d::Backend::gather, outputs, inputs);
  }
  NativeWork scatter(Tensors& outputs, Lists& inputs,
                     const c10d::ScatterOptions& options) override {
    return pass(rooted("scatter", outputs, options.rootRank, size_), options, outputs,
                &c10d::Backend::scatter, outputs, inputs);
  }
  NativeWork alltoall(Tensors& outputs, Tensors& inputs,
                      const c10d::AllToAllOptions& options) override {
    CallSignature call{.name = "all_to_all"};
    call.require(std::ssize(inputs) == size_ && std::ssize(outputs) == size_,
                 "it takes one input and one output for each rank");
    if (!inputs.empty()) call.add_dtype(inputs[0]);
    for (const at::Tensor& input : inputs) call.sends.push_back(input.numel());
    for (const at::Tensor& output : outputs) call.expects.push_back(output.numel());
    return pass(std::move(call), options, outputs, &c10d::Backend::alltoall, outputs, inputs);
  }
  NativeWork alltoall_base(at::Tensor& output, at::Tensor& input,
                           std::vector<int64_t>& output_splits, std::vector<int64_t>& input_splits,
                           const c10d::AllToAllOptions& options) override {
    CallSignature call{.name = "all_to_all_single"};
    call.add_dtype(input);
    call.require(output.scalar_type() == input.scalar_type(),
                 "its input and output differ in dtype");
    call.sends = amounts_in(input, input_splits, size_, call);
    call.expects = amounts_in(output, output_splits, size_, call);
    return pass(std::move(call), options, {output}, &c10d::Backend::alltoall_base, output, input,
                output_splits, input_splits);
  }

  NativeWork send(Tensors& tensors, int to, int tag) override {
    return gloo_->send(tensors, to, tag);
  }
  NativeWork recv(Tensors& tensors, int from, int tag) override {
    return gloo_->recv(tensors, from, tag);
  }
  NativeWork recvAnysource(Tensors& tensors, int tag) override {
    return gloo_->recvAnysource(tensors, tag);
  }

 private:
  NativeWork reduce_all(CallSignature call, const Tensors& tensors, const auto& options) {
    call.require(are_dense(tensors), "it takes dense CPU tensors");
    const Operation operation = operation_for(options.reduceOp, tensors, call);
    const auto root = call.root < 0 ? std::nullopt : std::optional<int>(call.root);
    if (root.value_or(rank_) == rank_) require_writable(tensors, call);
    return submit(std::move(call), options.asyncOp, tensors, [=](Communicator& comm) {
      for (auto first = tensors.begin(); first != tensors.end();) {
        const auto last = std::find_if(first, tensors.end(), [&](const at::Tensor& tensor) {
          return tensor.scalar_type() != first->scalar_type();
        });
        instep::reduce(comm, {std::exchange(first, last), last}, operation, root);
      }
    });
  }

  NativeWork gather_parts(std::string_view name, std::vector<Parted> parts, bool are_lists,
                          const c10d::AllgatherOptions& options) {
    Tensors outputs;
    for (const Parted& part : parts)
      outputs.insert(outputs.end(), part.all.begin(), part.all.end());
    CallSignature call = parted(name, parts, are_lists, rank_, size_);
    require_writable(outputs, call);
    return submit(std::move(call), options.asyncOp, std::move(outputs),
                  [parts = std::move(parts)](Communicator& comm) {
                    for (const auto& [own, all] : parts) all_gather(comm, all, own);
                  });
  }

  NativeWork scatter_parts(std::string_view name, std::vector<Parted> parts, bool are_lists,
                           const c10d::ReduceScatterOptions& options) {
    Tensors outputs(parts.size());
    std::ranges::transform(parts, outputs.begin(), &Parted::own);
    CallSignature call = parted(name, parts, are_lists, rank_, size_);
    require_writable(outputs, call);
    const Operation operation = operation_for(options.reduceOp, outputs, call);
    return submit(std::move(call), options.asyncOp, std::move(outputs),
                  [parts = std::move(parts), operation](Communicator& comm) {
                    for (const auto& [own, all] : parts)
                      instep::reduce_scatter(comm, own, all, operation);
                  });
  }

  // Checks the call like any other, and then has Gloo run it.
  template <typename Method, typename... Arguments>
  NativeWork pass(CallSignature call, const auto& options, Tensors results, Method method,
                  Arguments... arguments) {
    require_writable(results, call);
    return submit(std::move(call), options.asyncOp, std::move(results),
                  [=, gloo = gloo_, is_busy = is_gloo_busy_](Communicator& comm) mutable {
                    pass_on(comm, [&] {
                      auto work = wrap_work((*gloo.*method)(arguments..., options));
                      *is_busy = true;
                      return work;
                    });
                    *is_busy = false;
                  });
  }

  template <typename Move>
  NativeWork submit(CallSignature call, bool is_async, Tensors results, Move move) {
    if (getpid() != pid_) throw Error("a forked process cannot use its parent's process group.");
    if (!queue_->is_inside_job()) ++issued_;  // which `submit` refuses
    comm_->progress().thread = pthread_self();
    auto job = queue_->submit(
        [comm = comm_, call = std::move(call), move = std::move(move)]() mutable {
          RECORD_USER_SCOPE("instep::collective");
          perform(*comm, call, [&] { move(*comm); });
        },
        is_async);
    auto work = c10::make_intrusive<QueuedWork>(queue_, std::move(job), std::move(results),
                                                interrupt_check(comm_));
    if (!is_async) work->wait(kNoTimeout);
    return work;
  }

  const std::shared_ptr<void> keep_alive_;
  const std::shared_ptr<Communicator> comm_;
  const std::shared_ptr<Queue> queue_ = std::make_shared<Queue>();
  const pid_t pid_ = getpid();
  c10::intrusive_ptr<c10d::Backend> gloo_;
  const std::shared_ptr<std::atomic<bool>> is_gloo_busy_ = std::make_shared<std::atomic<bool>>();
  std::atomic<uint64_t> issued_ = 0;
};

}  // namespace

MadeBackend make_backend(std::shared_ptr<Communicator> comm, c10::intrusive_ptr<c10d::Backend> gloo,
                         std::shared_ptr<void> keep_alive) {
  comm->run([] {});
  const auto backend =
      c10::make_intrusive<Backend>(std::move(comm), std::move(gloo), std::move(keep_alive));
  return {backend, backend->stopper()};
}

}  // namespace instep
