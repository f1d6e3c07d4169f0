#include "workload.hpp"

using namespace autotune;

TEST_CASE("captured addresses stay private and mapped until their pool is released") {
  for (const char* text : {"backend:vmm", "backend:pool"}) {
    CAPTURE(text);
    SimulatedDevice device;
    Allocator allocator(device, parse_config(text));
    const Address shared = allocator.allocate(8 * MiB, 0);
    allocator.record_stream(shared, 2);

    allocator.begin_capture({1, 0}, [](Stream stream) { return stream == 1; });
    device.set_capturing(true);
    const Address captured = allocator.allocate(32 * MiB, 1);
    allocator.free(captured);
    CHECK(allocator.allocate(32 * MiB, 1) == captured);
    allocator.free(captured);
    allocator.free(shared);
    allocator.free(allocator.allocate(32 * MiB, 0));
    allocator.empty_cache();
    device.set_capturing(false);
    allocator.end_capture({1, 0});

    allocator.empty_cache();
    CHECK(device.used_bytes() == 32 * MiB);
    const Address later = allocator.allocate(32 * MiB, 1);
    CHECK(device.physical(later, 32 * MiB) != device.physical(captured, 32 * MiB));
    allocator.free(later);
    allocator.release_pool({1, 0});
    allocator.empty_cache();
    CHECK(device.open_handles() == 0);
  }
}

TEST_CASE("a block outlives its graph") {
  SimulatedDevice device;
  Allocator allocator(device, parse_config("backend:vmm"));
  allocator.begin_capture({1, 0}, [](Stream) { return true; });
  const Address output = allocator.allocate(32 * MiB, 1);
  allocator.end_capture({1, 0});
  allocator.release_pool({1, 0});
  allocator.empty_cache();
  CHECK_NOTHROW(device.launch(output, 32 * MiB, 1));
  allocator.free(output);
  allocator.empty_cache();
  CHECK(device.open_handles() == 0);
}

TEST_CASE("backends that cannot serve a capture say so") {
  for (const char* text : {"backend:async", "backend:managed"}) {
    SimulatedDevice device;
    Allocator allocator(device, parse_config(text));
    CHECK_THROWS_AS(allocator.begin_capture({1, 0}, [](Stream) { return true; }), Unsupported);
  }
}
