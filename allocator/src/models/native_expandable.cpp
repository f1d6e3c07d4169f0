// Expandable segments: each pool grows by mapping pages into one long address range.
#include <algorithm>

#include "models/native.hpp"

namespace autotune::native {
namespace {

constexpr Bytes kLargestCardBytes = 16384 * GiB;  // Stands in for an unlimited one.

bool run_reaches(const Block* block, Bytes bytes) {
  Bytes total = 0;
  for (; total < bytes && block && !block->allocated; block = block->next) total += block->bytes;
  return total >= bytes;
}

}  // namespace

Bytes Model::page_bytes(const Pool& pool) const {
  return pool.small ? kGranularity : options_.large_segment_bytes;
}

Bytes Model::range_bytes() const { return std::min(card_bytes_, kLargestCardBytes) / 8 * 9; }

Block* Model::new_range(Pool& pool) {
  const Bytes bytes = round_up(range_bytes() + 1, page_bytes(pool));
  Block* block = blocks_.new_segment(pool, device_.reserve_range(bytes), bytes);
  block->mapped = false;
  return block;
}

// The start of the lowest run of free and unmapped blocks that is long enough.
Block* Model::find_room(Pool& pool, Bytes bytes) {
  for (Block* block : pool.unmapped) {
    if (block->previous && !block->previous->allocated) block = block->previous;
    if (run_reaches(block, bytes)) {
      Blocks::unindex(block);
      return block;
    }
  }
  return new_range(pool);
}

Block* Model::expand(Pool& pool, Bytes bytes) {
  if (bytes > card_bytes_) return nullptr;
  Block* block = find_room(pool, bytes);
  if (!block->mapped) block = map_front(block, bytes);
  while (block && block->bytes < bytes) {
    Block* gap = block->next;
    const Bytes shortfall = bytes - block->bytes;
    cache(block);
    Blocks::unindex(gap);
    block = map_front(gap, shortfall);
  }
  return block;
}

// Maps pages for the first `bytes` of an unmapped block, or for all of a shorter one. Returns the
// free block that they end up in, or null if the card is full.
Block* Model::map_front(Block* block, Bytes bytes) {
  const Bytes page = page_bytes(*block->pool);
  bytes = std::min(round_up(bytes, page), block->bytes);
  if (bytes > card_bytes_ - reserved_bytes_) {
    Blocks::index(block);
    return nullptr;
  }
  for (Address address = block->address; address < block->address + bytes; address += page) {
    device_.map(address, page, pages_[address] = device_.create_page(page));
  }
  device_.set_access(block->address, bytes);
  add_reserved(bytes);
  if (bytes < block->bytes) {
    Block* rest = block;
    block = blocks_.cut_front(rest, bytes);
    Blocks::index(rest);
  }
  block->mapped = true;
  blocks_.merge_neighbours(block);
  return block;
}

void Model::unmap_whole_pages(Block* block) {
  const Bytes page = page_bytes(*block->pool);
  const Address base = block->device_address;
  const Address begin = base + round_up(block->address - base, page);
  const Address end = base + (block->address + block->bytes - base) / page * page;
  if (begin >= end) return Blocks::index(block);

  device_.synchronize();
  for (Address address = begin; address < end; address += page) {
    device_.unmap(address, page);
    device_.release_page(pages_.extract(address).mapped(), page);
  }
  reserved_bytes_ -= end - begin;
  if (block->address < begin) cache(blocks_.cut_front(block, begin - block->address));
  if (block->bytes > end - begin) {
    Block* rest = block;
    block = blocks_.cut_front(rest, end - begin);
    cache(rest);
  }
  block->mapped = false;
  blocks_.merge_neighbours(block);
  Blocks::index(block);
}

}  // namespace autotune::native
