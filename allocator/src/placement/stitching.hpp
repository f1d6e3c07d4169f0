// Chooses the scattered free bytes that together serve one request.
#pragma once

#include <optional>
#include <vector>

#include "placement/spans.hpp"

namespace autotune {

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

Gathered gather(std::vector<Candidate> holes, Bytes size);

// Free bytes inside an existing view.
struct Window {
  Bytes offset;  // From the start of the view.
  Bytes size;
};

// Holes, looked up by offset.
class HoleMap {
 public:
  explicit HoleMap(std::vector<Piece> holes);

  // The first run of at least `size` free bytes in a view made of these extents.
  std::optional<Window> find_window(const std::vector<Extent>& view, Bytes size) const;
  // The pieces under a window, which must be free.
  std::vector<Piece> pieces_under(const std::vector<Extent>& view, Window window) const;

 private:
  const Piece* hole_at(Bytes offset) const;
  Window free_run(const std::vector<Extent>& view, std::size_t index, Bytes start,
                  Bytes within) const;

  std::vector<Piece> holes_;
};

}  // namespace autotune
