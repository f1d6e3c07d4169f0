#include "core/spill_notices.hpp"

#include <algorithm>
#include <sstream>
#include <vector>

#include "config/values.hpp"

namespace autotune {

void SpillNotices::observe(void* context, const at_event* event) {
  auto& self = *static_cast<SpillNotices*>(context);
  if (event->action == AT_ALLOCATED) {
    ++self.requests_;
    if (event->host_bytes != 0) self.note_spill(*event);
    if (self.requests_ % kQuiet == 0 && self.namings_left_ > 0) self.name_long_lived();
  } else if (event->action == AT_FREE_COMPLETED && !self.live_.empty()) {
    if (const auto freed = self.live_.extract(event->address)) {
      self.host_bytes_ -= freed.mapped().host_bytes;
    }
  }
}

// Speaks at the first spill, and then each time that their number has grown tenfold.
void SpillNotices::note_spill(const at_event& event) {
  const auto text = approximate_size_text;
  live_[event.address] = {event.bytes, event.host_bytes, requests_};
  peak_host_bytes_ = std::max(peak_host_bytes_, host_bytes_ += event.host_bytes);
  peaks_ += spills_ == 0 || requests_ - last_spill_ > kQuiet;
  last_spill_ = requests_;
  if (++spills_ == 1) {
    say_("the GPU's memory is used up, so " + text(event.host_bytes) + " of a tensor of " +
         text(event.bytes) + " now lies in host memory. Steps that spill are slow, but the job " +
         "goes on while they need at most " + text(most_bytes_) + " there.");
  } else if (spills_ == next_summary_) {
    next_summary_ *= 10;
    say_(std::to_string(spills_) + " of " + std::to_string(requests_) +
         " tensors have spilled to host memory so far, in " + std::to_string(peaks_) +
         (peaks_ == 1 ? " peak" : " peaks") + " of at most " + text(peak_host_bytes_) +
         ". If most steps spill, a smaller batch is faster.");
  }
}

void SpillNotices::name_long_lived() {
  const auto newly_old = [&](const auto& entry) {
    return !entry.second.named && requests_ - entry.second.born >= kLongLife;
  };
  if (std::none_of(live_.begin(), live_.end(), newly_old)) return;
  std::vector<std::pair<Bytes, Address>> old;
  Bytes host_bytes = 0;
  for (auto& [address, block] : live_) {
    if (requests_ - block.born < kLongLife / 2) continue;
    block.named = true;
    old.emplace_back(block.bytes, address);
    host_bytes += block.host_bytes;
  }
  std::sort(old.rbegin(), old.rend());
  std::ostringstream line;
  line << "tensors that were born during a peak stay in host memory, and stay slow: " << old.size()
       << " with " << approximate_size_text(host_bytes) << " there. The largest, by data_ptr():";
  for (std::size_t i = 0; i < std::min<std::size_t>(old.size(), 3); ++i) {
    line << (i ? ", " : " ") << approximate_size_text(old[i].first) << " at 0x" << std::hex
         << old[i].second;
  }
  line << ". A copy made after the peak lies on the GPU.";
  --namings_left_;
  say_(line.str());
}

}  // namespace autotune
