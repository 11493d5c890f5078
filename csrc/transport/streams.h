// Streams of any accelerator, through c10's device-neutral interface.
#pragma once

#include <c10/core/Stream.h>

#include <vector>

namespace instep {

c10::Stream current_stream(c10::Device device);
// Work queued on `waiting` from now on runs after what `ahead` holds now. The host does not wait.
void order_after(c10::Stream waiting, c10::Stream ahead);
// Whether the device's current stream is being captured into a CUDA graph.
bool is_capturing(c10::Device device);

// The streams on which something was produced. Not thread safe.
class Producers {
 public:
  void note_current(c10::Device device);
  // Orders each device's current stream after that device's others.
  void order_current() const;

 private:
  std::vector<c10::Stream> streams_;
};

}  // namespace instep
