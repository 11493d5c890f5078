#include "transport/c10d/future_wait.h"

#include <future>

namespace instep {

void await(c10::ivalue::Future& future, Waiter& waiter) {
  if (future.completed()) return;
  // torch's futures have no timed wait, so a standard one relays the news.
  auto relay = std::make_shared<std::promise<void>>();
  const std::future<void> done = relay->get_future();
  future.addCallback([relay](c10::ivalue::Future&) { relay->set_value(); });
  const Seconds since = now();
  while (done.wait_for(std::chrono::duration<double>(kTick)) != std::future_status::ready) {
    waiter.still_waiting(since);
  }
}

}  // namespace instep
