#include "placement/stitching.hpp"

#include <algorithm>
#include <tuple>

namespace autotune {
namespace {

Bytes ragged_front(const Candidate& hole) { return hole.whole_pages.begin - hole.extent.begin; }
Bytes ragged_back(const Candidate& hole) { return hole.extent.end - hole.whole_pages.end; }

}  // namespace

bool Gatherer::offer(const Candidate& hole) {
  const std::size_t index = holes_.size();
  holes_.push_back(hole);
  whole_bytes_ += hole.whole_pages.size();
  if (index == 0) {
    ragged_bytes_ = ragged_front(hole);
  } else {
    for (const auto& [head, tail] : {std::pair(best_front_, index), std::pair(index, best_back_)}) {
      const Bytes bytes = ragged_front(holes_[head]) + ragged_back(holes_[tail]);
      if (bytes >= ragged_bytes_)
        std::tie(head_, tail_, ragged_bytes_) = std::tuple(head, tail, bytes);
    }
  }
  if (ragged_front(hole) > ragged_front(holes_[best_front_])) best_front_ = index;
  if (ragged_back(hole) > ragged_back(holes_[best_back_])) best_back_ = index;
  return whole_bytes_ + ragged_bytes_ >= size_;
}

Gathered Gatherer::result() const {
  Gathered all;
  if (holes_.empty()) return all;
  const auto add = [&](const Candidate& hole, Bytes begin, Bytes end) {
    const Extent extent{begin, std::min(end, begin + (size_ - all.size))};
    if (extent.size() != 0) all.pieces.push_back({hole.hole, extent});
    all.size += extent.size();
  };
  const Candidate &head = holes_[head_], &tail = holes_[tail_];
  add(head, head.extent.begin, head.whole_pages.end);
  for (std::size_t i = 0; i < holes_.size(); ++i) {
    if (i == head_ || i == tail_) continue;
    add(holes_[i], holes_[i].whole_pages.begin, holes_[i].whole_pages.end);
  }
  if (tail_ != head_) add(tail, tail.whole_pages.begin, tail.extent.end);
  return all;
}

SpanId WindowFinder::span_at(Bytes offset) {
  ++lookups_;
  return spans_.at(offset);
}

SpanId WindowFinder::hole_at(Bytes offset) {
  const SpanId id = span_at(offset);
  return spans_[id].owner == owner_ ? id : kNoSpan;
}

// The free run around the byte `within` of the extent `index`, which starts at `start` in the view.
// It is followed to its beginning, and onwards until it has `size` bytes. If that byte is taken,
// the run is empty, and lies where the span that takes it ends.
Extent WindowFinder::free_run(const std::vector<Extent>& view, std::size_t index, Bytes start,
                              Bytes within, Bytes size) {
  const Bytes probe = view[index].begin + within;
  const SpanId middle = span_at(probe);
  Bytes before = probe - std::max(spans_[middle].offset, view[index].begin);
  Bytes after = std::min(spans_[middle].extent().end, view[index].end) - probe;
  if (spans_[middle].owner != owner_) return {start + within + after, start + within + after};
  SpanId hole = middle;
  for (std::size_t i = index; i > 0 && spans_[hole].offset <= view[i].begin;) {
    if ((hole = hole_at(view[--i].end - 1)) == kNoSpan) break;
    before += view[i].end - std::max(spans_[hole].offset, view[i].begin);
  }
  hole = middle;
  for (std::size_t i = index;
       before + after < size && i + 1 < view.size() && spans_[hole].extent().end >= view[i].end;) {
    if ((hole = hole_at(view[++i].begin)) == kNoSpan) break;
    after += std::min(spans_[hole].extent().end, view[i].end) - view[i].begin;
  }
  return {start + within - before, start + within + after};
}

std::optional<Bytes> WindowFinder::find(const std::vector<Extent>& view, Bytes size) {
  // A run that is long enough and begins within `size` bytes of a place covers the last of them.
  Bytes probe = size - 1, start = 0;
  for (std::size_t i = 0; i < view.size(); start += view[i++].size()) {
    while (probe < start + view[i].size()) {
      const Extent run = free_run(view, i, start, probe - start, size);
      if (run.size() >= size) return run.begin;
      probe = run.end + size - 1;
    }
  }
  return std::nullopt;
}

std::vector<Piece> WindowFinder::pieces_under(const std::vector<Extent>& view, Bytes offset,
                                              Bytes size) {
  std::vector<Piece> pieces;
  Bytes start = 0;
  for (const Extent& extent : view) {
    const Bytes from = std::max(offset, start), to = std::min(offset + size, start + extent.size());
    if (from < to) {
      const Extent part{extent.begin + from - start, extent.begin + to - start};
      const SpanId hole = hole_at(part.begin);
      if (hole == kNoSpan || spans_[hole].extent().end < part.end) return {};
      pieces.push_back({hole, part});
    }
    start += extent.size();
  }
  return pieces;
}

}  // namespace autotune
