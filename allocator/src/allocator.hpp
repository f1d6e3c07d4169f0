// The allocator of one device. It wraps a backend with locking, statistics, memory limits,
// frees that wait for other streams, and graph pools.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "autotune.h"
#include "backends/backend.hpp"
#include "config/config.hpp"
#include "device/device.hpp"
#include "tracking/block_table.hpp"
#include "tracking/pending_frees.hpp"

namespace autotune {

using GraphPoolId = std::pair<std::uint64_t, std::uint64_t>;

// Safe from any thread. After any exception it is whole, and every live block is untouched.
class Allocator {
 public:
  Allocator(Device& device, const Config& config);
  // Gives back all memory that holds no live block.
  ~Allocator();

  // Zero bytes give address 0. Throws OutOfMemory only when nothing more can be reclaimed.
  Address allocate(Bytes bytes, Stream stream);
  void free(Address address);
  bool owns(Address address);
  // Once freed, the block is not reused until the work queued on `stream` by then is done.
  void record_stream(Address address, Stream stream);
  void empty_cache();

  void set_memory_fraction(double fraction);
  void add_peer(int ordinal);

  // Until `end_capture`, requests on streams that pass `filter` come from a private pool, whose
  // addresses stay mapped until each `begin_capture` has had its `release_pool`.
  void begin_capture(GraphPoolId pool, std::function<bool(Stream)> filter);
  void end_capture(GraphPoolId pool);
  void release_pool(GraphPoolId pool);

  at_statistics statistics();
  void reset_peaks();
  void reset_totals();
  Bytes largest_cached_bytes();
  std::size_t bookkeeping_records();

 private:
  struct GraphPool {
    std::unique_ptr<Backend> backend;
    int holders = 0;
  };
  struct Capture {
    GraphPoolId pool;
    Backend* backend;
    std::function<bool(Stream)> filter;
  };

  // What is rare stays out of line, which keeps `allocate` and `free` short.
  [[gnu::noinline]] Backend& backend_for(Stream stream);
  [[gnu::noinline]] Block obtain(Backend& backend, Bytes bytes, Stream stream);
  Block obtain_under_pressure(Backend& backend, Bytes bytes, Stream stream);
  Bytes room_bytes();
  [[noreturn]] void give_up(Bytes bytes);
  [[gnu::noinline]] bool defer(const LiveBlock& live);
  void recycle(const LiveBlock& block);
  [[gnu::noinline]] void collect_pending();
  void release_cache();
  void note_reserved();

  Device& device_;
  const Config config_;
  std::mutex mutex_;
  std::unique_ptr<Backend> backend_;
  BlockTable live_;
  std::map<Address, std::vector<Stream>> other_streams_;
  PendingFrees pending_;
  std::map<GraphPoolId, GraphPool> graph_pools_;
  std::vector<Capture> captures_;
  Bytes limit_bytes_ = kUnlimited;
  Bytes highest_reserved_bytes_ = 0;  // Unlike the peak in the statistics, never reset.
  at_statistics statistics_{};
};

}  // namespace autotune
