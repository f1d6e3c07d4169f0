#include "backends/vmm/views.hpp"
#include "rig.hpp"

using namespace autotune;
using namespace autotune::testing;

TEST_CASE("scattered holes are stitched, and the view serves later requests for free") {
  for (const char* knobs : {"expandable:True", "expandable:False"}) {
    Rig rig(knobs);
    rig.fragment();
    rig.allocator.free(rig.allocator.allocate(64 * MiB, 0));
    CHECK(rig.reserved() == 80 * MiB);
    const auto calls = rig.calls();
    for (const Bytes bytes : {64 * MiB, 40 * MiB})
      rig.allocator.free(rig.allocator.allocate(bytes, 0));
    CHECK(rig.calls() == calls);
  }
}

TEST_CASE("only the shortfall is created") {
  Rig rig("");
  rig.fragment();
  rig.allocator.allocate(80 * MiB, 0);
  CHECK(rig.reserved() == 96 * MiB);
}

TEST_CASE("requests below the threshold are stitched only under pressure") {
  Rig roomy("stitch_threshold:1GiB"), tight("stitch_threshold:1GiB", 80 * MiB);
  for (Rig* rig : {&roomy, &tight}) {
    rig->fragment();
    rig->allocator.allocate(64 * MiB, 0);
  }
  CHECK(roomy.reserved() == 112 * MiB);
  CHECK(tight.reserved() == 80 * MiB);
  CHECK(tight.allocator.statistics().retries == 0);
}

TEST_CASE("min_page_size cuts the last page, and headroom grows in place of a stitch") {
  Rig cut("page_size:64MiB,min_page_size:2MiB"), roomy("headroom:0.5");
  cut.allocator.allocate(65 * MiB, 0);
  CHECK(cut.reserved() == 66 * MiB);
  roomy.allocator.allocate(64 * MiB, 0);
  CHECK(roomy.reserved() == 96 * MiB);
}

TEST_CASE("a view with a live block does not pin its other pages") {
  Rig rig("");
  rig.fragment();
  rig.allocator.free(rig.allocator.allocate(64 * MiB, 0));
  const Address block = rig.allocator.allocate(48 * MiB, 0);
  rig.allocator.empty_cache();
  CHECK(rig.reserved() == 64 * MiB);
  CHECK_NOTHROW(rig.device.launch(block, 48 * MiB, 0));
}

TEST_CASE("fixed shapes make no driver call after warm-up") {
  for (unsigned seed = 0; seed < 20; ++seed) {
    Rig rig("page_size:4MiB");
    std::uint64_t calls = 0;
    for (int step = 0; step < 30; ++step) {
      if (step == 10) calls = rig.calls();
      std::mt19937_64 random(seed);
      rig.train_step(4096, random);
    }
    CHECK(rig.device.totals()[Call::kMap].calls > rig.device.totals()[Call::kCreatePage].calls);
    CHECK(rig.calls() == calls);
  }
}

TEST_CASE("ten thousand steps of new shapes leave views and bookkeeping bounded") {
  Rig rig("page_size:8MiB");
  std::mt19937_64 random(0);
  std::size_t records[2] = {};
  Bytes address_space[2] = {};
  std::vector<Address> lingering(150);
  for (int step = 0; step < 10000; ++step) {
    for (int i = 0; i < 4; ++i) {
      Address& slot = lingering[random() % lingering.size()];
      rig.allocator.free(slot);
      slot = rig.allocator.allocate(MiB + random() % (60 * MiB), 0);
    }
    rig.train_step(3000 + random() % 1000, random);
    rig.device.finish_all();
    const int half = step >= 5000;
    records[half] = std::max(records[half], rig.allocator.bookkeeping_records());
    address_space[half] = std::max(address_space[half], rig.device.address_space_bytes());
  }
  CHECK(rig.device.totals()[Call::kFreeRange].calls > Views::kMaxViews);
  CHECK(records[1] <= records[0] * 1.05);
  CHECK(address_space[1] <= address_space[0] * 1.05);
}

TEST_CASE("more holes than a search would look at are stitched without growth") {
  Rig rig("page_size:8MiB,expandable:False");
  std::vector<Address> blocks(1025);
  for (Address& block : blocks) block = rig.allocator.allocate(8 * MiB, 0);
  for (const Address block : blocks) rig.allocator.free(block);
  rig.allocator.allocate(1025 * 8 * MiB, 0);
  CHECK(rig.reserved() == 1025 * 8 * MiB);
}

TEST_CASE("a cache that grows beside a model's weights is not stitched, while the card has room") {
  constexpr Bytes kLayers = 48, kLastTokens = 1000, kPeakBytes = 8 * GiB + 3000 * MiB;
  for (const Bytes card_bytes : {kUnlimited, kPeakBytes + 80 * MiB}) {
    Rig rig("page_size:4MiB", card_bytes);
    rig.allocator.allocate(8 * GiB, 0);
    std::vector<Address> cache(kLayers);
    std::uint64_t early_steps = 0;
    for (Bytes tokens = 100; tokens <= kLastTokens; ++tokens) {
      for (Address& layer : cache)
        rig.allocator.free(std::exchange(layer, rig.allocator.allocate(tokens * MiB / 16, 0)));
      rig.device.finish_all();
      if (tokens == 200) early_steps = rig.allocator.statistics().search_steps;
    }
    CHECK((rig.allocator.statistics().search_steps == early_steps) == (card_bytes == kUnlimited));
    CHECK(rig.reserved() < kPeakBytes * 1.03);
  }
}

