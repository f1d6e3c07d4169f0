#include "backends/vmm/heap.hpp"

#include <algorithm>
#include <tuple>

namespace autotune {
namespace {

Owner gap_in(Memory memory) { return Heap::owner_in(memory, kGap); }

}  // namespace

Heap::Heap(Device& device, const Events& events, Bytes range_bytes)
    : pages(device, events), epochs(device), device_(device), range_bytes_(range_bytes) {
  look_up(0);
}

void Heap::look_up(Stream stream) {
  auto known = std::find_if(streams_.begin(), streams_.end(),
                            [&](const auto& entry) { return entry.first == stream; });
  if (known == streams_.end()) {
    known = streams_.emplace(known, stream, spans.add_owner());
    spans.add_owner();
  }
  std::tie(last_stream_, last_owner_) = *known;
}

SpanId Heap::grow(Owner owner, Bytes bytes, const Growth& growth, Bytes room_bytes) {
  SpanId gap = kNoSpan;
  Bytes added_bytes = round_up(bytes, growth.unit);
  for (const SpanId id :
       range_bytes_ ? spans.holes(gap_in(growth.memory)) : std::vector<SpanId>()) {
    if (growers_[range_of(spans[id].offset)] != owner) continue;
    const Span& left = spans[spans[id].left];
    const bool extends = growth.extends_hole && left.owner == owner;
    const Bytes need =
        round_up(bytes - (extends ? std::min(left.size, bytes - 1) : 0), growth.unit);
    if (need <= spans[id].size && need <= added_bytes)
      std::tie(gap, added_bytes) = std::pair(id, need);
  }
  if (added_bytes > room_bytes) throw OutOfMemory("the memory limit is reached");
  if (growth.memory == Memory::kCard) refuse_hopeless_growth(device_, added_bytes);
  if (gap == kNoSpan) {
    const Extent range = pages.add_range(std::max(added_bytes, range_bytes_), growth.memory);
    gap = spans.add_range(range, gap_in(growth.memory));
    growers_[range_of(range.begin)] = owner;
  }
  const Extent added{spans[gap].offset, spans[gap].offset + added_bytes};
  pages.add(added, growth.page_bytes);
  return transfer(gap, added, owner);
}

std::vector<SpanId> Heap::all_holes() const {
  std::vector<SpanId> found;
  for (const auto& entry : streams_) {
    for (const Memory memory : {Memory::kCard, Memory::kHost}) {
      const std::vector<SpanId> own = spans.holes(owner_in(memory, entry.second));
      found.insert(found.end(), own.begin(), own.end());
    }
  }
  return found;
}

// Whether another owner's hole follows this one inside a page.
bool Heap::splits_page(SpanId hole) const {
  const Span& right = spans[spans[hole].right];
  return right.owner != kUsed && right.owner > kHostGap &&
         pages.at(right.offset).extent.begin != right.offset;
}

bool Heap::has_split_pages() const {
  if (streams_.size() == 1) return false;
  const std::vector<SpanId> holes = all_holes();
  return std::any_of(holes.begin(), holes.end(), [&](SpanId hole) { return splits_page(hole); });
}

void Heap::join_split_pages() {
  std::vector<Bytes> ends;
  for (const SpanId hole : all_holes()) {
    if (splits_page(hole)) ends.push_back(spans[hole].extent().end);
  }
  for (const Bytes end : ends) {
    for (SpanId hole = spans.at(end - 1); splits_page(hole);) {
      const Extent right = spans[spans[hole].right].extent();
      const Extent part{right.begin, std::min(right.end, pages.at(right.begin).extent.end)};
      hole = transfer(spans[hole].right, part, spans[hole].owner);
    }
  }
}

std::vector<IdlePage> Heap::idle_pages(Owner owner) const {
  std::vector<IdlePage> idle;
  for (const SpanId hole : spans.holes(owner, kGranularity)) {
    for (const Page& page : pages.under(pages.whole_pages(spans[hole].extent()))) {
      idle.push_back({hole, page});
    }
  }
  return idle;
}

void Heap::release(std::vector<IdlePage> idle) {
  // From the right, so that each hole keeps its id.
  for (; !idle.empty(); idle.pop_back()) {
    const auto& [hole, page] = idle.back();
    pages.unmap(page);
    transfer(hole, page.extent, gap_in(pages.memory_at(page.extent.begin)));
  }
  pages.release_unmapped();
  for (const Owner owner : {kGap, kHostGap}) {
    for (const SpanId gap : spans.holes(owner)) {
      if (spans[gap].left != kNoSpan || spans[gap].right != kNoSpan) continue;
      pages.remove_range(spans[gap].extent());
      spans.remove_range(gap);
    }
  }
}

}  // namespace autotune
