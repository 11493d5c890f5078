#include <ATen/ops/empty.h>

#include "transport/c10d/factories.h"

namespace instep {
namespace {

class C10dMailbox final : public Mailbox {
 public:
  C10dMailbox(std::shared_ptr<Group> group, c10::Device device)
      : group_(std::move(group)), device_(device) {}

  int rank() const override { return group_->rank(); }
  int size() const override { return group_->size(); }
  size_t capacity() const override { return size_t{1} << 20; }

  void post(std::string_view message) override {
    const at::Tensor mine = at::empty({std::ssize(message)}, at::kByte);
    message.copy(static_cast<char*>(mine.data_ptr()), message.size());
    all_ = at::empty({size(), mine.numel()}, mine.options().device(device_));
    pending_ = group_->gather(all_, mine.to(device_));
  }

  bool poll() override { return pending_->is_done(); }

  std::string collect(Waiter& waiter) override {
    pending_->wait(waiter);
    pending_.reset();
    const at::Tensor all = all_.cpu();
    return {static_cast<const char*>(all.data_ptr()), all.nbytes()};
  }

 private:
  const std::shared_ptr<Group> group_;
  const c10::Device device_;
  at::Tensor all_;
  std::unique_ptr<Pending> pending_;
};

}  // namespace

std::unique_ptr<Mailbox> make_c10d_mailbox(std::shared_ptr<Group> group, c10::Device device) {
  return std::make_unique<C10dMailbox>(std::move(group), device);
}

}  // namespace instep
