// What every backend promises.
#include <atomic>
#include <thread>

#include "device/host.hpp"
#include "workload.hpp"

using namespace autotune;
using namespace autotune::testing;

namespace {

template <typename Body>
void for_every_backend(Body body) {
  for (const std::string& text : kConfigs) {
    CAPTURE(text);
    body(parse_config(text));
  }
}

// The same, and then the configurations that spill, on a card of `small_card_bytes`.
template <typename Body>
void for_every_backend_and_spill(Bytes small_card_bytes, Body body) {
  for_every_backend([&](const Config& config) { body(config, kUnlimited); });
  for (const std::string& text : kSpillingConfigs) {
    CAPTURE(text);
    body(parse_config(text), small_card_bytes);
  }
}

bool spills_if_it_may(Allocator& allocator, const Config& config) {
  return (allocator.statistics().spilled_requests != 0) == (config.spill != 0);
}

}  // namespace

TEST_CASE("every byte written to a block is still there when it is freed") {
  for_every_backend_and_spill(24 * MiB, [](const Config& config, Bytes card_bytes) {
    HostDevice device(card_bytes);
    Allocator allocator(device, config);
    Workload workload(device, allocator, 1, {9 * MiB, 16, 15, true});
    workload.run(500);
    CHECK(spills_if_it_may(allocator, config));
    if (config.backend == BackendKind::kVmm && config.stitch_threshold == 0) {
      CHECK(device.totals()[Call::kMap].calls > device.totals()[Call::kCreatePage].calls);
      CHECK(device.totals()[Call::kReleasePage].calls > 0);
      CHECK(workload.scattered_blocks > 0);
    }
    workload.finish();
  });
}

TEST_CASE("blocks never overlap, and never pass between streams without a wait") {
  for_every_backend_and_spill(256 * MiB, [](const Config& config, Bytes card_bytes) {
    for (unsigned seed = 0; seed < 4; ++seed) {
      SimulatedDevice device(card_bytes);
      Allocator allocator(device, config);
      Workload workload(device, allocator, seed, {40 * MiB, 40, static_cast<int>(seed * seed)});
      workload.run(seed == 0 ? 20000 : 4000);
      CHECK(workload.out_of_memory == 0);
      CHECK(spills_if_it_may(allocator, config));
      workload.finish();
    }
  });
}

TEST_CASE("a full card and a memory fraction are honoured, and the job goes on") {
  for_every_backend([](const Config& config) {
    for (const double fraction : {1.0, 0.75}) {
      SimulatedDevice device(192 * MiB);
      Allocator allocator(device, config);
      allocator.set_memory_fraction(fraction);
      Workload workload(device, allocator, 2, {40 * MiB, 24, 0});
      workload.run(3000);
      CHECK(workload.out_of_memory > 0);
      CHECK(allocator.statistics().all.reserved_bytes.peak <= 192 * MiB * fraction);
      workload.finish();
    }
  });
}

TEST_CASE("a failure at each driver call in turn leaves the allocator whole") {
  for_every_backend_and_spill(24 * MiB, [](const Config& config, Bytes card_bytes) {
    std::uint64_t nth = 1;
    for (bool failed = true; failed; ++nth) {
      CAPTURE(nth);
      SimulatedDevice device(card_bytes);
      Allocator allocator(device, config);
      Workload workload(device, allocator, 3, {14 * MiB, 12, 30});
      device.fail_call(nth);
      workload.run(150);
      failed = !device.failure_pending();
      device.fail_call(0);
      workload.run(40);
      REQUIRE(spills_if_it_may(allocator, config));
      workload.finish();
    }
    CHECK(nth > 50);
  });
}

