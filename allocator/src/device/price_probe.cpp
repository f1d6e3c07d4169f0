#include "device/price_probe.hpp"

#include <algorithm>
#include <chrono>
#include <vector>

namespace autotune {
namespace {

constexpr Bytes kPage = 16 * MiB;
constexpr Bytes kPages = 32;
constexpr int kRounds = 5;

// Microseconds per call, where `call` takes the number of a page.
template <typename Call>
double time_each(Call call) {
  const auto start = std::chrono::steady_clock::now();
  for (Bytes i = 0; i < kPages; ++i) call(i);
  const std::chrono::duration<double, std::micro> spent = std::chrono::steady_clock::now() - start;
  return spent.count() / kPages;
}

Prices measure_once(Device& device) {
  Prices prices;
  std::vector<std::uint64_t> held(kPages);
  const Address base = device.reserve_range(kPages * kPage);
  prices.create_page = time_each([&](Bytes i) { held[i] = device.create_page(kPage); });
  prices.map_page = time_each([&](Bytes i) {
    device.map(base + i * kPage, kPage, held[i]);
    if (i + 1 == kPages) device.set_access(base, kPages * kPage);
  });
  prices.unmap_page = time_each([&](Bytes i) { device.unmap(base + i * kPage, kPage); });
  prices.release_page = time_each([&](Bytes i) { device.release_page(held[i], kPage); });
  device.free_range(base, kPages * kPage);
  prices.address_range =
      time_each([&](Bytes) { device.free_range(device.reserve_range(kPage), kPage); }) / 2;
  prices.allocate_plain = time_each([&](Bytes i) { held[i] = device.allocate_plain(kPage); });
  prices.free_plain = time_each([&](Bytes i) { device.free_plain(held[i], kPage); });
  prices.event = time_each([&](Bytes) { wait_and_drop(device, 0, device.record_event(0)); }) / 2;
  return prices;
}

}  // namespace

Prices measure_prices(Device& device) {
  std::vector<Prices> rounds;
  for (int round = 0; round < kRounds; ++round) rounds.push_back(measure_once(device));
  Prices median;
  for (const auto& entry : kPriceNames) {
    const auto field = entry.second;
    std::sort(rounds.begin(), rounds.end(),
              [&](const Prices& a, const Prices& b) { return a.*field < b.*field; });
    median.*field = rounds[kRounds / 2].*field;
  }
  return median;
}

}  // namespace autotune
