// Notices sizes that only ever rise, as those of a cache that grows with each token.
//
// No hole or view that such a request leaves will fit the next one. Stitching then makes a view for
// nearly every request, out of ever smaller pieces. With a little slack, holes merge instead.
#pragma once

#include <array>
#include <utility>

#include "common.hpp"

namespace autotune {

class RisingSizes {
 public:
  // Takes each request that no hole could serve, when the arena has served `requests`. Says
  // whether its size keeps rising, and has missed too often to be worth stitching.
  bool note(Bytes size, std::uint64_t requests) {
    const auto power = static_cast<std::size_t>(64 - __builtin_clzll(size));
    Series& series = series_[power];
    if (series.last == 0 && series_[power - 1].rising) series = series_[power - 1];
    if (size < series.last || series.last == 0) series = {size, requests};
    ++series.misses;
    if (size > std::exchange(series.last, size) && ++series.rises == kRises) {
      const bool often = series.misses * kRequestsPerMiss >= requests - series.since;
      series = {size, requests, 0, 0, series.rising || often};
    }
    return series.rising;
  }
  void note_pressure() { series_ = {}; }

  // Up to 5% may lie free. That only helps if it has room for two such blocks.
  static bool within_slack(Bytes size, Bytes live_bytes, Bytes reserved_bytes) {
    const Bytes slack_bytes = live_bytes / 20;
    return 2 * size <= slack_bytes && reserved_bytes <= live_bytes + slack_bytes;
  }

 private:
  // Random sizes rise so often in a row once in 720 tries.
  static constexpr std::uint64_t kRises = 5;
  // A training step whose batches grow longer misses far more rarely, and is better stitched.
  static constexpr std::uint64_t kRequestsPerMiss = 32;

  struct Series {
    Bytes last = 0;
    std::uint64_t since = 0, rises = 0, misses = 0;
    bool rising = false;
  };
  std::array<Series, 65> series_{};  // One for each power of two.
};

}  // namespace autotune
