// An observer that tells the user about spilling, in a bounded number of lines.
#pragma once

#include <functional>
#include <map>
#include <string>

#include "autotune.h"
#include "common.hpp"

namespace autotune {

class SpillNotices {
 public:
  // A block is long-lived, and a peak is over, after this many requests: a few steps of most jobs.
  static constexpr std::uint64_t kLongLife = 30000, kQuiet = 2000;

  SpillNotices(Bytes most_bytes, std::function<void(const std::string&)> say)
      : most_bytes_(most_bytes), say_(std::move(say)) {}

  static void observe(void* self, const at_event* event);

 private:
  struct Spilled {
    Bytes bytes, host_bytes;
    std::uint64_t born;
    bool named = false;
  };

  void note_spill(const at_event& event);
  void name_long_lived();

  const Bytes most_bytes_;
  const std::function<void(const std::string&)> say_;
  std::map<Address, Spilled> live_;
  Bytes host_bytes_ = 0, peak_host_bytes_ = 0;
  std::uint64_t requests_ = 0, last_spill_ = 0, spills_ = 0, peaks_ = 0;
  std::uint64_t next_summary_ = 1000;
  int namings_left_ = 3;
};

}  // namespace autotune
