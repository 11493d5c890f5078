#include "transport/shm.h"

#include "transport/ring_driver.h"
#include "transport/shm_mailbox.h"

namespace instep {
namespace {

class ShmTransport final : public Transport {
 public:
  ShmTransport(Ring ring, bool use_worker) : driver_(std::move(ring), use_worker) {}

  bool is_private(c10::Device) const override { return true; }

  void start_mean(std::vector<Parcel> parcels, const Shares& shares) override {
    const Number number = number_of(parcels.front().tensor.scalar_type()).value();
    driver_.start({hold(std::move(parcels)), std::nullopt, number, shares});
  }

  void start_broadcast(std::vector<Parcel> parcels, int root) override {
    driver_.start({hold(std::move(parcels)), root, {}, {}});
  }

  void poll() override { driver_.poll(); }
  bool has_read_all() const override { return held_.empty(); }
  void read_all(Waiter& waiter) override { finish(waiter); }

  void finish(Waiter& waiter) override {
    const auto suspect = driver_.finish(waiter);
    if (!suspect_) suspect_ = suspect;
    held_.clear();
  }

  bool abandon() override {
    driver_.abandon();
    held_.clear();
    return true;
  }

  std::optional<int64_t> take_suspect() override { return std::exchange(suspect_, std::nullopt); }

 private:
  std::vector<Span> hold(std::vector<Parcel> parcels) {
    std::vector<Span> spans;
    spans.reserve(parcels.size());
    for (const auto& [tensor, tag] : parcels) {
      spans.push_back({static_cast<std::byte*>(tensor.mutable_data_ptr()), tensor.nbytes(), tag});
    }
    held_.push_back(std::move(parcels));
    return spans;
  }

  std::vector<std::vector<Parcel>> held_;  // outlives the driver's worker
  std::optional<int64_t> suspect_;
  RingDriver driver_;
};

}  // namespace

size_t shm_segment_bytes(int size) {
  return ShmMailbox::bytes_for(size) + Ring::bytes_for(size, RingShape::for_ranks(size));
}

std::unique_ptr<Mailbox> make_shm_mailbox(const std::shared_ptr<Segment>& segment, int rank,
                                          int size) {
  return std::make_unique<ShmMailbox>(std::shared_ptr<std::byte>(segment, segment->data()), rank,
                                      size);
}

std::unique_ptr<Transport> make_shm_transport(const std::shared_ptr<Segment>& segment, int rank,
                                              int size, bool use_worker) {
  std::shared_ptr<std::byte> memory(segment, segment->data() + ShmMailbox::bytes_for(size));
  return std::make_unique<ShmTransport>(
      Ring(std::move(memory), rank, size, RingShape::for_ranks(size)), use_worker);
}

}  // namespace instep
