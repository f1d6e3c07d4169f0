#include "backends/views.hpp"

#include <algorithm>

namespace autotune {

// The oldest view that fits, so that a repeating step settles on the same choices.
std::optional<Views::Place> Views::find(const HoleMap& holes, Bytes size) {
  for (View& view : kept_) {
    if (view.largest_block < size || !view.open) continue;
    if (const auto window = holes.find_window(view.extents, size)) {
      return Place{&view, window->offset};
    }
  }
  return std::nullopt;
}

Views::Place Views::create(const std::vector<Piece>& pieces) {
  View view{};
  std::vector<PageStore::Page> pages;
  for (const Piece& piece : pieces) {
    const auto under = pages_.pages_under(piece.extent);
    view.extents.push_back({under.front().extent.begin, under.back().extent.end});
    view.size += view.extents.back().size();
    pages.insert(pages.end(), under.begin(), under.end());
  }
  // The first and the last piece may share a page. No block may then cover a byte of it twice.
  const bool wraps = pages.size() > 1 && pages.front().handle == pages.back().handle;
  view.largest_block = view.size - (wraps ? pages.back().extent.size() : 0);
  view.base = device_.reserve_range(view.size);
  try {
    Address address = view.base;
    for (const PageStore::Page& page : pages) {
      device_.map(address, page.extent.size(), page.handle);
      view.slots.push_back({address, page.extent});
      address += page.extent.size();
    }
    device_.set_access(view.base, view.size);
  } catch (...) {
    retired_.push_front(std::move(view));
    destroy_first_retired();
    throw;
  }
  slots_ += view.slots.size();
  View& kept = kept_.emplace_back(std::move(view));
  return {&kept, pieces.front().extent.begin - kept.extents.front().begin};
}

void Views::enter(View& view, Stream stream) {
  view.streams.insert(stream);
  view.last_use = ++clock_;
  ++view.blocks;
}

void Views::retire(std::list<View>::iterator view) {
  view->open = false;
  for (; !view->streams.empty(); view->streams.erase(view->streams.begin())) {
    view->fences.push_back(device_.record_event(*view->streams.begin()));
  }
  slots_ -= view->slots.size();
  retired_.splice(retired_.end(), kept_, view);
}

void Views::destroy_first_retired() {
  View& view = retired_.front();
  for (const Event fence : view.fences) device_.drop_event(fence);
  view.fences.clear();
  for (; !view.slots.empty(); view.slots.pop_back()) {
    device_.unmap(view.slots.back().address, view.slots.back().page.size());
  }
  device_.free_range(view.base, view.size);
  retired_.pop_front();
}

void Views::trim() {
  while (kept_.size() > kMaxViews || slots_ > kMaxSlots) {
    const auto oldest = std::min_element(kept_.begin(), kept_.end(), [](auto& a, auto& b) {
      return std::pair(a.blocks != 0, a.last_use) < std::pair(b.blocks != 0, b.last_use);
    });
    if (oldest->blocks != 0) break;
    retire(oldest);
  }
  if (retired_.size() > kMaxRetired) device_.synchronize();
  const auto done = [&](Event fence) { return device_.event_done(fence); };
  while (!retired_.empty() &&
         std::all_of(retired_.front().fences.begin(), retired_.front().fences.end(), done)) {
    destroy_first_retired();
  }
}

void Views::drop_pages(const std::set<Bytes>& pages) {
  const auto dropped = [&](const View::Slot& slot) { return pages.count(slot.page.begin) != 0; };
  for (auto next = kept_.begin(); next != kept_.end();) {
    const auto view = next++;
    if (std::any_of(view->slots.begin(), view->slots.end(), dropped)) view->open = false;
    if (view->open) continue;
    if (view->blocks == 0) {
      view->streams.clear();
      retire(view);
      continue;
    }
    for (std::size_t i = view->slots.size(); i-- > 0;) {
      if (!dropped(view->slots[i])) continue;
      device_.unmap(view->slots[i].address, view->slots[i].page.size());
      view->slots[i] = view->slots.back();
      view->slots.pop_back();
      --slots_;
    }
  }
  while (!retired_.empty()) destroy_first_retired();
}

void Views::refresh_access() {
  for (const View& view : kept_) {
    for (const View::Slot& slot : view.slots) device_.set_access(slot.address, slot.page.size());
  }
}

}  // namespace autotune
