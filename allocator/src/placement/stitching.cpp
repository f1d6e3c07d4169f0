#include "placement/stitching.hpp"

#include <algorithm>

namespace autotune {
namespace {

Bytes ragged_front(const Candidate& hole) { return hole.whole_pages.begin - hole.extent.begin; }
Bytes ragged_back(const Candidate& hole) { return hole.extent.end - hole.whole_pages.end; }

// The two holes whose partly used pages open and close the view, and the bytes that adds.
struct Ends {
  std::size_t head = 0, tail = 0;
  Bytes bytes = 0;
};

}  // namespace

Gathered gather(std::vector<Candidate> holes, Bytes size) {
  Gathered all;
  if (holes.empty()) return all;
  std::sort(holes.begin(), holes.end(), [](const Candidate& a, const Candidate& b) {
    return std::pair(b.extent.size(), a.extent.begin) < std::pair(a.extent.size(), b.extent.begin);
  });

  // Take the largest holes until their whole pages and the best two ragged ends are enough.
  Ends ends{0, 0, ragged_front(holes[0])};
  Bytes whole_bytes = holes[0].whole_pages.size();
  std::size_t count = 1, best_front = 0, best_back = 0;
  for (; count < holes.size() && whole_bytes + ends.bytes < size; ++count) {
    whole_bytes += holes[count].whole_pages.size();
    for (const auto& [head, tail] : {std::pair(best_front, count), std::pair(count, best_back)}) {
      const Bytes bytes = ragged_front(holes[head]) + ragged_back(holes[tail]);
      if (bytes >= ends.bytes) ends = {head, tail, bytes};
    }
    if (ragged_front(holes[count]) > ragged_front(holes[best_front])) best_front = count;
    if (ragged_back(holes[count]) > ragged_back(holes[best_back])) best_back = count;
  }

  const auto add = [&](const Candidate& hole, Bytes begin, Bytes end) {
    const Extent extent{begin, std::min(end, begin + (size - all.size))};
    if (extent.size() != 0) all.pieces.push_back({hole.hole, extent});
    all.size += extent.size();
  };
  const Candidate &head = holes[ends.head], &tail = holes[ends.tail];
  add(head, head.extent.begin, head.whole_pages.end);
  for (std::size_t i = 0; i < count; ++i) {
    if (i == ends.head || i == ends.tail) continue;
    add(holes[i], holes[i].whole_pages.begin, holes[i].whole_pages.end);
  }
  if (ends.tail != ends.head) add(tail, tail.whole_pages.begin, tail.extent.end);
  return all;
}

HoleMap::HoleMap(std::vector<Piece> holes) : holes_(std::move(holes)) {
  std::sort(holes_.begin(), holes_.end(),
            [](const Piece& a, const Piece& b) { return a.extent.begin < b.extent.begin; });
}

const Piece* HoleMap::hole_at(Bytes offset) const {
  const auto found = std::partition_point(
      holes_.begin(), holes_.end(), [&](const Piece& hole) { return hole.extent.end <= offset; });
  return found != holes_.end() && found->extent.begin <= offset ? &*found : nullptr;
}

// The free run around the byte `within` of the extent `index`, which starts at `start` in the view.
Window HoleMap::free_run(const std::vector<Extent>& view, std::size_t index, Bytes start,
                         Bytes within) const {
  const Bytes probe = view[index].begin + within;
  const Piece* const middle = hole_at(probe);
  if (!middle) return {0, 0};
  Bytes before = probe - std::max(middle->extent.begin, view[index].begin);
  Bytes after = std::min(middle->extent.end, view[index].end) - probe;
  const Piece* hole = middle;
  for (std::size_t i = index; i > 0 && hole->extent.begin <= view[i].begin;) {
    if (!(hole = hole_at(view[--i].end - 1))) break;
    before += view[i].end - std::max(hole->extent.begin, view[i].begin);
  }
  hole = middle;
  for (std::size_t i = index; i + 1 < view.size() && hole->extent.end >= view[i].end;) {
    if (!(hole = hole_at(view[++i].begin))) break;
    after += std::min(hole->extent.end, view[i].end) - view[i].begin;
  }
  return {start + within - before, before + after};
}

std::optional<Window> HoleMap::find_window(const std::vector<Extent>& view, Bytes size) const {
  // Every run that is long enough covers one of the bytes size - 1, 2 size - 1, ...
  Bytes probe = size - 1, start = 0;
  for (std::size_t i = 0; i < view.size(); start += view[i++].size()) {
    for (; probe < start + view[i].size(); probe += size) {
      const Window run = free_run(view, i, start, probe - start);
      if (run.size >= size) return run;
    }
  }
  return std::nullopt;
}

std::vector<Piece> HoleMap::pieces_under(const std::vector<Extent>& view, Window window) const {
  std::vector<Piece> pieces;
  Bytes start = 0;
  for (const Extent& extent : view) {
    const Bytes from = std::max(window.offset, start);
    const Bytes to = std::min(window.offset + window.size, start + extent.size());
    if (from < to) {
      const Extent part{extent.begin + from - start, extent.begin + to - start};
      pieces.push_back({hole_at(part.begin)->hole, part});
    }
    start += extent.size();
  }
  return pieces;
}

}  // namespace autotune
