// The address ranges of one arena and the physical pages mapped into them.
#pragma once

#include <vector>

#include "backends/backend.hpp"
#include "backends/events.hpp"
#include "placement/spans.hpp"

namespace autotune {

struct Page {
  Extent extent{0, 0};
  PageHandle handle = 0;
};

// All pages of a range lie in one kind of memory.
class Pages {
 public:
  static constexpr Bytes kLargestRange = Bytes{1} << (kRangeShift - 1);

  Pages(Device& device, const Events& events) : device_(device), events_(events) {}

  Address address(Bytes offset) const {
    return ranges_[range_of(offset)].base + position_of(offset);
  }
  Memory memory_at(Bytes offset) const { return ranges_[range_of(offset)].memory; }
  const Footprint::Part& held(Memory memory) const { return held_[static_cast<int>(memory)]; }
  std::size_t records() const { return held_[0].segments + held_[1].segments + ranges_.size(); }

  Extent add_range(Bytes bytes, Memory memory);
  // The range must hold no page.
  void remove_range(Extent range);

  // Fills an unmapped extent with pages of `page_bytes`; the last may be smaller. All or nothing.
  void add(Extent extent, Bytes page_bytes);
  // Takes a page out of the arena. No view may map it, and no work may still use it.
  void unmap(const Page& page);
  // Gives the unmapped pages back to the driver.
  void release_unmapped();
  void refresh_access();

  const Page& at(Bytes offset) const { return ranges_[range_of(offset)].cells[cell_of(offset)]; }
  // The whole pages inside a mapped extent. `begin` exceeds `end` if it holds no page boundary.
  Extent whole_pages(Extent extent) const;
  // Every page that a mapped extent touches.
  std::vector<Page> under(Extent extent) const;
  // The runs of adjacent pages on the card, by offset.
  std::vector<Extent> card_runs() const;

 private:
  struct Range {
    Address base = 0;
    Memory memory = Memory::kCard;
    std::vector<Page> cells;  // The page over each cell, or an empty one.
  };

  void write_cells(Extent extent, const Page& page);
  void withdraw(const Page& page);
  void tell(at_action action, Extent extent) const;
  template <typename Visit>
  void each_page(Visit visit) const;

  Device& device_;
  const Events& events_;
  std::vector<Range> ranges_;
  std::vector<std::size_t> spare_ranges_;
  std::vector<Page> abandoned_;  // Mapped for a growth that then failed.
  std::vector<std::pair<Page, Memory>> unmapped_;
  Footprint::Part held_[2];
};

}  // namespace autotune
