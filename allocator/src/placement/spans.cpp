#include "placement/spans.hpp"

namespace autotune {

Owner Spans::add_owner() {
  owners_.emplace_back();
  return static_cast<Owner>(owners_.size() - 1);
}

void Spans::add_spare() {
  spans_.emplace_back();
  discard(static_cast<SpanId>(spans_.size() - 1));
}

SpanId Spans::add_range(Extent extent) {
  const SpanId id = new_span();
  spans_[id] = Span{extent.begin, extent.size()};
  return give(id, kGap);
}

void Spans::remove_range(SpanId gap) {
  unfile(owners_[kGap], gap);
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

std::vector<SpanId> Spans::holes(Owner owner, Bytes min_size, std::size_t limit) const {
  std::vector<SpanId> found;
  const Bins& bins = owners_[owner];
  for (unsigned word = kBins / 64; word-- > bin_of(min_size) / 64;) {
    for (std::uint64_t bits = bins.in_use[word]; bits != 0;) {
      const unsigned bit = 63 - static_cast<unsigned>(__builtin_clzll(bits));
      bits ^= std::uint64_t{1} << bit;
      for (SpanId id = bins.heads[word * 64 + bit]; id != kNoSpan; id = spans_[id].next) {
        if (found.size() == limit) return found;
        if (spans_[id].size >= min_size) found.push_back(id);
      }
    }
  }
  return found;
}

}  // namespace autotune
