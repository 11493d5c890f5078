#include "backend.h"

#include <c10/core/StreamGuard.h>

#include <thread>

#include "allocator.h"
#include "device.h"
#include "findings.h"

namespace sim {
namespace {

using at::Tensor;
using Tensors = std::vector<Tensor>;
using BackendPtr = c10::intrusive_ptr<c10d::Backend>;
using StorePtr = c10::intrusive_ptr<c10d::Store>;
using WorkPtr = c10::intrusive_ptr<c10d::Work>;

// Every collective gives each rank all ranks' inputs, as rows, from which it computes its outputs.
struct Operand {
  Tensor input;
  Tensors outputs;
};

struct Collective {
  std::string name;  // with all that ranks must agree on, apart from the inputs' dtypes and lengths
  bool is_async;
  std::vector<Operand> operands;                      // several, if it is coalesced
  std::function<Tensor(const Tensor& rows)> compute;  // an operand's outputs, end to end
  Tensors unequal_inputs = {};                        // which `compute` reads itself
};

std::vector<Operand> pairs_of(const Tensors& inputs, const Tensors& outputs) {
  std::vector<Operand> operands;
  operands.reserve(inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) operands.push_back({inputs[i], {outputs[i]}});
  return operands;
}

Tensor in_memory_order(const Tensor& dense) {
  return dense.as_strided({dense.numel()}, {1});
}

std::atomic<bool> mismatches_stall = false;

// Throws once `is_aborted`, as NCCL's kernels end then.
Tensor all_gather(c10d::Backend& gloo, Tensor bytes, const std::atomic<bool>& is_aborted) {
  Tensor all = at::empty({gloo.getSize(), bytes.numel()}, at::kByte);
  std::vector<Tensors> outputs{all.unbind()};
  Tensors inputs{std::move(bytes)};
  const auto work = gloo.allgather(outputs, inputs);
  while (mismatches_stall && !work->isCompleted()) {
    TORCH_CHECK(!is_aborted, "aborted");
    std::this_thread::sleep_for(std::chrono::microseconds(200));
  }
  work->wait();
  return all;
}

// Undefined if the ranks' `terms` differ. Small inputs travel with the terms, to save a round.
Tensor gather_rows(c10d::Backend& gloo, const std::string& terms, const Tensor& input,
                   const std::atomic<bool>& is_aborted) {
  constexpr int64_t kTermsBytes = 64;
  constexpr int64_t kSmallBytes = 1024;
  const Tensor bytes = in_memory_order(input).view(at::kByte);
  const bool is_small = bytes.numel() <= kSmallBytes;
  const Tensor first = at::zeros({kTermsBytes + kSmallBytes}, at::kByte);
  terms.copy(static_cast<char*>(first.data_ptr()), kTermsBytes);
  if (is_small) first.narrow(0, kTermsBytes, bytes.numel()).copy_(bytes);
  const Tensor firsts = all_gather(gloo, first, is_aborted);
  const Tensor all_terms = firsts.narrow(1, 0, kTermsBytes);
  if (!all_terms.eq(all_terms[0]).all().item<bool>()) return {};
  const Tensor rows =
      is_small ? firsts.narrow(1, kTermsBytes, bytes.numel()) : all_gather(gloo, bytes, is_aborted);
  return rows.view(input.scalar_type());
}

// In the tensor's own dtype, rounding at each rank.
Tensor reduce_rows(const Tensor& rows, const c10d::ReduceOp& op) {
  if (op == c10d::ReduceOp::MAX) return rows.amax(0);
  if (op == c10d::ReduceOp::MIN) return rows.amin(0);
  TORCH_CHECK(op == c10d::ReduceOp::SUM || op == c10d::ReduceOp::AVG, "unknown reduction");
  Tensor sum = rows[0].clone();
  for (int64_t rank = 1; rank < rows.size(0); ++rank) sum.add_(rows[rank]);
  if (op == c10d::ReduceOp::SUM) return sum;
  const bool is_integer = at::isIntegralType(sum.scalar_type(), /*includeBool=*/false);
  return is_integer ? sum.div_(rows.size(0), "trunc") : sum.div_(rows.size(0));
}

struct SimWork final : c10d::Work {
  bool isCompleted() override { return has_passed(end); }
  bool wait(std::chrono::milliseconds) override {
    if (blocks_host) future->waitAndThrow();
    if (!is_ordering_ignored()) wait_event(current_stream(stream_of(end.stream).device()), end);
    held->clear();
    return true;
  }
  Tensors result() override { return outputs; }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override { return future; }

  void complete() const {
    const c10::StreamGuard guard(stream_of(end.stream));
    const RecordAs as_the_end(end);
    future->markCompleted(outputs);
  }

  bool blocks_host = false;
  Event end;
  Tensors outputs;
  // NCCL holds the tensors until the wait, and calls no record_stream.
  std::shared_ptr<Tensors> held = std::make_shared<Tensors>();
  c10::intrusive_ptr<c10::ivalue::Future> future;
};

// What NCCL does once a peer has died. The collective stalls, and later calls throw. An aborted
// kernel skips its data but still signals the next rank of the ring, whose collective then ends
// as if all were well.
class Failure {
 public:
  Failure(StorePtr store, int rank, int size)
      : store_(std::move(store)), rank_(rank), previous_((rank + size - 1) % size) {}

