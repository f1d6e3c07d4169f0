// A seeded random program that uses an allocator as torch would, and checks it the naive way.
#pragma once

#include <doctest/doctest.h>

#include <cmath>
#include <map>
#include <random>
#include <string>
#include <vector>

#include "core/allocator.hpp"
#include "device/simulated.hpp"

namespace autotune::testing {

inline const std::vector<std::string> kConfigs = {
    "backend:vmm,page_size:2MiB",
    "backend:vmm,page_size:4MiB,expandable:False",
    "backend:vmm,page_size:4MiB,share_behind_wait:True",
    "backend:vmm,page_size:8MiB,min_page_size:2MiB,headroom:0.05",
    "backend:vmm,page_size:2MiB,stitch_threshold:off,share_streams:False",
    "backend:vmm,page_size:6MiB,stitch_threshold:5MiB,round_cutoff:1MiB,min_block:4KiB",
    "backend:pool,round_cutoff:2MiB,min_block:4KiB",
    "backend:async",
    "backend:managed,round_cutoff:4MiB"};

// These run on a card that is too small for the workload.
inline const std::vector<std::string> kSpillingConfigs = {
    "backend:vmm,page_size:4MiB,spill:1GiB",
    "backend:vmm,page_size:2MiB,expandable:False,share_behind_wait:True,spill:1GiB"};

// Orders later work on `stream` after the work that is queued on `earlier` now.
inline void order_after(Device& device, Stream stream, Stream earlier) {
  wait_and_drop(device, stream, device.record_event(earlier));
}

// The bytes of a block on the host device.
inline void fill(Address address, Bytes bytes, std::uint64_t tag) {
  auto* words = reinterpret_cast<std::uint64_t*>(address);
  for (Bytes i = 0; i < bytes / 8; ++i) words[i] = tag + i;
  for (Bytes i = bytes / 8 * 8; i < bytes; ++i) reinterpret_cast<char*>(address)[i] = char(tag);
}

inline bool intact(Address address, Bytes bytes, std::uint64_t tag) {
  const auto* words = reinterpret_cast<const std::uint64_t*>(address);
  std::uint64_t difference = 0;
  for (Bytes i = 0; i < bytes / 8; ++i) difference |= words[i] ^ (tag + i);
  for (Bytes i = bytes / 8 * 8; i < bytes; ++i) {
    difference |= reinterpret_cast<const char*>(address)[i] != char(tag);
  }
  return difference == 0;
}

class Workload {
 public:
  struct Shape {
    Bytes largest_bytes = 24 * MiB;
    std::size_t most_live = 24;
    int releases_per_thousand = 10;
    bool writes = false;  // Needs the host device.
  };

  Workload(SimulatedDevice& device, Allocator& allocator, unsigned seed, Shape shape)
      : device_(device), allocator_(allocator), random_(seed), shape_(shape) {}

  // A failed call counts as a step that did nothing, as in a job that catches the error.
  void run(int steps) {
    for (int i = 0; i < steps; ++i) {
      try {
        step();
      } catch (const OutOfMemory&) {
        ++out_of_memory;
      } catch (const DriverError&) {
      }
    }
  }

  // Frees everything, and checks that the device has it all back.
  void finish() {
    while (!live_.empty()) free_one();
    allocator_.empty_cache();
    const at_statistics statistics = allocator_.statistics();
    REQUIRE(statistics.all.requested_bytes.current == 0);
    REQUIRE(statistics.all.reserved_bytes.current == 0);
    REQUIRE(statistics.spilled_bytes.current == 0);
    REQUIRE(device_.used_bytes() + device_.host_bytes() == 0);
    REQUIRE(device_.open_handles() == 0);
  }

  int out_of_memory = 0;
  int scattered_blocks = 0;  // Not contiguous in physical memory.

 private:
  struct Live {
    Address address;
    Bytes bytes;
    Stream stream;
    std::uint64_t tag;
    std::vector<std::pair<Bytes, Bytes>> physical;
  };

  std::uint64_t below(std::uint64_t limit) { return random_() % limit; }
  Stream some_stream() { return below(4) == 0 ? 1 + below(2) : 0; }

  void step() {
    const auto dice = static_cast<int>(below(1000));
    if (dice < shape_.releases_per_thousand) return allocator_.empty_cache();
    if (dice > 985) return device_.finish_all();
    if (dice > 940) return device_.finish(below(3));
    if (dice > 890 && !live_.empty()) return use_on_another_stream(live_[below(live_.size())]);
    below(2 * shape_.most_live) > 2 * live_.size() ? allocate_one() : free_one();
  }

  void use_on_another_stream(const Live& live) {
    const Stream other = (live.stream + 1) % 3;
    // The program's own ordering: each use waits for the ones before it.
    order_after(device_, other, live.stream);
    allocator_.record_stream(live.address, other);
    device_.launch(live.address, live.bytes, other);
  }

  void allocate_one() {
    const Bytes bytes = 1 + below(below(3) == 0 ? Bytes{1} << below(21) : shape_.largest_bytes);
    const Stream stream = some_stream();
    const Address address = allocator_.allocate(bytes, stream);
    REQUIRE(address % 512 == 0);
    device_.launch(address, bytes, stream);
    live_.push_back({address, bytes, stream, random_(), device_.physical(address, bytes)});
    const auto& parts = live_.back().physical;
    for (const auto& [begin, end] : parts) {
      const auto above = taken_.lower_bound(end);
      if (above != taken_.begin() && std::prev(above)->second > begin) FAIL("two blocks overlap");
      taken_[begin] = end;
    }
    scattered_blocks += parts.back().second - parts.front().first != bytes;
    if (shape_.writes) fill(address, bytes, live_.back().tag);
  }

  void free_one() {
    if (live_.empty()) return;
    std::swap(live_[below(live_.size())], live_.back());
    const Live live = live_.back();
    live_.pop_back();
    if (device_.physical(live.address, live.bytes) != live.physical) FAIL("a live block moved");
    if (shape_.writes) REQUIRE(intact(live.address, live.bytes, live.tag));
    for (const auto& part : live.physical) taken_.erase(part.first);
    REQUIRE(allocator_.free(live.address) == live.bytes);
  }

  SimulatedDevice& device_;
  Allocator& allocator_;
  std::mt19937_64 random_;
  const Shape shape_;
  std::vector<Live> live_;
  std::map<Bytes, Bytes> taken_;
};

}  // namespace autotune::testing
