// Notices a job that empties its cache again and again.
//
// Such a job pays for every page and every view anew after each flush. It is better served by few
// large pages, and by growing where it would otherwise stitch, as long as the card has room.
#pragma once

#include <algorithm>

#include "backends/backend.hpp"

namespace autotune {

class Regrowth {
 public:
  static constexpr Bytes kPageBytes = 64 * MiB;

  // Whether the arena may grow in that way to `reserved_bytes`, when it has served `requests`.
  bool applies(Bytes reserved_bytes, std::uint64_t requests) const {
    return reserved_bytes <= ceiling_bytes_ && requests < lapses_at_;
  }

  void note_live(Bytes bytes) { peak_live_bytes_ = std::max(peak_live_bytes_, bytes); }

  // The program has had `released_bytes` given back, and the arena still holds `reserved_bytes`.
  void note_flush(Bytes released_bytes, Bytes reserved_bytes, std::uint64_t requests, Room& room) {
    streak_ = requests < lapses_at_ ? streak_ + 1 : 1;
    lapses_at_ = std::max(lapses_at_, requests + released_bytes / MiB * kRequestsPerMiB);
    ceiling_bytes_ = 0;
    if (streak_ < kStreak) return;
    const Bytes ceiling = peak_live_bytes_ + std::min(peak_live_bytes_ / 2, kSlackBytes);
    const Bytes wanted = ceiling + ceiling / 8;
    if (wanted - std::min(wanted, reserved_bytes) <= room.available_bytes())
      ceiling_bytes_ = ceiling;
  }

  void note_pressure() { ceiling_bytes_ = 0; }

 private:
  // Getting a MiB back costs about 7 us. Spread over more requests than this, it does not show.
  static constexpr std::uint64_t kRequestsPerMiB = 8;
  static constexpr int kStreak = 3;
  static constexpr Bytes kSlackBytes = 256 * MiB;

  Bytes peak_live_bytes_ = 0, ceiling_bytes_ = 0;
  std::uint64_t lapses_at_ = 0;
  std::int64_t streak_ = 0;
};

}  // namespace autotune
