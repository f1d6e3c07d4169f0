// An allocation trace in memory: columns that replay walks and Python reads in place.
#pragma once

#include <string>
#include <vector>

#include "common.hpp"

namespace autotune {

// The values are the letters of the file's `op` column.
enum class Op : std::uint8_t {
  kInherit = 'l',  // The block was live when the trace began.
  kAllocate = 'a',
  kDefer = 'd',  // The program freed it, but another stream still uses it.
  kFree = 'f',
  kEmptyCache = 'e',
  kStep = 's',
};

// Memory that torch's allocator held when the trace began.
struct StartSegment {
  Address address;
  Bytes bytes;
  Stream stream;
  bool small;
  bool expandable;
};

struct Trace {
  // One entry a row, in order. Inherited blocks come first.
  std::vector<Op> ops;
  std::vector<std::uint32_t> blocks;  // Whose row it is; 0 for steps and empty_cache.

  // One entry a block, in order of allocation.
  std::vector<Bytes> block_bytes;
  std::vector<std::uint32_t> block_streams;  // Numbered from 0 in order of first use.
  std::vector<std::uint32_t> block_sources;  // A line of `sources`.

  std::vector<double> step_microseconds;  // 0 where the file gives no time.
  std::vector<StartSegment> start_segments;
  std::vector<Address> inherited_addresses;  // Of the first blocks.

  std::string sources = "\n";  // One a line. The first is empty: the source is unknown.
  std::string metadata;        // KEY=VALUE, one a line.
  std::uint64_t events = 0;    // Allocations and frees.
  std::uint32_t streams = 0;
  Bytes peak_requested_bytes = 0;
  std::size_t peak_row = 0;  // The first row after which that much is requested.
};

}  // namespace autotune