  void abort() {
    is_aborted_ = true;
    try {
      store_->set(key_of(rank_), "yes");
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): it ended with its rank
    }
  }

  void stall(bool peer_has_died) {
    if (peer_has_died) has_failed_ = true;
    while (!is_aborted_ && !is_released())
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }

  const std::atomic<bool>& is_aborted() const { return is_aborted_; }

  void refuse_calls() const {
    TORCH_CHECK_WITH(DistBackendError, !has_failed_ && !is_aborted_,
                     "NCCL error: remote process exited or there was a network error");
  }

 private:
  static std::string key_of(int rank) { return c10::str("aborted ", rank); }

  bool is_released() const {
    try {
      return store_->check({key_of(previous_)});
    } catch (const std::exception&) {
      return false;
    }
  }

  const StorePtr store_;
  const int rank_;
  const int previous_;
  std::atomic<bool> is_aborted_ = false;
  std::atomic<bool> has_failed_ = false;
};

class SimBackend final : public c10d::Backend {
 public:
  SimBackend(const BackendPtr& gloo, const StorePtr& store, const std::string& name,
             std::chrono::milliseconds timeout)
      : Backend(gloo->getRank(), gloo->getSize()),
        gloo_(gloo),
        settings_(c10::make_intrusive<Options>(name, timeout)),
        blocks_host_(name == "gloo"),
        failure_(std::make_shared<Failure>(store, rank_, size_)) {}

