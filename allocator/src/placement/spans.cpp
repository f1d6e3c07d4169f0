#include "placement/spans.hpp"

#include <algorithm>

namespace autotune {

Owner Spans::add_owner() {
  owners_.emplace_back();
  return static_cast<Owner>(owners_.size() - 1);
}

void Spans::add_spare() {
  spans_.emplace_back();
  discard(static_cast<SpanId>(spans_.size() - 1));
}

SpanId Spans::add_range(Extent extent, Owner gap) {
  const SpanId id = new_span();
  spans_[id] = Span{extent.begin, extent.size()};
  const std::size_t range = range_of(extent.begin), cells = cell_of(extent.end - 1) + 1;
  starts_.resize(std::max(starts_.size(), range + 1));
  starts_[range] = {id, std::vector<SpanId>(cells), std::vector<std::uint64_t>(cells / 64 + 1)};
  return give(id, gap, 0);
}

void Spans::remove_range(SpanId gap) {
  starts_[range_of(spans_[gap].offset)] = {};
  unfile(owners_[spans_[gap].owner], gap);
  discard(gap);
}

SpanId Spans::take(SpanId id, Extent part) {
  Bins& bins = owners_[spans_[id].owner];
  unfile(bins, id);
  if (spans_[id].offset != part.begin) {
    const SpanId left = id;
    id = split(left, part.begin - spans_[left].offset);
    file(bins, left);
  }
  if (spans_[id].size != part.size()) {
    const SpanId right = split(id, part.size());
    file(bins, right);
  }
  spans_[id].owner = kUsed;
  return id;
}

// A span that begins in the offset's cell, or in the nearest cell before it that knows of one.
SpanId Spans::start_near(Bytes offset) {
  Starts& starts = starts_[range_of(offset)];
  std::uint64_t mask = ~std::uint64_t{0} >> (63 - cell_of(offset) % 64);
  for (std::size_t word = cell_of(offset) / 64 + 1; word-- > 0; mask = ~std::uint64_t{0}) {
    while (const std::uint64_t bits = starts.in_use[word] & mask) {
      const unsigned bit = 63 - static_cast<unsigned>(__builtin_clzll(bits));
      const std::size_t cell = word * 64 + bit;
      const Span& span = spans_[starts.cells[cell]];
      const bool current = span.size != 0 && range_of(span.offset) == range_of(offset) &&
                           cell_of(span.offset) == cell;
      if (current) return starts.cells[cell];
      starts.in_use[word] ^= std::uint64_t{1} << bit;
    }
  }
  return starts.first;
}

SpanId Spans::at(Bytes offset) {
  SpanId id = start_near(offset);
  while (spans_[id].offset > offset) id = spans_[id].left;
  while (spans_[id].extent().end <= offset) {
    id = spans_[id].right;
    note_start(id, spans_[id].offset);
  }
  return id;
}

void Spans::visit_holes(Owner owner, Bytes min_size,
                        const std::function<bool(SpanId)>& enough) const {
  const auto before = [&](SpanId a, SpanId b) {
    return std::pair(spans_[b].size, spans_[a].offset) <
           std::pair(spans_[a].size, spans_[b].offset);
  };
  const Bins& bins = owners_[owner];
  std::vector<SpanId> in_bin;
  for (unsigned word = kBins / 64; word-- > bin_of(min_size) / 64;) {
    for (std::uint64_t bits = bins.in_use[word]; bits != 0; in_bin.clear()) {
      const unsigned bit = 63 - static_cast<unsigned>(__builtin_clzll(bits));
      bits ^= std::uint64_t{1} << bit;
      for (SpanId id = bins.heads[word * 64 + bit]; id != kNoSpan; id = spans_[id].next) {
        if (spans_[id].size >= min_size) in_bin.push_back(id);
      }
      std::sort(in_bin.begin(), in_bin.end(), before);
      if (std::any_of(in_bin.begin(), in_bin.end(), std::cref(enough))) return;
    }
  }
}

std::vector<SpanId> Spans::holes(Owner owner, Bytes min_size) const {
  std::vector<SpanId> found;
  visit_holes(owner, min_size, [&](SpanId id) {
    found.push_back(id);
    return false;
  });
  return found;
}

}  // namespace autotune
