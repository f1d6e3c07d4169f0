#include <doctest/doctest.h>

#include <map>
#include <random>

#include "device/simulated.hpp"
#include "models/native.hpp"

namespace autotune {
namespace {

constexpr Bytes kCardBytes = 1 * GiB;

// Allocates and frees at random on a card that is often full.
void churn(const at_native_options& options) {
  SimulatedDevice device(kCardBytes);
  native::Model model(device, options);
  std::map<Address, native::Block*> live;
  std::mt19937_64 random(options.torch_release);
  int failures = 0;
  for (int round = 0; round < 4000; ++round) {
    if (live.size() > random() % 120) {
      const auto victim = std::next(live.begin(), random() % live.size());
      model.free(victim->second);
      live.erase(victim);
      continue;
    }
    const Bytes bytes = 1 + random() % (Bytes{1} << (16 + random() % 14));
    try {
      native::Block* block = model.allocate(bytes, random() % 2);
      const auto [at, added] = live.emplace(block->address, block);
      REQUIRE((added && block->bytes >= bytes));
      if (at != live.begin())
        REQUIRE(std::prev(at)->first + std::prev(at)->second->bytes <= at->first);
      if (std::next(at) != live.end()) REQUIRE(at->first + block->bytes <= std::next(at)->first);
      device.launch(block->address, bytes, 0);  // Throws unless all of it is mapped.
      device.finish(0);
    } catch (const OutOfMemory&) {
      ++failures;
    }
  }
  CHECK(failures > 0);
  // As in torch, expandable segments may pass the fraction by part of a page.
  const Bytes slack_bytes = options.expandable ? options.large_segment_bytes : 0;
  CHECK(model.peak_reserved_bytes() <= std::min(kCardBytes, options.limit_bytes) + slack_bytes);
  for (const auto& [address, block] : live) model.free(block);
  model.empty_cache();
  CHECK(model.allocated_bytes() == 0);
  CHECK(device.used_bytes() == 0);
}

TEST_CASE("the model of torch's allocator never overlaps blocks or loses memory") {
  for (const std::uint64_t release : {211, 212, 214}) {
    churn({20 * MiB, kUnlimited, 20 * MiB, {}, false, release, kUnlimited, 0});
    churn({20 * MiB, kUnlimited, 20 * MiB, {}, true, release, kUnlimited, 0});
    churn({20 * MiB, 64 * MiB, 20 * MiB, {4, 4, 4, 8}, false, release, 900 * MiB, 0.6});
    churn({64 * MiB, kUnlimited, 64 * MiB, {2, 2}, true, release, 900 * MiB, 0.6});
  }
}

}  // namespace
}  // namespace autotune
