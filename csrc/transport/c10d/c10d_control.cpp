#include <ATen/ops/empty.h>

#include "transport/c10d/group.h"

namespace instep {
namespace {

class C10dControl final : public ControlChannel {
 public:
  C10dControl(std::shared_ptr<Group> group, c10::Device device)
      : group_(std::move(group)), device_(device) {}

  int rank() const override { return group_->rank(); }
  int size() const override { return group_->size(); }
  size_t capacity() const override { return size_t{1} << 20; }

  void post(std::string_view message) override {
    const at::Tensor mine = at::empty({std::ssize(message)}, at::kByte);
    message.copy(static_cast<char*>(mine.data_ptr()), message.size());
    all_ = at::empty({size(), mine.numel()}, mine.options().device(device_));
    work_ = group_->gather(all_, mine.to(device_));
  }

  bool poll() override { return work_->is_done(); }

  std::string collect(Waiter& waiter) override {
    work_->wait(waiter);
    work_.reset();
    const at::Tensor all = all_.cpu();
    return {static_cast<const char*>(all.data_ptr()), all.nbytes()};
  }

 private:
  const std::shared_ptr<Group> group_;
  const c10::Device device_;
  at::Tensor all_;
  std::unique_ptr<Work> work_;
};

}  // namespace

std::unique_ptr<ControlChannel> make_c10d_control(std::shared_ptr<Group> group,
                                                  c10::Device device) {
  return std::make_unique<C10dControl>(std::move(group), device);
}

}  // namespace instep
