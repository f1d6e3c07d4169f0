// `vmm` at its default knobs against the model of expandable segments, on random traces.
#include "replay/replay.hpp"
#include "rig.hpp"

using namespace autotune;
using namespace autotune::testing;

namespace {

// Steps of tensors that die at once, at the step's end or never, with sizes from one of several
// ranges, on up to four streams.
Trace random_trace(unsigned seed) {
  std::mt19937_64 random(seed);
  const auto chance = [&](double share) { return std::bernoulli_distribution(share)(random); };
  const auto pick = [&](std::vector<double> values) { return values[random() % values.size()]; };
  const auto streams = 1 + random() % 4;
  const double lowest = pick({9, 18, 20, 22}),
               highest = std::max(lowest + 1, pick({21, 23, 25, 28}));
  const double flushes = pick({0, 0.002, 0.02}), lasting = pick({0, 0.01, 0.1}),
               frees = pick({0.2, 0.45});
  const bool flush_each_step = chance(0.4);
  Trace trace;
  const auto row = [&](Op op, std::uint32_t block) {
    trace.ops.push_back(op);
    trace.blocks.push_back(block);
  };
  std::vector<std::uint32_t> live;
  const auto free_one = [&] {
    std::swap(live[random() % live.size()], live.back());
    row(Op::kFree, live.back());
    live.pop_back();
  };
  for (int step = 0; step < 6; ++step) {
    for (auto events = 50 + random() % 350; events > 0; --events) {
      if (chance(flushes)) row(Op::kEmptyCache, 0);
      if (!live.empty() && chance(frees)) {
        free_one();
        continue;
      }
      const auto block = static_cast<std::uint32_t>(trace.block_bytes.size());
      trace.block_bytes.push_back(
          static_cast<Bytes>(std::exp2(std::uniform_real_distribution(lowest, highest)(random))));
      trace.block_streams.push_back(static_cast<std::uint32_t>(random() % streams));
      row(Op::kAllocate, block);
      if (!chance(lasting)) live.push_back(block);
    }
    while (!live.empty()) free_one();
    if (flush_each_step) row(Op::kEmptyCache, 0);
    row(Op::kStep, 0);
    trace.step_microseconds.push_back(0);
  }
  return trace;
}

at_replay_result on_card(const Trace& trace, const char* bundled, Bytes card_bytes) {
  at_replay_request request{};
  request.bundled_config = bundled;
  request.native = {20 * MiB, kUnlimited, 20 * MiB, {}, 1, 211, kUnlimited, 0};
  request.capacity_bytes = card_bytes;
  return replay(trace, request);
}

unsigned seeds() {
  const char* wanted = std::getenv("AUTOTUNE_TEST_SEEDS");
  return wanted ? static_cast<unsigned>(std::atoi(wanted)) : 40;
}

}  // namespace

TEST_CASE("wherever expandable segments fit, vmm fits in 5% and 64 MiB more") {
  for (unsigned seed = 0; seed < seeds(); ++seed) {
    CAPTURE(seed);
    const Trace trace = random_trace(seed);
    const Bytes roomy = on_card(trace, nullptr, 1024 * GiB).peak_reserved_bytes;
    Bytes fails = 0, fits = roomy;
    while (fits - fails > 4 * MiB) {
      const Bytes middle = round_up((fits + fails) / 2, kGranularity);
      (on_card(trace, nullptr, middle).oom ? fails : fits) = middle;
    }
    for (const Bytes card_bytes : {fits, roomy}) {
      CHECK_FALSE(on_card(trace, "backend:vmm", card_bytes * 105 / 100 + 64 * MiB).oom);
    }
  }
}

TEST_CASE("no request grows the reserve by more than its size in whole pages, and headroom") {
  for (unsigned seed = 0; seed < seeds(); ++seed) {
    CAPTURE(seed);
    const Trace trace = random_trace(seed);
    const char* knobs[] = {"", "page_size:8MiB,expandable:False", "page_size:2MiB,headroom:0.02"};
    Rig rig(knobs[seed % 3]);
    const Config config = parse_config(std::string("backend:vmm,") + knobs[seed % 3]);
    std::vector<Address> addresses(trace.block_bytes.size());
    for (std::size_t row = 0; row < trace.ops.size(); ++row) {
      const std::uint32_t block = trace.blocks[row];
      if (trace.ops[row] == Op::kFree) rig.allocator.free(addresses[block]);
      if (trace.ops[row] == Op::kEmptyCache) rig.allocator.empty_cache();
      if (trace.ops[row] != Op::kAllocate) continue;
      const Bytes before = rig.device.used_bytes(), bytes = trace.block_bytes[block];
      addresses[block] = rig.allocator.allocate(bytes, trace.block_streams[block]);
      const double headroom =
          config.headroom * rig.allocator.statistics().all.allocated_bytes.current;
      REQUIRE(rig.device.used_bytes() - before <=
              round_up(bytes + static_cast<Bytes>(headroom), config.page_size));
    }
  }
}
