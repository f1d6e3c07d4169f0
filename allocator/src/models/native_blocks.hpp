// The bookkeeping of the model of torch's allocator: blocks in address order within their
// segments, and the free ones indexed by size. No device and no policy.
#pragma once

#include <deque>
#include <set>
#include <vector>

#include "common.hpp"

namespace autotune::native {

struct Pool;

struct Block {
  Address address = 0;
  Bytes bytes = 0;
  Pool* pool = nullptr;
  Block* previous = nullptr;
  Block* next = nullptr;
  Address device_address = 0;  // Of its segment. A snapshot's blocks keep their recorded addresses.
  std::uint64_t serial = 0;
  std::uint64_t segment_serial = 0;
  std::uint64_t freed_at_lookup = 0;
  bool allocated = false;
  bool mapped = true;

  bool whole_segment() const { return !previous && !next; }
};

// Which of two free blocks of one size is taken.
enum class TieRule { kLowestAddress, kOldestBlock, kOldestSegment };

struct BySize {
  using is_transparent = void;
  bool operator()(const Block* a, const Block* b) const;
  bool operator()(const Block* block, Bytes bytes) const { return block->bytes < bytes; }
  TieRule rule;
};

struct ByAddress {
  bool operator()(const Block* a, const Block* b) const { return a->address < b->address; }
};

// The small or the large blocks of one stream.
struct Pool {
  Pool(bool is_small, TieRule rule) : small(is_small), free(BySize{rule}) {}

  const bool small;
  std::set<Block*, BySize> free;
  std::set<Block*, ByAddress> unmapped;
};

// Owns the blocks. A block passed in must be out of its pool's indexes, and is left out of them.
class Blocks {
 public:
  Block* new_segment(Pool& pool, Address address, Bytes bytes);
  void drop(Block* block) { spare_.push_back(block); }

  // Cuts the first `bytes` off as a new block, and returns it.
  Block* cut_front(Block* block, Bytes bytes);
  // Swallows each neighbour that is free, and mapped or unmapped as the block is.
  void merge_neighbours(Block* block);

  static void index(Block* block);
  static void unindex(Block* block);

 private:
  Block* create(const Block& fields);

  std::deque<Block> storage_;
  std::vector<Block*> spare_;
  std::uint64_t serial_ = 0;
};

}  // namespace autotune::native
