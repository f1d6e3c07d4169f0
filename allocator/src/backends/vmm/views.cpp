#include "backends/vmm/views.hpp"

#include <algorithm>

namespace autotune {
namespace {

// Ruling a view out by its entry costs about an eighth of a look-up.
constexpr std::size_t kEntriesPerStep = 8;

Bytes offset_within(const std::vector<Extent>& extents, Bytes position) {
  auto extent = extents.begin();
  for (; position >= extent->size(); ++extent) position -= extent->size();
  return extent->begin + position;
}

}  // namespace

std::optional<Window> Views::find(Owner owner, Bytes size) {
  WindowFinder finder(heap_.spans, owner);
  std::optional<Window> found = search(finder, owner, size);
  search_steps_ += finder.lookups();
  return found;
}

// Where this size went last time, or else the oldest view that fits. So a repeating step settles
// on the same choices.
std::optional<Window> Views::search(WindowFinder& finder, Owner owner, Bytes size) {
  if (const Habit& habit = habit_of(size); habit.size == size && habit.view->open) {
    std::vector<Piece> pieces = finder.pieces_under(habit.view->extents, habit.offset, size);
    if (!pieces.empty()) return Window{habit.view, habit.offset, std::move(pieces)};
  }
  search_steps_ += kept_.size() / kEntriesPerStep;
  for (Kept& kept : kept_) {
    if (kept.largest_block < size) continue;
    if (2 * size > kept.size && !middle_is_free(kept, owner)) continue;
    const std::vector<Extent>& extents = kept.view->extents;
    if (const auto offset = finder.find(extents, size)) {
      return Window{kept.view.get(), *offset, finder.pieces_under(extents, *offset, size)};
    }
  }
  return std::nullopt;
}

std::optional<Window> Views::find_spilled(Owner owner, Bytes card_bytes, Bytes size) {
  WindowFinder card(heap_.spans, owner), host(heap_.spans, Heap::owner_in(Memory::kHost, owner));
  for (const Kept& kept : kept_) {
    View& view = *kept.view;
    const Bytes border = view.card_bytes, host_bytes = size - card_bytes;
    if (!view.open || border < card_bytes || view.size - border < host_bytes) continue;
    std::vector<Piece> pieces = card.pieces_under(view.extents, border - card_bytes, card_bytes);
    const std::vector<Piece> rest = host.pieces_under(view.extents, border, host_bytes);
    if (pieces.empty() || rest.empty()) continue;
    pieces.insert(pieces.end(), rest.begin(), rest.end());
    return Window{&view, border - card_bytes, std::move(pieces)};
  }
  return std::nullopt;
}

bool Views::middle_is_free(Kept& kept, Owner owner) {
  if (kept.middle - heap_.spans[kept.middle_span].offset >= heap_.spans[kept.middle_span].size) {
    kept.middle_span = heap_.spans.at(kept.middle);
    ++search_steps_;
  }
  return heap_.spans[kept.middle_span].owner == owner;
}

Window Views::create(std::vector<Piece> pieces) {
  auto view = std::make_unique<View>();
  std::vector<Page> pages;
  for (const Piece& piece : pieces) {
    const auto under = heap_.pages.under(piece.extent);
    view->extents.push_back({under.front().extent.begin, under.back().extent.end});
    view->size += view->extents.back().size();
    if (heap_.pages.memory_at(piece.extent.begin) == Memory::kCard) view->card_bytes = view->size;
    pages.insert(pages.end(), under.begin(), under.end());
  }
  view->base = device_.reserve_range(view->size);
  try {
    map_pages(*view, pages);
  } catch (...) {
    retired_slots_ += view->slots.size();
    retired_.push_front(std::move(view));
    destroy_first_retired();
    throw;
  }
  slots_ += view->slots.size();
  // The first and the last piece may share a page. No block may then cover a byte of it twice.
  const bool wraps = pages.size() > 1 && pages.front().handle == pages.back().handle;
  View& made = *view;
  kept_.push_back({std::move(view), made.size - (wraps ? pages.back().extent.size() : 0),
                   offset_within(made.extents, made.size / 2), kNoSpan, made.size});
  const Bytes offset = pieces.front().extent.begin - made.extents.front().begin;
  return {&made, offset, std::move(pieces)};
}

// Access is set for the card's pages and the host's apart.
void Views::map_pages(View& view, const std::vector<Page>& pages) {
  const auto memory_of = [&](const Page& page) { return heap_.pages.memory_at(page.extent.begin); };
  Address address = view.base, closed = view.base;
  for (auto page = pages.begin(); page != pages.end(); ++page) {
    device_.map(address, page->extent.size(), page->handle);
    view.slots.push_back({address, page->extent});
    address += page->extent.size();
    if (page + 1 != pages.end() && memory_of(page[1]) == memory_of(*page)) continue;
    device_.set_access(closed, address - closed);
    closed = address;
  }
}

void Views::enter(const Window& window, Bytes size) {
  window.view->last_use = ++clock_;
  ++window.view->blocks;
  habit_of(size) = {size, window.view, window.offset};
}

void Views::retire(std::size_t index) {
  View& view = *kept_[index].view;
  view.open = false;
  view.retired_at = heap_.epochs.now();
  for (Habit& habit : habits_) {
    if (habit.view == &view) habit = {};
  }
  slots_ -= view.slots.size();
  retired_slots_ += view.slots.size();
  retired_.push_back(std::move(kept_[index].view));
  kept_.erase(kept_.begin() + static_cast<std::ptrdiff_t>(index));
}

void Views::destroy_first_retired() {
  View& view = *retired_.front();
  for (; !view.slots.empty(); view.slots.pop_back(), --retired_slots_) {
    device_.unmap(view.slots.back().address, view.slots.back().page.size());
  }
  device_.free_range(view.base, view.size);
  retired_.pop_front();
}

void Views::trim(Stream asking, at_capture capture) {
  while (kept_.size() > kMaxViews || slots_ > kMaxSlots) {
    const auto oldest = std::min_element(kept_.begin(), kept_.end(), [](Kept& a, Kept& b) {
      return std::pair(a.view->blocks != 0, a.view->last_use) <
             std::pair(b.view->blocks != 0, b.view->last_use);
    });
    search_steps_ += kept_.size() / kEntriesPerStep;
    if (oldest->view->blocks != 0) break;
    retire(static_cast<std::size_t>(oldest - kept_.begin()));
  }
  if (retired_.empty()) return;
  heap_.epochs.advance(asking, capture);
  while (!retired_.empty() && heap_.epochs.finished(retired_.front()->retired_at)) {
    destroy_first_retired();
  }
}

void Views::drop_pages(const std::set<Bytes>& pages) {
  const auto dropped = [&](const View::Slot& slot) { return pages.count(slot.page.begin) != 0; };
  for (std::size_t index = kept_.size(); index-- > 0;) {
    View& view = *kept_[index].view;
    if (std::any_of(view.slots.begin(), view.slots.end(), dropped)) view.open = false;
    if (view.open) continue;
    kept_[index].largest_block = 0;
    if (view.blocks == 0) {
      retire(index);
      continue;
    }
    for (std::size_t i = view.slots.size(); i-- > 0;) {
      if (!dropped(view.slots[i])) continue;
      device_.unmap(view.slots[i].address, view.slots[i].page.size());
      view.slots[i] = view.slots.back();
      view.slots.pop_back();
      --slots_;
    }
  }
  while (!retired_.empty()) destroy_first_retired();
}

void Views::refresh_access() {
  for (const Kept& kept : kept_) {
    for (const View::Slot& slot : kept.view->slots)
      device_.set_access(slot.address, slot.page.size());
  }
}

}  // namespace autotune
