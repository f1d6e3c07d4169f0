// The address ranges of one arena and the physical pages mapped into them.
#pragma once

#include <map>
#include <vector>

#include "device/device.hpp"
#include "placement/spans.hpp"

namespace autotune {

// An offset holds the number of its range in the high bits and a position in the low ones. So
// placement never sees a real address, and makes the same choices on a GPU as in replay.
class PageStore {
 public:
  struct Page {
    Extent extent;
    PageHandle handle;
  };
  static constexpr Bytes kLargestRange = Bytes{1} << 43;

  explicit PageStore(Device& device) : device_(device) {}

  Address address(Bytes offset) const {
    return ranges_[offset >> kRangeShift] + (offset & (kRangeStride - 1));
  }
  Bytes reserved_bytes() const { return reserved_bytes_; }
  std::size_t records() const { return pages_.size() + ranges_.size(); }

  Extent add_range(Bytes bytes);
  // The range must hold no page.
  void remove_range(Extent range);

  // Fills an unmapped extent with pages of `page_bytes`; the last may be smaller. All or nothing.
  void add_pages(Extent extent, Bytes page_bytes);
  // Takes a page out of the arena. No view may map it, and no work may still use it.
  void unmap_page(const Page& page);
  // Gives the unmapped pages back to the driver.
  void release_unmapped();
  void refresh_access();

  // The whole pages inside a mapped extent. `begin` exceeds `end` if it holds no page boundary.
  Extent whole_pages(Extent extent) const;
  // Every page that a mapped extent touches.
  std::vector<Page> pages_under(Extent extent) const;

 private:
  static constexpr int kRangeShift = 44;
  static constexpr Bytes kRangeStride = Bytes{1} << kRangeShift;

  const Page& page_at(Bytes offset) const { return pages_.upper_bound(offset)->second; }

  Device& device_;
  std::vector<Address> ranges_;  // Where each begins, by its number.
  std::vector<std::size_t> spare_ranges_;
  std::map<Bytes, Page> pages_;  // By the offset of their end.
  std::vector<Page> unmapped_;
  Bytes reserved_bytes_ = 0;
};

}  // namespace autotune
