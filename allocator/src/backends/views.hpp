// Views: address ranges that map scattered pages of an arena side by side. A view outlives its
// block. Any later request may use any part of it whose bytes are free, with no driver call.
#pragma once

#include <list>
#include <optional>
#include <set>
#include <vector>

#include "backends/page_store.hpp"
#include "placement/stitching.hpp"

namespace autotune {

struct View {
  struct Slot {
    Address address;
    Extent page;
  };

  Address base;
  Bytes size;
  Bytes largest_block;
  std::vector<Extent> extents;  // Runs of whole pages, in the order they are mapped.
  std::vector<Slot> slots;      // The pages that are still mapped.
  std::set<Stream> streams;     // Each may have work queued that uses the view.
  std::vector<Event> fences;    // Set once the view is retired.
  std::uint64_t last_use = 0;
  int blocks = 0;
  bool open = true;  // A view that is retired, or has lost a page, takes no new block.
};

class Views {
 public:
  // Past either bound, the idle view that was used longest ago is retired.
  static constexpr std::size_t kMaxViews = 512;
  static constexpr std::size_t kMaxSlots = 32768;

  struct Place {
    View* view;
    Bytes offset;
  };

  Views(Device& device, const PageStore& pages) : device_(device), pages_(pages) {}

  std::optional<Place> find(const HoleMap& holes, Bytes size);
  // Maps the pages under these pieces. All or nothing.
  Place create(const std::vector<Piece>& pieces);
  void enter(View& view, Stream stream);
  static void leave(View& view) { --view.blocks; }

  // Keeps the bounds. A retired view is unmapped once the work queued on it is done.
  void trim();
  // Unmaps these pages, given by their first offset, from every view. The device must be idle.
  void drop_pages(const std::set<Bytes>& pages);
  void refresh_access();

  std::size_t records() const { return kept_.size() + retired_.size() + slots_; }

 private:
  static constexpr std::size_t kMaxRetired = 64;

  void retire(std::list<View>::iterator view);
  void destroy_first_retired();

  Device& device_;
  const PageStore& pages_;
  std::list<View> kept_, retired_;
  std::size_t slots_ = 0;  // Of kept views.
  std::uint64_t clock_ = 0;
};

}  // namespace autotune
