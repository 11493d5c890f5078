#include <thread>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "base/text.h"
#include "transport/c10d/c10d_group.h"

namespace instep {
namespace {

class PollingStore final : public c10d::PrefixStore {
 public:
  using Keys = std::vector<std::string>;
  using PrefixStore::PrefixStore;

  std::vector<uint8_t> get(const std::string& key) override {
    wait({key});
    return PrefixStore::get(key);
  }
  std::vector<std::vector<uint8_t>> multiGet(const Keys& keys) override {
    wait(keys);
    return PrefixStore::multiGet(keys);
  }
  void wait(const Keys& keys) override { wait(keys, getTimeout()); }
  void wait(const Keys& keys, const std::chrono::milliseconds& timeout) override {
    using Duration = std::chrono::duration<Seconds>;
    for (const Seconds since = now(); !check(keys);) {
      const Seconds waited = now() - since;
      if (timeout != kNoTimeout && Duration(waited) > timeout) {
        throw Error(cat("timed out waiting for ", keys.front(), " in the store."));
      }
      std::this_thread::sleep_for(Duration(std::min(waited / 4, kTick)));
    }
  }
};

}  // namespace

c10::intrusive_ptr<c10d::Store> make_polling_store(const std::string& prefix,
                                                   c10::intrusive_ptr<c10d::Store> store) {
  return c10::make_intrusive<PollingStore>(prefix, std::move(store));
}

}  // namespace instep
