// A model of torch's caching allocator. It makes the driver calls that torch would make, so that
// replay prices them like those of the bundled backends.
#pragma once

#include <map>
#include <unordered_map>

#include "autotune_replay.h"
#include "device/device.hpp"
#include "models/native_blocks.hpp"
#include "traces/trace.hpp"

namespace autotune::native {

class Model {
 public:
  Model(Device& device, const at_native_options& options);

  // Takes over the segments that the trace began with, and returns its inherited blocks. A block
  // is null if it has no place in them; all are if these options cannot have made the segments.
  std::vector<Block*> start_from(const Trace& trace);

  // `bytes` is at least 1. Throws OutOfMemory.
  Block* allocate(Bytes bytes, Stream stream);
  void free(Block* block);
  void empty_cache();

  Bytes allocated_bytes() const { return allocated_bytes_; }
  Bytes peak_reserved_bytes() const { return peak_reserved_bytes_; }
  std::uint64_t retries() const { return retries_; }

 private:
  static constexpr Bytes kMinBlockBytes = 512;
  static constexpr Bytes kLargestSmallBytes = 1 * MiB;

  // native.cpp: the cache.
  Pool& pool_for(Stream stream, bool small);
  Bytes round_request(Bytes bytes) const;
  Block* take_cached(Pool& pool, Bytes bytes);
  Block* obtain(Pool& pool, Bytes bytes);
  Block* grow(Pool& pool, Bytes bytes);
  Block* hand_out(Block* block, Bytes bytes);
  bool worth_splitting(const Pool& pool, Bytes bytes, Bytes rest_bytes) const;
  void cache(Block* block);
  void add_reserved(Bytes bytes);
  void release_segment(Block* block);
  bool release_oversize(Pool& pool, Bytes bytes);
  void collect_garbage();

  // native_expandable.cpp. Blocks go in and out unindexed.
  Bytes page_bytes(const Pool& pool) const;
  Block* new_range(Pool& pool);
  Block* find_room(Pool& pool, Bytes bytes);
  Block* expand(Pool& pool, Bytes bytes);
  Block* map_front(Block* block, Bytes bytes);
  void unmap_whole_pages(Block* block);
  Bytes range_bytes() const;

  // native_start.cpp.
  bool could_have_made(const std::vector<StartSegment>& segments) const;
  Block* adopt_segment(const StartSegment& segment, Address lowest_address);
  Block* adopt_block(Block*& rest, Bytes gap_bytes, Bytes bytes, Bytes room_bytes);

  Device& device_;
  const at_native_options options_;
  const Bytes card_bytes_;
  Blocks blocks_;
  std::map<std::pair<Stream, bool>, Pool> pools_;
  std::unordered_map<Address, PageHandle> pages_;
  Bytes allocated_bytes_ = 0;
  Bytes reserved_bytes_ = 0;
  Bytes peak_reserved_bytes_ = 0;
  std::uint64_t large_lookups_ = 0;  // The clock by which free blocks age.
  std::uint64_t retries_ = 0;
};

}  // namespace autotune::native
