#include "backends/vmm/sharing.hpp"

#include <algorithm>

#include "placement/stitching.hpp"

namespace autotune {
namespace {

// Each run of pages ends in a hole that may be of no use, so runs should not be short.
constexpr Bytes kPagesAtOnce = 8;

// The runs of at least `least_bytes` of whole free pages that other streams own.
std::vector<Piece> pages_of_others(const Heap& heap, Owner owner, Bytes least_bytes) {
  std::vector<Piece> found;
  for (const auto& entry : heap.streams()) {
    if (entry.second == owner) continue;
    for (const SpanId hole : heap.spans.holes(entry.second, least_bytes)) {
      const Extent whole = heap.pages.whole_pages(heap.spans[hole].extent());
      if (whole.begin + least_bytes <= whole.end) found.push_back({hole, whole});
    }
  }
  return found;
}

SpanId hole_of_others(const Heap& heap, Owner owner, Bytes bytes) {
  for (const auto& entry : heap.streams()) {
    const SpanId hole = entry.second == owner ? kNoSpan : heap.spans.best_fit(entry.second, bytes);
    if (hole != kNoSpan) return hole;
  }
  return kNoSpan;
}

}  // namespace

bool take_finished_pages(Heap& heap, Stream stream, Bytes bytes, bool in_one_piece,
                         at_capture capture) {
  const Owner owner = heap.owner_of(stream);
  const auto runs = pages_of_others(heap, owner, std::max(kGranularity, in_one_piece ? bytes : 0));
  if (runs.empty()) return false;
  heap.epochs.advance(stream, capture);
  Bytes taken = 0;
  for (const auto& [hole, whole] : runs) {
    if (taken >= bytes) break;
    if (!heap.epochs.finished(heap.spans[hole].freed_at)) continue;
    // From the end, since the hole's owner fills it from the front.
    const Bytes page_bytes = heap.pages.at(whole.begin).extent.size();
    const Bytes wanted =
        std::max(bytes - taken, std::min(kPagesAtOnce * page_bytes, whole.size() / 2));
    const Extent part{heap.pages.at(whole.end - std::min(wanted, whole.size())).extent.begin,
                      whole.end};
    heap.transfer(hole, part, owner);
    taken += part.size();
  }
  return taken != 0;
}

bool take_any_holes(Heap& heap, Stream stream, Bytes bytes) {
  const Owner owner = heap.owner_of(stream);
  if (const SpanId hole = hole_of_others(heap, owner, bytes)) {
    heap.give(heap.spans.take_front(hole, bytes), owner);
    return true;
  }
  bool any = false;
  for (const auto& entry : heap.streams()) {
    if (entry.second == owner) continue;
    for (const SpanId hole : heap.spans.holes(entry.second)) {
      heap.transfer(hole, heap.spans[hole].extent(), owner);
      any = true;
    }
  }
  return any;
}

bool take_holes_behind_wait(Device& device, Heap& heap, Stream stream, Bytes bytes) {
  if (!hole_of_others(heap, heap.owner_of(stream), std::min(bytes, kSmallestUsefulHole)))
    return false;
  const std::optional<Event> all_work = device.record_all_work(stream);
  if (!all_work) return false;
  wait_and_drop(device, stream, *all_work);
  return take_any_holes(heap, stream, bytes);
}

}  // namespace autotune
