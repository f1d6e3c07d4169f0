// A best-fit arena over physical pages, which stitches scattered holes before it grows.
#pragma once

#include <vector>

#include "backends/backend.hpp"
#include "backends/page_store.hpp"
#include "backends/views.hpp"
#include "config/config.hpp"
#include "placement/spans.hpp"

namespace autotune {

class Arena {
 public:
  // `range_bytes` is how much address space an expandable arena takes at a time.
  Arena(Device& device, const Config& config, Bytes range_bytes);

  // The calls of Backend, for sizes that are already rounded.
  Block reuse(Bytes size, Stream stream) {
    const Owner owner = owner_of(stream);
    const SpanId hole = spans_.best_fit(owner, size);
    return hole == kNoSpan ? Block{} : place(hole, size);
  }
  Block obtain(Bytes size, Stream stream, const Effort& effort);
  void free(Block block, Bytes size, Stream stream) {
    live_bytes_ -= size;
    if (block.token & kStitched) return free_stitched(block.token ^ kStitched, owner_of(stream));
    spans_.give(static_cast<SpanId>(block.token), owner_of(stream));
  }
  // The device must be idle.
  void release_cache();
  void refresh_access();

  Bytes reserved_bytes() const { return pages_.reserved_bytes(); }
  Bytes largest_cached_bytes() const;
  std::size_t records() const;

 private:
  static constexpr std::uint64_t kStitched = std::uint64_t{1} << 63;

  struct StitchedBlock {
    View* view;
    std::vector<SpanId> spans;
  };

  Owner owner_of(Stream stream) {
    if (stream != last_stream_) look_up(stream);
    return last_owner_;
  }
  void look_up(Stream stream);

  Block place(SpanId hole, Bytes size) {
    live_bytes_ += size;
    return {pages_.address(spans_[hole].offset), spans_.take_front(hole, size)};
  }
  Block place(Views::Place place, std::vector<Piece> pieces, Stream stream);
  void free_stitched(std::size_t index, Owner owner);

  Block reuse_view(Bytes size, Stream stream);
  Gathered gather_free_pages(Owner owner, Bytes size) const;
  bool borrow(Stream stream, Bytes size);
  void adopt(SpanId hole, Bytes size, Owner owner);
  void adopt_all(Owner owner);
  Bytes missing_headroom(Bytes size) const;
  SpanId grow(Owner owner, Bytes bytes, bool extends_hole, const Effort& effort);

  Device& device_;
  const Config config_;
  const Bytes range_bytes_;
  Spans spans_;
  PageStore pages_;
  Views views_;
  std::vector<std::pair<Stream, Owner>> streams_;
  Stream last_stream_ = 0;
  Owner last_owner_ = 0;
  Bytes live_bytes_ = 0;
  std::vector<StitchedBlock> stitched_;
  std::vector<std::size_t> spare_stitched_;
};

}  // namespace autotune
