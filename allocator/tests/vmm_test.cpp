#include "backends/views.hpp"
#include "workload.hpp"

using namespace autotune;
using namespace autotune::testing;

namespace {

struct Rig {
  explicit Rig(const std::string& knobs, Bytes capacity = kUnlimited)
      : device(capacity), allocator(device, parse_config("backend:vmm," + knobs)) {}

  // Leaves two holes of 32 MiB with a live block between them.
  void fragment() {
    const Address first = allocator.allocate(32 * MiB, 0);
    allocator.allocate(16 * MiB, 0);
    allocator.free(allocator.allocate(32 * MiB, 0));
    allocator.free(first);
  }

  // Activations that grow with `tokens`, freed in an order that fragments.
  void train_step(Bytes tokens, std::mt19937_64& random) {
    std::vector<Address> kept;
    for (int layer = 0; layer < 6; ++layer) {
      const Address scratch = allocator.allocate(tokens * (5000 + random() % 3000), 0);
      kept.push_back(allocator.allocate(tokens * (1000 + random() % 9000), 0));
      kept.push_back(allocator.allocate(tokens * 16, 0));
      allocator.free(scratch);
    }
    for (const Address block : kept) {
      allocator.free(block);
      allocator.free(allocator.allocate(tokens * (9000 + random() % 20000), 0));
    }
  }

  Bytes reserved() { return allocator.statistics().reserved_bytes.current; }
  std::uint64_t calls() const { return device.totals().all_calls(); }

  SimulatedDevice device;
  Allocator allocator;
};

}  // namespace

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

TEST_CASE("free pages pass to another stream behind an event, without a host wait") {
  Rig shared("share_streams:True"), apart("share_streams:False");
  for (Rig* rig : {&shared, &apart}) {
    for (const Stream stream : {0, 1}) {
      const Address block = rig->allocator.allocate(32 * MiB, stream);
      rig->device.launch(block, 32 * MiB, stream);
      rig->allocator.free(block);
    }
    CHECK(rig->device.totals()[Call::kSynchronize].calls == 0);
  }
  CHECK(shared.reserved() == 32 * MiB);
  CHECK(shared.device.totals()[Call::kWaitEvent].calls == 1);
  CHECK(apart.reserved() == 64 * MiB);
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
    const int half = step >= 5000;
    records[half] = std::max(records[half], rig.allocator.bookkeeping_records());
    address_space[half] = std::max(address_space[half], rig.device.address_space_bytes());
  }
  CHECK(rig.device.totals()[Call::kFreeRange].calls > Views::kMaxViews);
  CHECK(records[1] <= records[0] * 1.05);
  CHECK(address_space[1] <= address_space[0] * 1.05);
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
}
