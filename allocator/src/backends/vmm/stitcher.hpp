// Blocks that are made of pieces: those in a view, and those on the host.
#pragma once

#include <optional>
#include <vector>

#include "backends/vmm/heap.hpp"
#include "backends/vmm/views.hpp"

namespace autotune {

// Which ends of what is gathered may lie inside a page.
struct RaggedEnds {
  bool front = true, back = true;
};

class Stitcher {
 public:
  // Its tokens have this bit. The others are the ids of spans.
  static constexpr std::uint64_t kTokenBit = std::uint64_t{1} << 63;

  Stitcher(Device& device, const Events& events, Heap& heap)
      : views(device, heap), events_(events), heap_(heap) {}

  // A block in a kept view, or none.
  Block reuse_view(Bytes size, Stream stream);
  // The same for a block with `card_bytes` on the card, and the rest on the host.
  Block reuse_spilled_view(Bytes card_bytes, Bytes size, Stream stream);
  // Up to `size` bytes of the owner's largest holes.
  Gathered gather(Owner owner, Bytes size, RaggedEnds ends = {});
  // A block over these pieces, in a new view unless there is only one.
  Block stitch(Gathered gathered, Stream stream);
  void free(Block block, Bytes size, Stream stream);

  // In the order of the block's bytes.
  std::vector<Extent> pieces_of(Block block) const;
  Bytes host_bytes_of(Block block) const { return blocks_[block.token ^ kTokenBit].host_bytes; }
  // The pieces of all live blocks.
  std::vector<Extent> all_pieces() const;
  Bytes spilled_bytes() const { return spilled_bytes_; }
  std::uint64_t search_steps() const { return search_steps_ + views.search_steps(); }
  std::size_t records() const { return views.records() + blocks_.size(); }

  Views views;

 private:
  struct Stitched {
    View* view;
    std::vector<SpanId> spans;
    Bytes host_bytes;
  };

  Block place(const Window& window, Bytes size, Stream stream);
  void tell_of_pieces(at_action action, const Stitched& block) const;

  const Events& events_;
  Heap& heap_;
  std::vector<Stitched> blocks_;
  std::vector<std::size_t> spare_;
  Bytes spilled_bytes_ = 0;
  std::uint64_t search_steps_ = 0;
};

}  // namespace autotune
