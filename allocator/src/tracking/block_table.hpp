// The live blocks, by address.
#pragma once

#include <vector>

#include "backends/backend.hpp"

namespace autotune {

struct LiveBlock {
  Block block;
  Bytes bytes = 0;
  Stream stream = 0;
  Backend* backend = nullptr;
};

// Open addressing with linear probing, at most an eighth full. It is on the path of every request,
// where std::unordered_map would cost as much as all the rest. Address 0 marks an empty slot.
class BlockTable {
 public:
  std::size_t size() const { return size_; }

  void insert(const LiveBlock& live) {
    if (8 * ++size_ > mask_) enlarge();
    slots_[slot_of(live.block.address)] = live;
  }

  // The pointer lasts until the table changes.
  const LiveBlock* find(Address address) const {
    const LiveBlock& slot = slots_[slot_of(address)];
    return slot.block.address == 0 ? nullptr : &slot;
  }

  void erase(const LiveBlock* live) {
    auto empty = static_cast<std::size_t>(live - slots_.data());
    for (std::size_t at = (empty + 1) & mask_; slots_[at].block.address != 0;
         at = (at + 1) & mask_) {
      // An entry moves back unless that would put it before its home.
      if (((at - home_of(slots_[at].block.address)) & mask_) >= ((at - empty) & mask_)) {
        slots_[empty] = slots_[at];
        empty = at;
      }
    }
    slots_[empty].block.address = 0;
    --size_;
  }

 private:
  std::size_t home_of(Address address) const {
    return ((address >> 9) * 0x9E3779B97F4A7C15 >> 36) & mask_;
  }

  std::size_t slot_of(Address address) const {
    std::size_t at = home_of(address);
    while (slots_[at].block.address != address && slots_[at].block.address != 0) {
      at = (at + 1) & mask_;
    }
    return at;
  }

  [[gnu::noinline]] void enlarge() {
    std::vector<LiveBlock> old(2 * slots_.size());
    old.swap(slots_);
    mask_ = slots_.size() - 1;
    for (const LiveBlock& live : old) {
      if (live.block.address != 0) slots_[slot_of(live.block.address)] = live;
    }
  }

  std::size_t mask_ = 1023;
  std::vector<LiveBlock> slots_{mask_ + 1};
  std::size_t size_ = 0;
};

}  // namespace autotune
