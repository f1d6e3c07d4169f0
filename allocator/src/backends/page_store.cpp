#include "backends/page_store.hpp"

#include <algorithm>

namespace autotune {

Extent PageStore::add_range(Bytes bytes) {
  if (bytes > kLargestRange) throw OutOfMemory("no address range is that large");
  const Address base = device_.reserve_range(bytes);
  if (spare_ranges_.empty()) {
    spare_ranges_.push_back(ranges_.size());
    ranges_.emplace_back();
  }
  const Bytes number = spare_ranges_.back();
  spare_ranges_.pop_back();
  ranges_[number] = base;
  return {number << kRangeShift, (number << kRangeShift) + bytes};
}

void PageStore::remove_range(Extent range) {
  device_.free_range(address(range.begin), range.size());
  spare_ranges_.push_back(range.begin >> kRangeShift);
}

void PageStore::add_pages(Extent extent, Bytes page_bytes) {
  Bytes end = extent.begin;
  try {
    while (end < extent.end) {
      const Extent place{end, std::min(end + page_bytes, extent.end)};
      unmapped_.push_back({place, device_.create_page(place.size())});
      reserved_bytes_ += place.size();
      device_.map(address(place.begin), place.size(), unmapped_.back().handle);
      pages_.emplace_hint(pages_.end(), end = place.end, unmapped_.back());
      unmapped_.pop_back();
    }
    device_.set_access(address(extent.begin), extent.size());
  } catch (...) {
    for (const Page& page : pages_under({extent.begin, end})) unmap_page(page);
    release_unmapped();
    throw;
  }
}

void PageStore::unmap_page(const Page& page) {
  device_.unmap(address(page.extent.begin), page.extent.size());
  unmapped_.push_back(page);
  pages_.erase(page.extent.end);
}

void PageStore::release_unmapped() {
  for (; !unmapped_.empty(); unmapped_.pop_back()) {
    device_.release_page(unmapped_.back().handle, unmapped_.back().extent.size());
    reserved_bytes_ -= unmapped_.back().extent.size();
  }
}

void PageStore::refresh_access() {
  for (const auto& [end, page] : pages_) {
    device_.set_access(address(page.extent.begin), page.extent.size());
  }
}

Extent PageStore::whole_pages(Extent extent) const {
  const Extent first = page_at(extent.begin).extent, last = page_at(extent.end - 1).extent;
  return {first.begin == extent.begin ? first.begin : first.end,
          last.end == extent.end ? last.end : last.begin};
}

std::vector<PageStore::Page> PageStore::pages_under(Extent extent) const {
  std::vector<Page> found;
  for (auto page = pages_.upper_bound(extent.begin);
       page != pages_.end() && page->second.extent.begin < extent.end; ++page) {
    found.push_back(page->second);
  }
  return found;
}

}  // namespace autotune
