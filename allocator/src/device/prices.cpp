#include "device/prices.hpp"

#include <algorithm>
#include <string>
#include <utility>

namespace autotune {

void Prices::set(std::string_view name, double microseconds) {
  for (const auto& [known, field] : kPriceNames) {
    if (known == name) {
      this->*field = microseconds;
      return;
    }
  }
  throw BadInput("no driver call is named `" + std::string(name) + "`");
}

double recurring_microseconds(const CallTotals& before, const CallTotals& after,
                              const Prices& prices) {
  const auto calls = [&](Call call) {
    return static_cast<double>(after[call].calls - before[call].calls);
  };
  const double new_pages = std::max(0.0, calls(Call::kCreatePage) - calls(Call::kReleasePage));
  const double repeated_plain = std::min(calls(Call::kAllocatePlain), calls(Call::kFreePlain));
  const double stitches = calls(Call::kMap) - new_pages;
  // A range reserved while nothing was stitched or freed is a new segment, and so growth.
  const double repeated_ranges =
      std::min(calls(Call::kReserveRange), std::max(stitches, calls(Call::kFreeRange)));
  return (calls(Call::kCreatePage) - new_pages) * prices.create_page +
         calls(Call::kReleasePage) * prices.release_page + stitches * prices.map_page +
         calls(Call::kUnmap) * prices.unmap_page +
         (repeated_ranges + calls(Call::kFreeRange)) * prices.address_range +
         repeated_plain * prices.allocate_plain + calls(Call::kFreePlain) * prices.free_plain +
         (calls(Call::kRecordEvent) + calls(Call::kQueryEvent) + calls(Call::kWaitEvent)) *
             prices.event;
}

}  // namespace autotune
