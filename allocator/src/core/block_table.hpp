// The live blocks, by address.
#pragma once

#include <utility>
#include <vector>

#include "backends/backend.hpp"

namespace autotune {

struct LiveBlock {
  Block block;
  Bytes bytes = 0;
  Stream stream = 0;
};

// A chained hash table, at most a quarter full. It is on the path of every request, where
// std::unordered_map would cost as much as all the rest. Buckets take four bytes, and the record
// freed last is used next, so both stay in the processor's cache.
class BlockTable {
 public:
  std::size_t size() const { return size_; }

  void insert(const LiveBlock& live) {
    if (spare_ == kNone) enlarge();
    const Index index = std::exchange(spare_, records_[spare_].next);
    records_[index].live = live;
    link(index);
    ++size_;
  }

  // The pointer lasts until the next insertion.
  const LiveBlock* find(Address address) {
    const Index index = link_to(address);
    return index == kNone ? nullptr : &records_[index].live;
  }

  // As `find`, but the block also leaves the table.
  const LiveBlock* extract(Address address) {
    Index& link = link_to(address);
    if (link == kNone) return nullptr;
    Record& record = records_[link];
    const Index index = std::exchange(link, record.next);
    record.next = std::exchange(spare_, index);
    --size_;
    return &record.live;
  }

  template <typename Visit>
  void each(Visit visit) const {
    for (Index index : buckets_) {
      for (; index != kNone; index = records_[index].next) visit(records_[index].live);
    }
  }

 private:
  using Index = std::uint32_t;
  static constexpr Index kNone = 0;

  struct Record {
    LiveBlock live;
    Index next = kNone;  // In the same bucket, or among the spare records.
  };

  Index& bucket_of(Address address) {
    return buckets_[((address >> 9) * 0x9E3779B97F4A7C15 >> 36) & mask_];
  }

  Index& link_to(Address address) {
    Index* link = &bucket_of(address);
    while (*link != kNone && records_[*link].live.block.address != address) {
      link = &records_[*link].next;
    }
    return *link;
  }

  void link(Index index) {
    Record& record = records_[index];
    record.next = std::exchange(bucket_of(record.live.block.address), index);
  }

  // Every record is in use.
  [[gnu::noinline]] void enlarge() {
    const auto used = static_cast<Index>(records_.size());
    std::vector<Index> buckets(std::size_t{8} * used);
    records_.resize(std::size_t{2} * used);
    buckets_.swap(buckets);
    mask_ = buckets_.size() - 1;
    for (Index index = 1; index < used; ++index) link(index);
    for (Index index = 2 * used; index-- > used;)
      records_[index].next = std::exchange(spare_, index);
  }

  std::vector<Record> records_{1};
  std::vector<Index> buckets_{kNone};
  std::size_t mask_ = 0;
  Index spare_ = kNone;
  std::size_t size_ = 0;
};

}  // namespace autotune
