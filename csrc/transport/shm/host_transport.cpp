#include "transport/shm/host_transport.h"

namespace instep {
namespace {

class EngineTransport final : public Transport {
 public:
  EngineTransport(std::unique_ptr<Driver> driver, int rank, int size)
      : rank_(rank), size_(size), driver_(std::move(driver)) {}

  bool is_private(c10::Device) const override { return true; }

  void start_mean(std::vector<Parcel> parcels, const Shares& shares, at::ScalarType wire) override {
    Reduction mean{number_of(wire).value(), Op::kSum, shares, parcels.front().tag >= 0};
    if (parcels.front().owner == kEverybody) {
      return driver_->start(Exchange::all_reduce(hold(std::move(parcels)), std::move(mean)));
    }
    std::vector<size_t> lanes(size_);
    for (const Parcel& parcel : parcels) lanes[parcel.owner] += parcel.tensor.nbytes();
    Run source = hold(std::move(parcels));
    Run target = only_lane(source, lanes, rank_);
    driver_->start({std::move(source), std::move(target), std::move(lanes), std::move(mean),
                    /*is_for_owners_only=*/true});
  }

  void start_broadcast(std::vector<Parcel> parcels, int root) override {
    driver_->start(Exchange::broadcast(hold(std::move(parcels)), root, rank_, size_));
  }

  void poll() override { driver_->poll(); }
  bool has_read_all() const override { return held_.empty(); }
  void read_all(Waiter& waiter) override { finish(waiter); }

  void finish(Waiter& waiter) override {
    const auto suspect = driver_->finish(waiter);
    if (!suspect_) suspect_ = suspect;
    held_.clear();
  }

  bool abandon() override {
    driver_->abandon();
    held_.clear();
    return true;
  }

  std::optional<int64_t> take_suspect() override { return std::exchange(suspect_, std::nullopt); }

 private:
  Run hold(std::vector<Parcel> parcels) {
    Run run;
    run.reserve(parcels.size());
    for (const auto& [tensor, tag, owner] : parcels) {
      run.append({static_cast<std::byte*>(tensor.mutable_data_ptr()), tensor.nbytes(), tag});
    }
    held_.push_back(std::move(parcels));
    return run;
  }

  const int rank_;
  const int size_;
  std::vector<std::vector<Parcel>> held_;  // outlives the driver's worker
  std::optional<int64_t> suspect_;
  const std::unique_ptr<Driver> driver_;
};

}  // namespace

std::unique_ptr<Transport> make_engine_transport(std::unique_ptr<Driver> driver, int rank,
                                                 int size) {
  return std::make_unique<EngineTransport>(std::move(driver), rank, size);
}

}  // namespace instep
