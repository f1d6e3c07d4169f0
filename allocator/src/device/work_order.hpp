// What a simulated device knows of its streams: which work is finished, and what waits for what.
#pragma once

#include <map>
#include <unordered_map>

#include "device/device.hpp"

namespace autotune {

// The `tick`th piece of work queued on `stream`.
struct Work {
  Stream stream;
  std::uint64_t tick;
};

// Vector clocks. Work never finishes by itself: only `finish` and `finish_all` advance it.
class WorkOrder {
 public:
  Work queue(Stream stream) { return {stream, ++queued_[stream][stream]}; }

  bool finished(Work work) const { return covers(finished_, work); }
  // Whether work queued on `stream` from now on is sure to run after `work`.
  bool precedes(Work work, Stream stream) {
    return finished(work) || covers(queued_[stream], work);
  }

  void finish(Stream stream) { merge(finished_, queued_[stream]); }
  void finish_all() {
    for (const auto& entry : queued_) merge(finished_, entry.second);
  }

  Event record(Stream stream) {
    events_[++last_event_] = queued_[stream];
    return last_event_;
  }
  Event record_all() {
    Clock& all = events_[++last_event_];
    for (const auto& entry : queued_) merge(all, entry.second);
    return last_event_;
  }
  bool done(Event event) const {
    for (const auto& [stream, tick] : events_.at(event)) {
      if (!finished({stream, tick})) return false;
    }
    return true;
  }
  void wait(Stream stream, Event event) { merge(queued_[stream], events_.at(event)); }
  void drop(Event event) { events_.erase(event); }
  std::size_t events() const { return events_.size(); }

 private:
  using Clock = std::map<Stream, std::uint64_t>;

  static bool covers(const Clock& clock, Work work) {
    const auto found = clock.find(work.stream);
    return found != clock.end() && found->second >= work.tick;
  }
  static void merge(Clock& into, const Clock& from) {
    for (const auto& [stream, tick] : from) into[stream] = std::max(into[stream], tick);
  }

  std::map<Stream, Clock> queued_;
  Clock finished_;
  std::unordered_map<Event, Clock> events_;
  Event last_event_ = 0;
};

}  // namespace autotune