TEST_CASE("batches that grow longer in every step are still stitched, and waste little") {
  Rig rig("page_size:4MiB");
  rig.allocator.allocate(8 * GiB, 0);
  for (Bytes size = 20 * MiB; size < 60 * MiB; size += MiB) {
    std::vector<Address> kept;
    for (int i = 0; i < 200; ++i) rig.allocator.free(rig.allocator.allocate(2 * MiB, 0));
    for (Bytes times : {1, 4, 2}) kept.push_back(rig.allocator.allocate(times * size, 0));
    rig.allocator.free(kept[0]);
    kept[0] = rig.allocator.allocate(8 * size, 0);
    for (const Address block : kept) rig.allocator.free(block);
  }
  CHECK(rig.reserved() < rig.allocator.statistics().all.requested_bytes.peak + 16 * MiB);
}

TEST_CASE("where a growing cache is stitched, the search costs less for each page it places") {
  Rig rig("page_size:4MiB");
  std::vector<Address> cache(32);
  std::vector<std::uint64_t> steps;
  for (Bytes tokens = 128; tokens <= 2048; ++tokens) {
    for (Address& layer : cache)
      rig.allocator.free(std::exchange(layer, rig.allocator.allocate(tokens * MiB / 16, 0)));
    rig.device.finish_all();
    if (tokens % 512 == 0) steps.push_back(rig.allocator.statistics().search_steps);
  }
  // Blocks have 2.3 times as many pages in the last quarter as in the second.
  CHECK(steps[3] - steps[2] < 1.5 * (steps[1] - steps[0]));
  CHECK(steps[3] - steps[2] < 512 * cache.size() * Views::kMaxViews / 2);
}

TEST_CASE("a job that flushes in every step gets few pages and no views, while the card has room") {
  const auto maps_in_a_late_step = [](Bytes card_bytes) {
    Rig rig("", card_bytes);
    std::uint64_t maps = 0;
    for (int step = 0; step < 8; ++step) {
      maps = rig.device.totals()[Call::kMap].calls;
      Address held = 0;
      for (Bytes size = 100; size <= 200; size += 50) {
        rig.allocator.free(std::exchange(held, rig.allocator.allocate(size * MiB, 0)));
      }
      rig.allocator.free(held);
      rig.allocator.empty_cache();
      REQUIRE(rig.reserved() == 0);
    }
    return rig.device.totals()[Call::kMap].calls - maps;
  };
  CHECK(maps_in_a_late_step(4 * GiB) < 350 / 20);  // Expandable segments map pages of 20 MiB.
  CHECK(maps_in_a_late_step(368 * MiB) > 350 / 16);
}

TEST_CASE("a request that cannot fit does not take the card on its way to failing") {
  for (const char* config : {"backend:vmm", "backend:vmm,expandable:False", "backend:async"}) {
    SimulatedDevice device(8 * GiB);
    Allocator allocator(device, parse_config(config));
    CHECK_THROWS_AS(allocator.allocate(9 * GiB, 0), OutOfMemory);
    CHECK(device.totals()[Call::kCreatePage].calls == 0);
    CHECK(device.totals()[Call::kPoolAllocate].calls == 0);
  }
}

TEST_CASE("the device's granularity is used, or refused by name") {
  for (const Bytes granularity : {64 * KiB, 8 * MiB}) {
    Rig rig("min_page_size:2MiB", 256 * MiB, {granularity});
    Workload workload(rig.device, rig.allocator, 6, {40 * MiB, 24, 10});
    workload.run(1500);
    CHECK(workload.scattered_blocks > 0);
    workload.finish();
  }
  CHECK_THROWS_WITH_AS(Rig("page_size:4MiB", kUnlimited, {8 * MiB}),
                       doctest::Contains("multiples of 8MiB"), Unsupported);
}

TEST_CASE("the simulated device rejects what a GPU would let corrupt data") {
  SimulatedDevice device;
  const Address base = device.reserve_range(2 * MiB);
  device.map(base, 2 * MiB, device.create_page(2 * MiB));
  CHECK_THROWS_WITH(device.launch(base, 1, 0), doctest::Contains("without access"));
  device.set_access(base, 2 * MiB);
  device.launch(base, MiB, 0);
  CHECK_THROWS_WITH(device.launch(base, 1, 1), doctest::Contains("without a wait"));
  CHECK_THROWS_WITH(device.unmap(base, 2 * MiB), doctest::Contains("running kernel"));
  device.destroy_stream(1);
  CHECK_THROWS_WITH(device.record_event(1), doctest::Contains("destroyed stream"));
  device.set_receiving(true);
  CHECK_THROWS_WITH(device.synchronize(), doctest::Contains("early receive"));
}
