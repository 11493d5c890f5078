// A Courier on Gloo's send and recv. It relies on these facts about Gloo:
//  - a send to a rank whose connection has closed throws at once;
//  - a message may be shorter than the buffer that receives it;
//  - a send cannot be polled, its buffer must outlive it, and a wait that times out closes every
//    connection. So letters carry receipts, and nothing waits on a send;
//  - aborting a receive wakes the thread that waits on it.
#include <deque>
#include <mutex>

#include "base/serialize.h"
#include "transport/c10d/c10d_group.h"

namespace instep {
namespace {

using Work = c10::intrusive_ptr<c10d::Work>;

constexpr int kTag = 0;
constexpr auto kForever = std::chrono::hours(24 * 365 * 10);

struct Envelope {
  int sender = 0;
  uint64_t received = 0;  // letters that the sender has had from the addressee
  std::string letter;

  void fields(auto& io) { io(sender, received, letter); }
};
constexpr int64_t kEnvelopeBytes = Courier::kCapacity + 64;

class GlooCourier final : public Courier {
 public:
  explicit GlooCourier(c10::intrusive_ptr<c10d::Backend> backend)
      : peers_(backend->getSize()), backend_(std::move(backend)) {}

  bool send(int rank, const std::string& letter) override {
    const std::scoped_lock lock(mutex_);
    Peer& peer = peers_[rank];
    const std::string bytes = encode(Envelope{backend_->getRank(), peer.received, letter});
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
    while (const Work work = listen()) {
      try {
        work->wait(kForever);
      } catch (const std::exception&) {
        continue;  // the sender died in mid-letter
      }
      const std::scoped_lock lock(mutex_);
      if (closed_) break;
      auto envelope =
          decode<Envelope>({static_cast<const char*>(inbox_[0].data_ptr()), kEnvelopeBytes});
      Peer& peer = peers_[envelope.sender];
      ++peer.received;
      for (; peer.confirmed < envelope.received; ++peer.confirmed) peer.unconfirmed.pop_front();
      return std::move(envelope.letter);
    }
    return std::nullopt;
  }

  bool has_delivered(int rank) override {
    const std::scoped_lock lock(mutex_);
    return peers_[rank].unconfirmed.empty();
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
    std::deque<Work> unconfirmed;
  };

  Work listen() {
    const std::scoped_lock lock(mutex_);
    if (closed_) return {};
    try {
      listening_ = backend_->recvAnysource(inbox_, kTag);
    } catch (const std::exception&) {
      // A rank died after announcing a letter, and Gloo would offer that letter for ever. Sending
      // still works, and shows who it was.
      return {};
    }
    return listening_;
  }

  std::vector<at::Tensor> inbox_{at::empty({kEnvelopeBytes}, at::kByte)};

  std::mutex mutex_;  // guards all below
  std::vector<Peer> peers_;
  Work listening_;
  bool closed_ = false;
  // Last, so that the connections close before the buffers that they may still use are freed.
  const c10::intrusive_ptr<c10d::Backend> backend_;
};

}  // namespace

std::unique_ptr<Courier> make_gloo_courier(c10::intrusive_ptr<c10d::Backend> backend) {
  return std::make_unique<GlooCourier>(std::move(backend));
}

}  // namespace instep
