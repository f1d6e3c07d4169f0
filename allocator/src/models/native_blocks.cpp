#include "models/native_blocks.hpp"

#include <tuple>

namespace autotune::native {

bool BySize::operator()(const Block* a, const Block* b) const {
  if (a->bytes != b->bytes) return a->bytes < b->bytes;
  if (rule == TieRule::kOldestBlock) return a->serial < b->serial;
  if (rule == TieRule::kOldestSegment && a->segment_serial != b->segment_serial) {
    return a->segment_serial < b->segment_serial;
  }
  return std::tie(a->address, a->serial) < std::tie(b->address, b->serial);
}

Block* Blocks::create(const Block& fields) {
  if (spare_.empty()) spare_.push_back(&storage_.emplace_back());
  Block* block = spare_.back();
  spare_.pop_back();
  *block = fields;
  block->serial = ++serial_;
  return block;
}

Block* Blocks::new_segment(Pool& pool, Address address, Bytes bytes) {
  Block* block = create({address, bytes, &pool});
  block->device_address = address;
  block->segment_serial = block->serial;
  return block;
}

Block* Blocks::cut_front(Block* block, Bytes bytes) {
  Block* front = create(*block);
  front->bytes = bytes;
  front->next = block;
  if (front->previous) front->previous->next = front;
  block->previous = front;
  block->address += bytes;
  block->bytes -= bytes;
  return front;
}

void Blocks::merge_neighbours(Block* block) {
  const auto swallow = [&](Block* other) {
    if (!other || other->allocated || other->mapped != block->mapped) return false;
    unindex(other);
    block->bytes += other->bytes;
    drop(other);
    return true;
  };
  if (Block* previous = block->previous; swallow(previous)) {
    block->address = previous->address;
    block->previous = previous->previous;
    if (block->previous) block->previous->next = block;
  }
  if (Block* next = block->next; swallow(next)) {
    block->next = next->next;
    if (block->next) block->next->previous = block;
  }
}

void Blocks::index(Block* block) {
  if (block->mapped) {
    block->pool->free.insert(block);
  } else {
    block->pool->unmapped.insert(block);
  }
}

void Blocks::unindex(Block* block) {
  if (block->mapped) {
    block->pool->free.erase(block);
  } else {
    block->pool->unmapped.erase(block);
  }
}

}  // namespace autotune::native
