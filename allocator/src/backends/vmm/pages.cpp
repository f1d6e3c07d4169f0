#include "backends/vmm/pages.hpp"

#include <algorithm>

namespace autotune {

Extent Pages::add_range(Bytes bytes, Memory memory) {
  if (bytes > kLargestRange) throw OutOfMemory("no address range is that large");
  const Address base = device_.reserve_range(bytes);
  if (spare_ranges_.empty()) {
    spare_ranges_.push_back(ranges_.size());
    ranges_.emplace_back();
  }
  const Bytes number = spare_ranges_.back();
  spare_ranges_.pop_back();
  ranges_[number] = {base, memory, {}};
  return {number << kRangeShift, (number << kRangeShift) + bytes};
}

void Pages::remove_range(Extent range) {
  device_.free_range(address(range.begin), range.size());
  spare_ranges_.push_back(range_of(range.begin));
}

void Pages::write_cells(Extent extent, const Page& page) {
  std::vector<Page>& cells = ranges_[range_of(extent.begin)].cells;
  const std::size_t end = cell_of(extent.end - 1) + 1;
  cells.resize(std::max(cells.size(), end));
  std::fill(cells.begin() + cell_of(extent.begin), cells.begin() + end, page);
}

// Observers see the card's pages only. A block on the host is a segment of its own to them.
void Pages::tell(at_action action, Extent extent) const {
  if (memory_at(extent.begin) == Memory::kCard) {
    events_.tell(action, address(extent.begin), extent.size());
  }
}

void Pages::add(Extent extent, Bytes page_bytes) {
  const Memory memory = memory_at(extent.begin);
  Bytes end = extent.begin;
  release_unmapped();
  try {
    while (end < extent.end) {
      const Extent place{end, std::min(end + page_bytes, extent.end)};
      const Page page{place, device_.create_page(place.size(), memory)};
      unmapped_.emplace_back(page, memory);
      held_[static_cast<int>(memory)].bytes += place.size();
      ++held_[static_cast<int>(memory)].segments;
      device_.map(address(place.begin), place.size(), page.handle);
      unmapped_.pop_back();
      write_cells(place, page);
      end = place.end;
    }
    device_.set_access(address(extent.begin), extent.size());
  } catch (...) {
    abandoned_ = under({extent.begin, end});
    release_unmapped();
    throw;
  }
  tell(AT_MAPPED, extent);
}

void Pages::withdraw(const Page& page) {
  device_.unmap(address(page.extent.begin), page.extent.size());
  unmapped_.emplace_back(page, memory_at(page.extent.begin));
  write_cells(page.extent, {});
}

void Pages::unmap(const Page& page) {
  withdraw(page);
  tell(AT_UNMAPPED, page.extent);
}

void Pages::release_unmapped() {
  for (; !abandoned_.empty(); abandoned_.pop_back()) withdraw(abandoned_.back());
  for (; !unmapped_.empty(); unmapped_.pop_back()) {
    const auto& [page, memory] = unmapped_.back();
    device_.release_page(page.handle, page.extent.size());
    held_[static_cast<int>(memory)].bytes -= page.extent.size();
    --held_[static_cast<int>(memory)].segments;
  }
}

template <typename Visit>
void Pages::each_page(Visit visit) const {
  for (const Range& range : ranges_) {
    for (std::size_t cell = 0; cell < range.cells.size(); ++cell) {
      const Extent extent = range.cells[cell].extent;
      if (extent.size() != 0 && cell_of(extent.begin) == cell) visit(extent);
    }
  }
}

void Pages::refresh_access() {
  each_page([&](Extent page) { device_.set_access(address(page.begin), page.size()); });
}

std::vector<Extent> Pages::card_runs() const {
  std::vector<Extent> runs;
  each_page([&](Extent page) {
    if (memory_at(page.begin) != Memory::kCard) return;
    if (runs.empty() || runs.back().end != page.begin) runs.push_back(page);
    runs.back().end = page.end;
  });
  return runs;
}

Extent Pages::whole_pages(Extent extent) const {
  const Extent first = at(extent.begin).extent, last = at(extent.end - 1).extent;
  return {first.begin == extent.begin ? first.begin : first.end,
          last.end == extent.end ? last.end : last.begin};
}

std::vector<Page> Pages::under(Extent extent) const {
  std::vector<Page> found;
  for (Bytes offset = extent.begin; offset < extent.end; offset = found.back().extent.end) {
    found.push_back(at(offset));
  }
  return found;
}

}  // namespace autotune
