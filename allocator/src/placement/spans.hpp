// The layout of an arena: every byte lies in one span, which is used, a hole, or an unmapped gap.
// This is arithmetic on offsets. It knows nothing of devices.
#pragma once

#include <array>
#include <functional>
#include <utility>
#include <vector>

#include "common.hpp"

namespace autotune {

using SpanId = std::uint32_t;
// Holes belong to an owner, which stands for a stream. Only holes of one owner merge.
using Owner = std::uint32_t;

inline constexpr SpanId kNoSpan = 0;
inline constexpr Owner kUsed = ~Owner{0};
// Gaps are filed like holes, under these owners.
inline constexpr Owner kGap = 0, kHostGap = 1;
// A count that rises as time passes. A hole keeps the latest at which any of its bytes was freed.
using Epoch = std::uint32_t;

// An offset holds the number of its range in the high bits and a position in the low ones. So
// placement never sees a real address, and makes the same choices on a GPU as in replay.
inline constexpr int kRangeShift = 44;
constexpr std::size_t range_of(Bytes offset) { return offset >> kRangeShift; }
constexpr Bytes position_of(Bytes offset) { return offset & ((Bytes{1} << kRangeShift) - 1); }
// Look-ups by offset go through tables with one cell for every 2 MiB of a range.
constexpr std::size_t cell_of(Bytes offset) { return position_of(offset) >> 21; }

struct Extent {
  Bytes begin, end;
  Bytes size() const { return end - begin; }
};

struct Span {
  Bytes offset = 0, size = 0;
  SpanId left = kNoSpan, right = kNoSpan;     // Neighbours in the same range.
  SpanId previous = kNoSpan, next = kNoSpan;  // Holes in the same bin.
  Owner owner = kUsed;
  std::uint32_t bin = 0;
  Epoch freed_at = 0;
  Extent extent() const { return {offset, offset + size}; }
};

// Holes are filed in bins of like size, 32 to each power of two, with a bitmap of the bins in use.
// Each bin is kept in order of size, so the first hole that fits is the best fit. Only the first
// kOrderedDepth holes of a bin are kept in order, which bounds the time of every operation.
class Spans {
 public:
  const Span& operator[](SpanId id) const { return spans_[id]; }
  // The most spans there have been at once.
  std::size_t count() const { return spans_.size() - 1; }

  Owner add_owner();
  // Adds a range, all gap. It has no neighbours.
  SpanId add_range(Extent extent, Owner gap);
  // Forgets a range that is all gap.
  void remove_range(SpanId gap);

  // The span that holds this byte of a range.
  SpanId at(Bytes offset);

  SpanId best_fit(Owner owner, Bytes size) const {
    const Bins& bins = owners_[owner];
    const unsigned bin = bin_of(size);
    SpanId id = bins.heads[bin];
    for (int depth = 0; id != kNoSpan && depth < kOrderedDepth; ++depth, id = spans_[id].next) {
      if (spans_[id].size >= size) return id;
    }
    return bins.first_above(bin);
  }

  // Marks the start of a hole as used.
  SpanId take_front(SpanId hole, Bytes size) {
    Span& span = spans_[hole];
    Bins& bins = owners_[span.owner];
    unfile(bins, hole);
    if (span.size != size) file(bins, split(hole, size));
    spans_[hole].owner = kUsed;
    return hole;
  }

  // Marks any part of a hole or gap as used. What lies left of that part keeps the id.
  SpanId take(SpanId id, Extent part);

  // Turns a used span into a hole of `owner`, or into a gap, and merges it with its like.
  SpanId give(SpanId id, Owner owner, Epoch now) {
    Bins& bins = owners_[owner];
    const SpanId left = spans_[id].left, right = spans_[id].right;
    if (spans_[right].owner == owner) {
      unfile(bins, right);
      absorb_right(id);
    }
    if (spans_[left].owner == owner) {
      unfile(bins, left);
      absorb_right(id = left);
    }
    spans_[id].owner = owner;
    spans_[id].freed_at = now;
    file(bins, id);
    return id;
  }

  // Shows the owner's holes of at least `min_size`, the largest first, until `enough` says so.
  // It must not change the spans.
  void visit_holes(Owner owner, Bytes min_size, const std::function<bool(SpanId)>& enough) const;
  std::vector<SpanId> holes(Owner owner, Bytes min_size = 512) const;

