// A PeerChannel on Gloo's send and recv. It relies on these facts about Gloo:
//  - a send to a rank whose connection has closed throws at once;
//  - a message may be shorter than the buffer that receives it;
//  - a send cannot be polled, its buffer must outlive it, and a wait that times out closes every
//    connection. So frames carry acknowledgements, and nothing waits on a send;
//  - aborting a receive wakes the thread that waits on it.
#include <deque>
#include <mutex>

#include "base/serialize.h"
#include "transport/c10d/c10d_group.h"

namespace instep {
namespace {

using NativeWork = c10::intrusive_ptr<c10d::Work>;

constexpr int kTag = 0;

struct Frame {
  int sender = 0;
  uint64_t received = 0;  // how many messages the sender has had from the receiver
  std::string message;

  void fields(auto& io) { io(sender, received, message); }
};
constexpr int64_t kFrameBytes = PeerChannel::kCapacity + 64;

class GlooPeerChannel final : public PeerChannel {
 public:
  explicit GlooPeerChannel(c10::intrusive_ptr<c10d::Backend> backend)
      : peers_(backend->getSize()), backend_(std::move(backend)) {}

  bool send(int rank, const std::string& message) override {
    const std::scoped_lock lock(mutex_);
    Peer& peer = peers_[rank];
    const std::string bytes = encode(Frame{backend_->getRank(), peer.received, message});
    std::vector<at::Tensor> tensors{at::empty({std::ssize(bytes)}, at::kByte)};
    bytes.copy(static_cast<char*>(tensors[0].data_ptr()), bytes.size());
    try {
      peer.unconfirmed.push_back(backend_->send(tensors, rank, kTag));
      return true;
    } catch (const std::exception&) {
      return false;
    }
  }

  std::optional<std::string> receive() override {
    while (const NativeWork work = listen()) {
      try {
        work->wait(kGlooForever);
      } catch (const std::exception&) {
        continue;  // the sender died in mid-message
      }
      const std::scoped_lock lock(mutex_);
      if (closed_) break;
      auto frame = decode<Frame>({static_cast<const char*>(inbox_[0].data_ptr()), kFrameBytes});
      Peer& peer = peers_[frame.sender];
      ++peer.received;
      for (; peer.confirmed < frame.received; ++peer.confirmed) peer.unconfirmed.pop_front();
      return std::move(frame.message);
    }
    return std::nullopt;
  }

  void close() override {
    const std::scoped_lock lock(mutex_);
    closed_ = true;
    if (listening_) listening_->abort();
  }

 private:
  struct Peer {
    uint64_t received = 0;
    uint64_t confirmed = 0;
    std::deque<NativeWork> unconfirmed;
  };

  NativeWork listen() {
    const std::scoped_lock lock(mutex_);
    if (closed_) return {};
    try {
      listening_ = backend_->recvAnysource(inbox_, kTag);
    } catch (const std::exception&) {
      // A rank died after announcing a message, and Gloo would offer that message for ever. Sending
      // still works, and shows which rank it was.
      return {};
    }
    return listening_;
  }

  std::vector<at::Tensor> inbox_{at::empty({kFrameBytes}, at::kByte)};

  std::mutex mutex_;  // guards all below
  std::vector<Peer> peers_;
  NativeWork listening_;
  bool closed_ = false;
  // Last, so that the connections close before the buffers that they may still use are freed.
  const c10::intrusive_ptr<c10d::Backend> backend_;
};

}  // namespace

std::unique_ptr<PeerChannel> make_gloo_peer_channel(c10::intrusive_ptr<c10d::Backend> backend) {
  return std::make_unique<GlooPeerChannel>(std::move(backend));
}

}  // namespace instep