TEST_CASE("threads share one allocator") {
  for_every_backend_and_spill(4 * MiB, [](const Config& config, Bytes card_bytes) {
    HostDevice device(card_bytes);
    Allocator allocator(device, config);
    allocator.set_neighbour([] { std::this_thread::yield(); });
    std::atomic<int> damaged{0};
    const auto work = [&](Stream stream) {
      std::mt19937_64 random(stream);
      std::vector<std::pair<Address, Bytes>> held(6);
      for (int i = 0; i < 306; ++i) {
        auto& [address, bytes] = held[i % held.size()];
        if (address != 0) damaged += !intact(address, std::min(bytes, 4 * KiB), address + bytes);
        allocator.free(address);
        bytes = i < 300 ? 1 + random() % (Bytes{64} << random() % 18) : 0;
        address = allocator.allocate(bytes, stream % 2);
        fill(address, std::min(bytes, 4 * KiB), address + bytes);
        if (i % 7 == 0) allocator.record_stream(address, 2);
        if (i % 97 == 0) allocator.empty_cache();
        allocator.statistics();
      }
    };
    std::vector<std::thread> threads;
    for (Stream stream = 0; stream < 4; ++stream) threads.emplace_back(work, stream);
    for (std::thread& thread : threads) thread.join();
    allocator.empty_cache();
    CHECK(damaged == 0);
    CHECK(spills_if_it_may(allocator, config));
    CHECK(device.open_handles() == 0);
  });
}

TEST_CASE("a block that another stream uses is held until that stream is done") {
  for_every_backend([](const Config& config) {
    SimulatedDevice device;
    Allocator allocator(device, config);
    const Address block = allocator.allocate(4 * MiB, 0);
    device.launch(block, 4 * MiB, 7);
    allocator.record_stream(block, 7);
    allocator.free(block);
    allocator.free(allocator.allocate(1, 0));
    CHECK(allocator.statistics().all.requested_bytes.current == 4 * MiB);
    device.finish(7);
    allocator.free(allocator.allocate(1, 0));
    CHECK(allocator.statistics().all.requested_bytes.current == 0);
  });
}

TEST_CASE("under pressure, pending frees are waited for") {
  for_every_backend([](const Config& config) {
    SimulatedDevice device(64 * MiB);
    Allocator allocator(device, config);
    const Address block = allocator.allocate(48 * MiB, 0);
    device.launch(block, 48 * MiB, 7);
    allocator.record_stream(block, 7);
    allocator.free(block);
    CHECK_NOTHROW(allocator.free(allocator.allocate(48 * MiB, 0)));
  });
}

TEST_CASE("the reserve is left free") {
  for_every_backend([](Config config) {
    config.reserve = 0.25;
    SimulatedDevice device(128 * MiB);
    Allocator allocator(device, config);
    allocator.free(allocator.allocate(60 * MiB, 0));
    allocator.free(allocator.allocate(88 * MiB, 0));
    CHECK_THROWS_AS(allocator.allocate(100 * MiB, 0), OutOfMemory);
    CHECK(allocator.statistics().all.reserved_bytes.peak <= 96 * MiB);
  });
}

TEST_CASE("odd requests") {
  for_every_backend([](const Config& config) {
    SimulatedDevice device(GiB);
    Allocator allocator(device, config);
    CHECK(allocator.allocate(0, 0) == 0);
    CHECK_THROWS_AS(allocator.allocate(kUnlimited, 0), OutOfMemory);
    CHECK(allocator.free(4096) == 0);
    CHECK_THROWS_WITH(allocator.allocate(2 * GiB, 0),
                      doctest::Contains("CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has "
                                        "a total capacity of 1.00 GiB of which 1.00 GiB is free."));
  });
}

TEST_CASE("each of two devices opens all its memory to the other") {
  for_every_backend([](const Config& config) {
    SimulatedDevice devices[2];
    Allocator allocators[2] = {{devices[0], config}, {devices[1], config}};
    Workload workloads[2] = {{devices[0], allocators[0], 4, {}},
                             {devices[1], allocators[1], 5, {}}};
    for (int i = 0; i < 2; ++i) workloads[i].run(500);
    for (int i = 0; i < 2; ++i) allocators[i].add_peer(1 - i);
    for (int i = 0; i < 2; ++i) {
      workloads[i].run(500);
      workloads[i].finish();
    }
  });
}
