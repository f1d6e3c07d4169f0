// The kinds of driver call, for counting, pricing and fault injection.
#pragma once

#include <array>
#include <cstddef>

#include "common.hpp"

namespace autotune {

enum class Call {
  kCardMemory,
  kReserveRange,
  kFreeRange,
  kCreatePage,
  kReleasePage,
  kMap,
  kUnmap,
  kSetAccess,
  kAllocatePlain,  // Managed memory too.
  kFreePlain,
  kPoolControl,
  kPoolAllocate,
  kPoolFree,
  kRecordEvent,
  kQueryEvent,
  kWaitEvent,
  kSynchronize,
  kCount
};

struct CallTotal {
  std::uint64_t calls = 0;
  Bytes bytes = 0;
};

// Successful calls so far, by kind.
class CallTotals {
 public:
  CallTotal& operator[](Call call) { return totals_[static_cast<std::size_t>(call)]; }
  const CallTotal& operator[](Call call) const { return totals_[static_cast<std::size_t>(call)]; }

  std::uint64_t all_calls() const {
    std::uint64_t sum = 0;
    for (const CallTotal& total : totals_) sum += total.calls;
    return sum;
  }

 private:
  std::array<CallTotal, static_cast<std::size_t>(Call::kCount)> totals_{};
};

}  // namespace autotune