  // NOLINTNEXTLINE(readability-const-return-type): c10d fixes the signature
  const std::string getBackendName() const override { return settings_->backend; }
  c10::intrusive_ptr<Options> getBackendOptions() override { return settings_; }
  uint64_t getSequenceNumberForGroup() override { return issued_; }
  void abort() override { failure_->abort(); }

  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return issue({"all_reduce", options.asyncOp, pairs_of(tensors, tensors),
                  [op = options.reduceOp](const Tensor& rows) { return reduce_rows(rows, op); }});
  }
  WorkPtr allreduce_coalesced(Tensors& tensors,
                              const c10d::AllreduceCoalescedOptions& options) override {
    return allreduce(tensors, options);
  }
  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& options) override {
    return issue({c10::str("reduce to ", options.rootRank),
                  options.asyncOp,
                  {{tensors[0], options.rootRank == rank_ ? tensors : Tensors()}},
                  [op = options.reduceOp](const Tensor& rows) { return reduce_rows(rows, op); }});
  }
  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    const int64_t root = options.rootRank;
    return issue({c10::str("broadcast from ", root),
                  options.asyncOp,
                  {{tensors[0], root == rank_ ? Tensors() : tensors}},
                  [root](const Tensor& rows) { return rows[root]; }});
  }
  WorkPtr allgather(std::vector<Tensors>& outputs, Tensors& inputs,
                    const c10d::AllgatherOptions& options) override {
    return issue({"all_gather", options.asyncOp, {{inputs[0], outputs[0]}}, std::identity()});
  }
  WorkPtr _allgather_base(Tensor& output, Tensor& input,
                          const c10d::AllgatherOptions& options) override {
    return all_gather_each({output}, {input}, options);
  }
  WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions& options) override {
    return all_gather_each(outputs, inputs, options);
  }
  WorkPtr _reduce_scatter_base(Tensor& output, Tensor& input,
                               const c10d::ReduceScatterOptions& options) override {
    return reduce_scatter_each({output}, {input}, options);
  }
  WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::ReduceScatterOptions& options) override {
    return reduce_scatter_each(outputs, inputs, options);
  }
  WorkPtr alltoall_base(Tensor& output, Tensor& input, std::vector<int64_t>& output_sizes,
                        std::vector<int64_t>& input_sizes,
                        const c10d::AllToAllOptions& options) override {
    const auto compute = [gloo = gloo_, from = host_alias(input), shape = output.sizes().vec(),
                          received = output_sizes, sent = input_sizes](const Tensor&) mutable {
      Tensor to = from.new_empty(shape);
      gloo->alltoall_base(to, from, received, sent)->wait();
      return to;
    };
    const auto operands = pairs_of({input.new_empty({0})}, {output});
    return issue({"all_to_all", options.asyncOp, operands, compute, {input}});
  }
  WorkPtr barrier(const c10d::BarrierOptions&) override {
    Tensors token{at::zeros({1}, current_device())};
    WorkPtr work = allreduce(token, {});
    work->wait();
    synchronize(record(current_stream(current_device())));
    return work;
  }

 private:
  WorkPtr all_gather_each(const Tensors& outputs, const Tensors& inputs,
                          const c10d::AllgatherOptions& options) {
    return issue({"all_gather", options.asyncOp, pairs_of(inputs, outputs), std::identity()});
  }

  WorkPtr reduce_scatter_each(const Tensors& outputs, const Tensors& inputs,
                              const c10d::ReduceScatterOptions& options) {
    const auto compute = [op = options.reduceOp, rank = rank_](const Tensor& rows) {
      return reduce_rows(rows, op).view({rows.size(0), -1})[rank];
    };
    return issue({"reduce_scatter", options.asyncOp, pairs_of(inputs, outputs), compute});
  }

  WorkPtr issue(const Collective& collective) {
    failure_->refuse_calls();
    const Tensor& first = collective.operands.front().input;
    const c10::Device device = first.device();
    const auto work = c10::make_intrusive<SimWork>();
    std::vector<Use> uses;
    for (const auto& [input, outputs] : collective.operands) {
      TORCH_CHECK(input.scalar_type() == first.scalar_type(), "Tensors must have identical type");
      uses.push_back({input, false});
      for (const Tensor& output : outputs) uses.push_back({output, true});
      work->outputs.insert(work->outputs.end(), outputs.begin(), outputs.end());
    }
    for (const Tensor& input : collective.unequal_inputs) uses.push_back({input, false});
    for (const Use& use : uses) {
      TORCH_CHECK(use.tensor.device() == device && use.tensor.is_non_overlapping_and_dense(),
                  "Tensors must be on one device, non-overlapping and dense");
      work->held->push_back(use.tensor);
    }
    const bool is_async = collective.is_async || blocks_host_;
    const auto error = std::make_shared<std::exception_ptr>();
    {
      const std::scoped_lock lock(mutex_);
      release_finished();
      if (!streams_.contains(device.index())) {
        streams_[device.index()] = next_from_pool(device.index(), Pool::kBackend);
      }
      const StreamId stream = is_async ? streams_[device.index()] : current_stream(device);
      wait_event(stream, record(current_stream(device)));
      work->end = last_ =
          enqueue_checked(stream, collective.name, uses, task_for(collective, error));
      ++issued_;
      count("collectives");
      if (!is_async) return nullptr;
      unfinished_.emplace_back(work->end, work->held);
    }
    work->blocks_host = blocks_host_;
    if (work->outputs.empty()) work->outputs = {first};
    work->future =
        c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), std::vector{device});
    if (!blocks_host_) {
      work->complete();
      return work;
    }
    std::thread([work, error] {
      await(work->end);
      *error ? work->future->setError(*error) : work->complete();
    }).detach();
    return work;
  }

  std::function<void()> task_for(Collective on_host,
                                 const std::shared_ptr<std::exception_ptr>& error) const {
    on_host.unequal_inputs.clear();
    for (auto& [input, outputs] : on_host.operands) {
      input = host_alias(input);
      for (Tensor& output : outputs) output = host_alias(output);
    }
    return
        [on_host, error, gloo = gloo_, before = last_, failure = failure_, stalls = !blocks_host_] {
          await(before);
          const auto& [name, is_async, operands, compute, unequal_inputs] = on_host;
          for (const auto& [input, outputs] : operands) {
            const std::string terms = c10::str(name, " of ", input.scalar_type(), " ",
                                               input.numel(), " in ", operands.size());
            Tensor result;
            try {
              const Tensor rows = gather_rows(*gloo, terms, input, failure->is_aborted());
              TORCH_CHECK(rows.defined() || !mismatches_stall, "mismatch");
              if (!rows.defined()) return report("mismatch: another rank did not issue " + terms);
              result = compute(rows).reshape({-1});
            } catch (const std::exception&) {
              *error = std::current_exception();
              if (stalls) failure->stall(/*peer_has_died=*/!mismatches_stall);
              return;
            }
            int64_t start = 0;
            for (const Tensor& output : outputs) {
              in_memory_order(output).copy_(result.narrow(0, start, output.numel()));
              start += output.numel();
            }
          }
        };
  }

  // NCCL's watchdog lets go of the tensors of work that has ended without being waited for.
  void release_finished() {
    std::erase_if(unfinished_, [](const auto& entry) {
      const auto& [end, held] = entry;
      if (!has_passed(end)) return false;
      for (const Tensor& tensor : *held) record_stream(tensor.storage().data_ptr(), end.stream);
      return true;
    });
  }

  const BackendPtr gloo_;
  const c10::intrusive_ptr<Options> settings_;
  const bool blocks_host_;
  const std::shared_ptr<Failure> failure_;
  std::atomic<uint64_t> issued_ = 0;

  std::mutex mutex_;  // guards all below
  std::map<int, StreamId> streams_;
  std::vector<std::pair<Event, std::shared_ptr<Tensors>>> unfinished_;
  Event last_;
};

}  // namespace

void stall_on_mismatch() {
  mismatches_stall = true;
}

BackendPtr make_backend(const BackendPtr& gloo, const StorePtr& store, const std::string& name,
                        double timeout_seconds) {
  const std::chrono::milliseconds timeout(static_cast<int64_t>(timeout_seconds * 1000));
  return c10::make_intrusive<SimBackend>(gloo, store, name, timeout);
}

}  // namespace sim
