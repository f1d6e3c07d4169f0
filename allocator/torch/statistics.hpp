// Torch's statistics for a device on which several caches serve one process.
#pragma once

#include "common.hpp"

namespace autotune_torch {

using StatArray = decltype(DeviceStats::allocation);

constexpr std::pair<StatArray DeviceStats::*, at_gauge at_usage::*> kGauges[] = {
    {&DeviceStats::allocation, &at_usage::blocks},
    {&DeviceStats::allocated_bytes, &at_usage::allocated_bytes},
    {&DeviceStats::active, &at_usage::active_blocks},
    {&DeviceStats::active_bytes, &at_usage::active_bytes},
    {&DeviceStats::requested_bytes, &at_usage::requested_bytes},
    {&DeviceStats::segment, &at_usage::segments},
    {&DeviceStats::reserved_bytes, &at_usage::reserved_bytes}};

inline at_statistics statistics_of(at_allocator* allocator) {
  at_statistics ours{};
  check(at_get_statistics(allocator, &ours));
  return ours;
}

// Peaks add up too, which is exact while only one of the caches changes.
inline void add_to(DeviceStats& sum, const at_statistics& ours) {
  const at_usage* pools[] = {&ours.all, &ours.small, &ours.large};
  for (const auto& [theirs, gauge] : kGauges) {
    for (size_t pool = 0; pool < std::size(pools); ++pool) {
      auto& stat = (sum.*theirs)[pool];
      stat.current += (pools[pool]->*gauge).current;
      stat.peak += (pools[pool]->*gauge).peak;
      stat.allocated += (pools[pool]->*gauge).added;
      stat.freed += (pools[pool]->*gauge).removed;
    }
  }
  sum.num_alloc_retries += ours.retries;
  sum.num_device_alloc += ours.all.segments.added;
  sum.num_device_free += ours.all.segments.removed;
}

inline void raise_peaks(DeviceStats& stats, const DeviceStats& earlier) {
  const auto raise = [&](StatArray DeviceStats::* array) {
    for (size_t pool = 0; pool < (stats.*array).size(); ++pool) {
      (stats.*array)[pool].peak = std::max((stats.*array)[pool].peak, (earlier.*array)[pool].peak);
    }
  };
  for (const auto& entry : kGauges) raise(entry.first);
  raise(&DeviceStats::inactive_split);
  raise(&DeviceStats::inactive_split_bytes);
}

}  // namespace autotune_torch
