// See gloo_peer_channel.cpp for what Gloo's send and recv promise.
#include <array>

#include "transport/c10d/c10d_group.h"
#include "transport/hierarchical/bruck_control.h"

namespace instep {
namespace {

class GlooPointToPoint final : public PointToPoint {
 public:
  explicit GlooPointToPoint(c10::intrusive_ptr<c10d::Backend> backend)
      : backend_(std::move(backend)) {}

  std::string send_receive(std::string_view message, int to, int from) override {
    std::vector<at::Tensor> sent{at::empty({std::ssize(message)}, at::kByte)};
    std::vector<at::Tensor> received{at::empty({std::ssize(message)}, at::kByte)};
    message.copy(static_cast<char*>(sent[0].data_ptr()), message.size());
    {
      const std::scoped_lock lock(mutex_);
      if (closed_) throw Error("the connection was closed.");
      works_[0] = backend_->recv(received, from, /*tag=*/0);
      works_[1] = backend_->send(sent, to, /*tag=*/0);
    }
    for (const auto& work : works_) {
      if (!work->wait(kGlooForever)) throw Error("the connection was closed.");
    }
    return {static_cast<const char*>(received[0].data_ptr()), message.size()};
  }

  void close() override {
    const std::scoped_lock lock(mutex_);
    closed_ = true;
    for (const auto& work : works_) {
      if (work) work->abort();
    }
  }

 private:
  std::mutex mutex_;  // guards `closed_`, and writes to `works_`
  bool closed_ = false;
  std::array<c10::intrusive_ptr<c10d::Work>, 2> works_;
  // Last, so that the connections close before the buffers that they may still use are freed.
  const c10::intrusive_ptr<c10d::Backend> backend_;
};

}  // namespace

std::unique_ptr<ControlChannel> make_gloo_control(c10::intrusive_ptr<c10d::Backend> backend) {
  const int rank = backend->getRank();
  const int size = backend->getSize();
  // Gloo's own all-gather is a ring, which up to here has no more hops.
  if (size <= 3) return make_c10d_control(own_group(std::move(backend)), c10::kCPU);
  return std::make_unique<BruckControl>(std::make_unique<GlooPointToPoint>(std::move(backend)),
                                        rank, size);
}

}  // namespace instep
