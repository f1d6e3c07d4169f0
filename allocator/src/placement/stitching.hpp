// Chooses the scattered free bytes that together serve one request.
#pragma once

#include <optional>
#include <vector>

#include "placement/spans.hpp"

namespace autotune {

// Smaller holes are not worth a mapping.
inline constexpr Bytes kSmallestUsefulHole = 512 * KiB;

// Part of a hole.
struct Piece {
  SpanId hole;
  Extent extent;
};

// A hole, with the page boundaries around its ends. It holds at least one boundary.
struct Candidate {
  SpanId hole;
  Extent extent;
  Extent whole_pages;  // Empty when the hole only straddles a boundary.
};

// Pieces that are contiguous once their pages are mapped side by side: all but the first begin at
// a page boundary, and all but the last end at one.
struct Gathered {
  std::vector<Piece> pieces;
  Bytes size = 0;  // Below the request when the holes hold too little.
};

// Takes holes as they are offered, until their whole pages and the best two ragged ends are enough.
class Gatherer {
 public:
  explicit Gatherer(Bytes size) : size_(size) {}

  // Says whether the holes so far are enough.
  bool offer(const Candidate& hole);
  Gathered result() const;

 private:
  const Bytes size_;
  std::vector<Candidate> holes_;
  Bytes whole_bytes_ = 0;
  std::size_t best_front_ = 0, best_back_ = 0;
  // The two holes whose partly used pages open and close the view, and the bytes that adds.
  std::size_t head_ = 0, tail_ = 0;
  Bytes ragged_bytes_ = 0;
};

// Finds free bytes inside a view, which is given as the runs of pages that it maps, in order.
class WindowFinder {
 public:
  WindowFinder(Spans& spans, Owner owner) : spans_(spans), owner_(owner) {}

  // Where the first run of at least `size` free bytes begins, from the start of the view.
  std::optional<Bytes> find(const std::vector<Extent>& view, Bytes size);
  // The pieces under `size` bytes from `offset` in the view. None unless all of them are free.
  std::vector<Piece> pieces_under(const std::vector<Extent>& view, Bytes offset, Bytes size);

  std::uint64_t lookups() const { return lookups_; }

 private:
  SpanId span_at(Bytes offset);
  SpanId hole_at(Bytes offset);
  Extent free_run(const std::vector<Extent>& view, std::size_t index, Bytes start, Bytes within,
                  Bytes size);

  Spans& spans_;
  const Owner owner_;
  std::uint64_t lookups_ = 0;
};

}  // namespace autotune
