// Views: address ranges that map scattered pages of an arena side by side. A view outlives its
// block. Any later request may use any part of it whose bytes are free, with no driver call.
#pragma once

#include <array>
#include <deque>
#include <memory>
#include <optional>
#include <set>
#include <vector>

#include "backends/vmm/heap.hpp"
#include "placement/stitching.hpp"

namespace autotune {

struct View {
  struct Slot {
    Address address;
    Extent page;
  };

  Address base;
  Bytes size;
  std::vector<Extent> extents;  // Runs of whole pages, in the order they are mapped.
  std::vector<Slot> slots;      // The pages that are still mapped.
  Bytes card_bytes = 0;         // They come first. The rest lies on the host.
  std::uint64_t last_use = 0;
  Epoch retired_at = 0;
  int blocks = 0;
  bool open = true;  // A view that is retired, or has lost a page, takes no new block.
};

// Free pieces, and the view in which they are adjacent.
struct Window {
  View* view;
  Bytes offset;
  std::vector<Piece> pieces;
};

class Views {
 public:
  // Past either bound, the idle view that was used longest ago is retired.
  static constexpr std::size_t kMaxViews = 512;
  static constexpr std::size_t kMaxSlots = 32768;

  Views(Device& device, Heap& heap) : device_(device), heap_(heap) {}

  std::optional<Window> find(Owner owner, Bytes size);
  // The same for a block that begins with `card_bytes` on the card, and goes on on the host.
  std::optional<Window> find_spilled(Owner owner, Bytes card_bytes, Bytes size);
  // Maps the pages under these pieces. All or nothing.
  Window create(std::vector<Piece> pieces);
  void enter(const Window& window, Bytes size);
  static void leave(View& view) { --view.blocks; }

  // Keeps the bounds. A retired view is unmapped once the device has finished with it.
  void trim(Stream asking, at_capture capture);
  // So many retired views wait for the device that no more should be made.
  bool backlogged() const { return retired_slots_ > 4 * kMaxSlots; }
  bool has_retired() const { return !retired_.empty(); }
  // Unmaps these pages, given by their first offset, from every view. The device must be idle.
  void drop_pages(const std::set<Bytes>& pages);
  void refresh_access();

  std::uint64_t search_steps() const { return search_steps_; }
  std::size_t records() const { return kept_.size() + retired_.size() + slots_; }

 private:
  // What rules most views out, side by side in memory.
  struct Kept {
    std::unique_ptr<View> view;
    Bytes largest_block;
    Bytes middle;                  // A block of more than half the view covers this offset.
    SpanId middle_span = kNoSpan;  // The span there when last seen.
    Bytes size;
  };
  // Where a size was last placed.
  struct Habit {
    Bytes size = 0;
    View* view = nullptr;
    Bytes offset = 0;
  };

  Habit& habit_of(Bytes size) { return habits_[size * 0x9E3779B97F4A7C15 >> 54]; }
  std::optional<Window> search(WindowFinder& finder, Owner owner, Bytes size);
  bool middle_is_free(Kept& kept, Owner owner);
  void map_pages(View& view, const std::vector<Page>& pages);
  void retire(std::size_t index);
  void destroy_first_retired();

  Device& device_;
  Heap& heap_;
  std::vector<Kept> kept_;  // The oldest first.
  std::deque<std::unique_ptr<View>> retired_;
  std::array<Habit, 1024> habits_{};
  std::size_t slots_ = 0, retired_slots_ = 0;
  std::uint64_t clock_ = 0;
  std::uint64_t search_steps_ = 0;
};

}  // namespace autotune
