// A best-fit arena over physical pages, which stitches scattered holes before it grows.
#pragma once

#include <vector>

#include "backends/vmm/heap.hpp"
#include "backends/vmm/regrowth.hpp"
#include "backends/vmm/rising.hpp"
#include "backends/vmm/stitcher.hpp"
#include "config/config.hpp"

namespace autotune {

// It has the calls of Backend, for sizes that are already rounded.
class Arena {
 public:
  // `range_bytes` is how much address space an expandable arena takes at a time.
  Arena(Device& device, const Events& events, const Config& config, Bytes granule_bytes,
        Bytes range_bytes);

  Block reuse(Bytes size, Stream stream) {
    const SpanId hole = heap_.spans.best_fit(heap_.owner_of(stream), size);
    return hole == kNoSpan ? Block{} : place(hole, size);
  }
  Block obtain(Bytes size, Stream stream, const Effort& effort);
  // Takes what the card has, and the rest from host pages, of which it may add `host_room_bytes`.
  Block spill(Bytes size, Stream stream, const Effort& effort, Bytes host_room_bytes);
  void free(Block block, Bytes size, Stream stream) {
    live_bytes_ -= size;
    if (block.token & Stitcher::kTokenBit) return stitcher_.free(block, size, stream);
    heap_.give(static_cast<SpanId>(block.token), heap_.owner_of(stream));
  }
  void release_cache(Release reason, Room& room);
  void refresh_access();

  // The card's whole free pages, but for those of one stream.
  Bytes idle_bytes(std::optional<Stream> except) const;
  Bytes largest_cached_bytes() const;
  std::vector<Run> runs(bool small) const;
  BlockPages pages_of(Block block) const;

  const Heap& heap() const { return heap_; }
  const Stitcher& stitcher() const { return stitcher_; }

 private:
  Block place(SpanId hole, Bytes size) {
    count(size);
    return {heap_.pages.address(heap_.spans[hole].offset), heap_.spans.take_front(hole, size)};
  }
  void count(Bytes size) {
    live_bytes_ += size;
    ++requests_;
  }
  Block counted(Block block, Bytes size) {
    if (block) count(size);
    return block;
  }

  Bytes reserved_bytes() const { return heap_.pages.held(Memory::kCard).bytes; }
  Block regrow(Bytes size, Stream stream, const Effort& effort);
  Block grow_for_rising(Bytes size, Stream stream, const Effort& effort);
  Block grow_in_one_piece(Bytes size, Stream stream, const Effort& effort, Bytes page_bytes);
  bool borrow(Bytes size, Bytes missing_bytes, Stream stream, bool stitch, const Effort& effort);
  Bytes missing_headroom(Bytes size) const;
  Gathered gather_rest_of_card(Bytes size, Owner owner, Room& room);
  Gathered gather_host(Bytes size, Owner host, bool begins_block, Bytes room_bytes);

  Device& device_;
  const Config config_;
  const Bytes granule_bytes_, unit_bytes_;  // Of growth: under pressure, and otherwise.
  Heap heap_;
  Stitcher stitcher_;
  Regrowth regrowth_;
  RisingSizes rising_;
  Bytes live_bytes_ = 0;
  std::uint64_t requests_ = 0;
};

}  // namespace autotune
