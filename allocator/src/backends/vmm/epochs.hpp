// Knows up to which point in the past the device has finished all work, without ever waiting.
#pragma once

#include <optional>

#include "backends/backend.hpp"
#include "placement/spans.hpp"

namespace autotune {

// An epoch ends when an event for all streams is recorded. Once that event is done, what was freed
// in the epoch is safe for every stream: a program queues no work on a block after freeing it.
class Epochs {
 public:
  explicit Epochs(Device& device) : device_(device) {}

  Epoch now() const { return now_; }
  bool finished(Epoch epoch) const { return epoch <= finished_; }

  // Learns what the device has finished, and ends this epoch unless an earlier one is still open.
  void advance(Stream asking, at_capture capture) {
    if (capture != AT_NO_CAPTURE) return;
    poll();
    if (event_ || !(event_ = device_.record_all_work(asking))) return;
    ++now_;
    poll();
  }

  void synchronize() {
    device_.synchronize();
    ++now_;
    finish();
  }

 private:
  void poll() {
    if (event_ && device_.event_done(*event_)) finish();
  }
  void finish() {
    if (event_) device_.drop_event(*std::exchange(event_, std::nullopt));
    finished_ = now_ - 1;
  }

  Device& device_;
  std::optional<Event> event_;  // The end of the epoch before this one.
  Epoch now_ = 1, finished_ = 0;
};

}  // namespace autotune
