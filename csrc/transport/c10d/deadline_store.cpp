#include <c10/util/Exception.h>

#include <atomic>
#include <future>
#include <thread>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "base/text.h"
#include "transport/c10d/c10d_group.h"

namespace instep {
namespace {

// Nothing can interrupt the client's recv, so each call runs on a thread that may be left behind.
class DeadlineStore final : public c10d::PrefixStore {
 public:
  using Keys = std::vector<std::string>;
  using Bytes = std::vector<uint8_t>;

  DeadlineStore(const std::string& prefix, c10::intrusive_ptr<c10d::Store> store, Seconds timeout)
      : PrefixStore(prefix, store),
        inner_(c10::make_intrusive<PrefixStore>(prefix, std::move(store))),
        deadline_(std::min<Duration>(Duration(timeout), kGlooForever)) {}

  void set(const std::string& key, const Bytes& value) override {
    call([=](Store& store) { store.set(key, value); });
  }
  Bytes compareSet(const std::string& key, const Bytes& expected, const Bytes& value) override {
    return call([=](Store& store) { return store.compareSet(key, expected, value); });
  }
  Bytes get(const std::string& key) override {
    return call([=](Store& store) { return store.get(key); });
  }
  std::vector<Bytes> multiGet(const Keys& keys) override {
    return call([=](Store& store) { return store.multiGet(keys); });
  }
  int64_t add(const std::string& key, int64_t value) override {
    return call([=](Store& store) { return store.add(key, value); });
  }
  bool deleteKey(const std::string& key) override {
    return call([=](Store& store) { return store.deleteKey(key); });
  }
  bool check(const Keys& keys) override {
    return call([=](Store& store) { return store.check(keys); });
  }

 private:
  template <typename Function>
  std::invoke_result_t<Function, Store&> call(Function function) {
    if (!has_timed_out_) {
      std::packaged_task<std::invoke_result_t<Function, Store&>()> task(
          [function = std::move(function), inner = inner_] { return function(*inner); });
      auto result = task.get_future();
      std::thread thread(std::move(task));
      if (result.wait_for(deadline_) == std::future_status::ready) {
        thread.join();
        return result.get();
      }
      thread.detach();
      has_timed_out_ = true;
    }
    C10_THROW_ERROR(DistNetworkError,
                    cat("the store did not answer within ", deadline_.count(), " s."));
  }

  using Duration = std::chrono::duration<Seconds>;
  const c10::intrusive_ptr<Store> inner_;
  const Duration deadline_;
  // The client makes one call at a time, so each later one would wait as long again.
  std::atomic<bool> has_timed_out_ = false;
};

}  // namespace

c10::intrusive_ptr<c10d::Store> make_deadline_store(const std::string& prefix,
                                                    c10::intrusive_ptr<c10d::Store> store,
                                                    Seconds timeout) {
  auto plain = c10::make_intrusive<c10d::PrefixStore>(prefix, store);
  if (dynamic_cast<c10d::TCPStore*>(plain->getUnderlyingNonPrefixStore().get()) == nullptr) {
    return plain;
  }
  return c10::make_intrusive<DeadlineStore>(prefix, std::move(store), timeout);
}

}  // namespace instep