 private:
  static constexpr int kOrderedDepth = 16;
  static constexpr unsigned kSubBits = 5;
  static constexpr unsigned kBins = 64 << kSubBits;

  struct Bins {
    std::uint64_t words_in_use = 0;
    std::array<std::uint64_t, kBins / 64> in_use{};
    std::array<SpanId, kBins> heads{};

    SpanId first_above(unsigned bin) const {
      unsigned word = bin / 64;
      std::uint64_t bits = in_use[word] & (~std::uint64_t{1} << bin % 64);
      if (bits == 0) {
        const std::uint64_t words = words_in_use & (~std::uint64_t{1} << word);
        if (words == 0) return kNoSpan;
        word = static_cast<unsigned>(__builtin_ctzll(words));
        bits = in_use[word];
      }
      return heads[word * 64 + static_cast<unsigned>(__builtin_ctzll(bits))];
    }
  };

  // For each cell, the span that last began in it. Entries go stale, so `at` checks them.
  struct Starts {
    SpanId first = kNoSpan;
    std::vector<SpanId> cells;
    std::vector<std::uint64_t> in_use;
  };

  void note_start(SpanId id, Bytes offset) {
    Starts& starts = starts_[range_of(offset)];
    const std::size_t cell = cell_of(offset);
    starts.cells[cell] = id;
    starts.in_use[cell / 64] |= std::uint64_t{1} << cell % 64;
  }
  SpanId start_near(Bytes offset);

  // Sizes are at least 512.
  static unsigned bin_of(Bytes size) {
    const unsigned log = 63 - static_cast<unsigned>(__builtin_clzll(size));
    return log << kSubBits | (static_cast<unsigned>(size >> (log - kSubBits)) & 31);
  }

  // Span 0 stands for "none" and is never a hole, so links to it may be written without a test.
  void file(Bins& bins, SpanId id) {
    Span& span = spans_[id];
    const unsigned bin = span.bin = bin_of(span.size);
    SpanId previous = kNoSpan, next = bins.heads[bin];
    for (int depth = 0; next != kNoSpan && depth < kOrderedDepth; ++depth) {
      const Span& other = spans_[next];
      if (other.size > span.size || (other.size == span.size && other.offset > span.offset)) break;
      previous = next;
      next = other.next;
    }
    span.previous = previous;
    span.next = next;
    spans_[next].previous = id;
    (previous == kNoSpan ? bins.heads[bin] : spans_[previous].next) = id;
    bins.in_use[bin / 64] |= std::uint64_t{1} << bin % 64;
    bins.words_in_use |= std::uint64_t{1} << bin / 64;
  }

  void unfile(Bins& bins, SpanId id) {
    const Span& span = spans_[id];
    spans_[span.next].previous = span.previous;
    (span.previous == kNoSpan ? bins.heads[span.bin] : spans_[span.previous].next) = span.next;
    std::uint64_t& word = bins.in_use[span.bin / 64];
    word ^= std::uint64_t{bins.heads[span.bin] == kNoSpan} << span.bin % 64;
    bins.words_in_use ^= std::uint64_t{word == 0} << span.bin / 64;
  }

  // Cuts a span after `size` bytes and returns the rest, which is not yet filed.
  SpanId split(SpanId id, Bytes size) {
    const SpanId rest_id = new_span();
    Span &span = spans_[id], &rest = spans_[rest_id];
    rest.offset = span.offset + size;
    rest.size = span.size - size;
    rest.owner = span.owner;
    rest.freed_at = span.freed_at;
    rest.left = id;
    rest.right = span.right;
    spans_[span.right].left = rest_id;
    span.right = rest_id;
    span.size = size;
    note_start(rest_id, rest.offset);
    return rest_id;
  }

  void absorb_right(SpanId id) {
    Span& span = spans_[id];
    const Span& right = spans_[span.right];
    span.size += right.size;
    spans_[right.right].left = id;
    discard(std::exchange(span.right, right.right));
  }

  SpanId new_span() {
    if (spare_ == kNoSpan) add_spare();
    return std::exchange(spare_, spans_[spare_].next);
  }
  void discard(SpanId id) {
    spans_[id].size = 0;
    spans_[id].next = std::exchange(spare_, id);
  }
  void add_spare();

  std::vector<Span> spans_{1};
  SpanId spare_ = kNoSpan;  // Unused records, linked by `next`.
  std::vector<Bins> owners_{2};
  std::vector<Starts> starts_;  // By range.
};

}  // namespace autotune
