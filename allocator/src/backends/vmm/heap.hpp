// The memory of one arena: its pages, and which stream owns each hole in them.
#pragma once

#include <map>
#include <vector>

#include "backends/vmm/epochs.hpp"
#include "backends/vmm/pages.hpp"
#include "placement/spans.hpp"

namespace autotune {

// How to add pages.
struct Growth {
  Memory memory;
  Bytes unit;         // The growth is a multiple of this.
  Bytes page_bytes;   // The last page may be smaller.
  bool extends_hole;  // A hole that ends where the new pages begin counts towards the growth.
};

struct IdlePage {
  SpanId hole;
  Page page;
};

class Heap {
 public:
  // A heap takes `range_bytes` of address space at a time, or what each growth needs if that is 0.
  Heap(Device& device, const Events& events, Bytes range_bytes);

  // A stream has two owners, so that a hole on the host never passes for one on the card.
  Owner owner_of(Stream stream) {
    if (stream != last_stream_) look_up(stream);
    return last_owner_;
  }
  static Owner owner_in(Memory memory, Owner card_owner) {
    return card_owner + (memory == Memory::kHost);
  }
  // The owners on the card.
  const std::vector<std::pair<Stream, Owner>>& streams() const { return streams_; }

  SpanId give(SpanId used, Owner owner) { return spans.give(used, owner, epochs.now()); }
  // Hands part of a hole to another owner. What lies left of that part keeps the id.
  SpanId transfer(SpanId hole, Extent part, Owner owner) {
    return give(spans.take(hole, part), owner);
  }

  // Adds at least `bytes` and at most `room_bytes`, and returns the hole that holds them.
  SpanId grow(Owner owner, Bytes bytes, const Growth& growth, Bytes room_bytes);

  // A page whose free bytes have several owners is idle to none of them.
  bool has_split_pages() const;
  // Gives such bytes one owner. The device must be idle.
  void join_split_pages();
  // Within each hole, from left to right.
  std::vector<IdlePage> idle_pages(Owner owner) const;
  // No view may map these pages, and the device must be idle.
  void release(std::vector<IdlePage> idle);

  Spans spans;
  Pages pages;
  Epochs epochs;

 private:
  void look_up(Stream stream);
  bool splits_page(SpanId hole) const;
  std::vector<SpanId> all_holes() const;

  Device& device_;
  const Bytes range_bytes_;
  std::vector<std::pair<Stream, Owner>> streams_;
  // Who grows in each range. Pages of two owners in turn would each end in a hole of no use.
  std::map<std::size_t, Owner> growers_;
  Stream last_stream_ = 0;
  Owner last_owner_ = 0;
};

}  // namespace autotune
