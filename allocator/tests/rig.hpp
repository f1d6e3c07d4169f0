// A `vmm` allocator on a simulated device.
#pragma once

#include "workload.hpp"

namespace autotune::testing {

struct Rig {
  explicit Rig(const std::string& knobs, Bytes capacity = kUnlimited, Traits traits = {})
      : device(capacity, traits), allocator(device, parse_config("backend:vmm," + knobs)) {}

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

  // A block that a kernel on its stream is using.
  Address in_use(Bytes bytes, Stream stream) {
    const Address block = allocator.allocate(bytes, stream);
    device.launch(block, bytes, stream);
    return block;
  }

  Bytes reserved() { return allocator.statistics().all.reserved_bytes.current; }
  std::uint64_t calls() const { return device.totals().all_calls(); }

  SimulatedDevice device;
  Allocator allocator;
};

}  // namespace autotune::testing
