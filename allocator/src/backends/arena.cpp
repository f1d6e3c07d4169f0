#include "backends/arena.hpp"

#include <algorithm>

namespace autotune {
namespace {

// Stitching looks at the largest holes only, which bounds its time.
constexpr std::size_t kMostHoles = 1024;
constexpr Bytes kSmallestUsefulHole = 512 * KiB;

}  // namespace

Arena::Arena(Device& device, const Config& config, Bytes range_bytes)
    : device_(device),
      config_(config),
      range_bytes_(range_bytes),
      pages_(device),
      views_(device, pages_) {
  look_up(0);
}

void Arena::look_up(Stream stream) {
  auto known = std::find_if(streams_.begin(), streams_.end(),
                            [&](const auto& entry) { return entry.first == stream; });
  if (known == streams_.end()) known = streams_.emplace(known, stream, spans_.add_owner());
  std::tie(last_stream_, last_owner_) = *known;
}

// From the cheapest source to the dearest: a kept view, a new view, other streams, new pages.
Block Arena::obtain(Bytes size, Stream stream, const Effort& effort) {
  const Owner owner = owner_of(stream);
  const bool stitch = effort.frugal || size >= config_.stitch_threshold;
  const bool share = (effort.frugal || config_.share_streams) && !effort.capturing;
  Gathered gathered;
  for (bool may_borrow = share;; may_borrow = false) {
    if (stitch) {
      if (const Block block = reuse_view(size, stream)) return block;
      gathered = gather_free_pages(owner, size);
    }
    if (gathered.size == size || !may_borrow || !borrow(stream, size)) break;
    if (const Block block = reuse(size, stream)) return block;
  }

  Bytes growth = std::max(size - gathered.size, effort.frugal ? 0 : missing_headroom(size));
  for (Effort left = effort; growth != 0; growth = size - gathered.size) {
    const Bytes before = reserved_bytes();
    const SpanId hole = grow(owner, growth, !stitch, left);
    if (spans_[hole].size >= size) return place(hole, size);
    left.room_bytes -= reserved_bytes() - before;
    gathered = gather_free_pages(owner, size);
  }
  if (!effort.capturing) views_.trim();
  const Views::Place where = views_.create(gathered.pieces);
  return place(where, std::move(gathered.pieces), stream);
}

Block Arena::reuse_view(Bytes size, Stream stream) {
  std::vector<Piece> holes;
  Bytes free_bytes = 0;
  for (const SpanId id : spans_.holes(owner_of(stream), kSmallestUsefulHole, kMostHoles)) {
    holes.push_back({id, spans_[id].extent()});
    free_bytes += spans_[id].size;
  }
  if (free_bytes < size) return {};
  const HoleMap map(std::move(holes));
  const auto where = views_.find(map, size);
  if (!where) return {};
  return place(*where, map.pieces_under(where->view->extents, {where->offset, size}), stream);
}

Gathered Arena::gather_free_pages(Owner owner, Bytes size) const {
  std::vector<Candidate> candidates;
  for (const SpanId id : spans_.holes(owner, kSmallestUsefulHole, kMostHoles)) {
    const Extent whole = pages_.whole_pages(spans_[id].extent());
    if (whole.begin <= whole.end) candidates.push_back({id, spans_[id].extent(), whole});
  }
  return gather(std::move(candidates), size);
}

Block Arena::place(Views::Place where, std::vector<Piece> pieces, Stream stream) {
  if (spare_stitched_.empty()) {
    spare_stitched_.push_back(stitched_.size());
    stitched_.emplace_back();
  }
  const std::size_t index = spare_stitched_.back();
  spare_stitched_.pop_back();
  // Two pieces may lie in one hole. Taken from the right, the hole keeps its id for the next.
  std::sort(pieces.begin(), pieces.end(),
            [](const Piece& a, const Piece& b) { return a.extent.begin > b.extent.begin; });
  for (const Piece& piece : pieces) {
    stitched_[index].spans.push_back(spans_.take(piece.hole, piece.extent));
    live_bytes_ += piece.extent.size();
  }
  stitched_[index].view = where.view;
  views_.enter(*where.view, stream);
  return {where.view->base + where.offset, index | kStitched};
}

void Arena::free_stitched(std::size_t index, Owner owner) {
  StitchedBlock& block = stitched_[index];
  for (const SpanId span : block.spans) spans_.give(span, owner);
  block.spans.clear();
  Views::leave(*block.view);
  spare_stitched_.push_back(index);
}

// Takes just `size` bytes if one hole of another stream has them, and otherwise every hole.
bool Arena::borrow(Stream stream, Bytes size) {
  const Owner owner = owner_of(stream);
  SpanId fitting = kNoSpan;
  bool any = false;
  for (const auto& [other, other_owner] : streams_) {
    if (other == stream) continue;
    if (fitting == kNoSpan) fitting = spans_.best_fit(other_owner, size);
    any = any || spans_.best_fit(other_owner, std::min(size, kSmallestUsefulHole)) != kNoSpan;
  }
  if (!any) return false;
  // Wait for every stream, not just the hole's own. Programs use a block on a second stream
  // without `record_stream`, and count on only the first stream ever reusing it.
  for (const auto& entry : streams_) {
    if (entry.first != stream) order_after(device_, stream, entry.first);
  }
  fitting == kNoSpan ? adopt_all(owner) : adopt(fitting, size, owner);
  return true;
}

void Arena::adopt(SpanId hole, Bytes size, Owner owner) {
  spans_.give(spans_.take_front(hole, size), owner);
}

void Arena::adopt_all(Owner owner) {
  for (const auto& entry : streams_) {
    if (entry.second == owner) continue;
    for (const SpanId hole : spans_.holes(entry.second)) adopt(hole, spans_[hole].size, owner);
  }
}

Bytes Arena::missing_headroom(Bytes size) const {
  if (config_.headroom == 0) return 0;
  const auto wanted =
      static_cast<Bytes>(static_cast<double>(live_bytes_ + size) * (1 + config_.headroom));
  return wanted - std::min(wanted, reserved_bytes());
}

// Adds at least `bytes`, and returns the hole that holds them. With `extends_hole`, a hole that
// ends where the new pages begin counts towards the `bytes`.
SpanId Arena::grow(Owner owner, Bytes bytes, bool extends_hole, const Effort& effort) {
  const Bytes unit =
      effort.frugal ? kGranularity : std::min(config_.page_size, config_.min_page_size);
  SpanId gap = kNoSpan;
  Bytes growth = round_up(bytes, unit);
  for (const SpanId id : config_.expandable ? spans_.holes(kGap) : std::vector<SpanId>()) {
    const Span& left = spans_[spans_[id].left];
    const Bytes have = extends_hole && left.owner == owner ? std::min(left.size, bytes - 1) : 0;
    const Bytes need = round_up(bytes - have, unit);
    if (need <= spans_[id].size && need <= growth) std::tie(gap, growth) = std::pair(id, need);
  }
  if (growth > effort.room_bytes) throw OutOfMemory("the memory limit is reached");
  if (gap == kNoSpan) {
    const Bytes range_bytes = config_.expandable ? std::max(growth, range_bytes_) : growth;
    gap = spans_.add_range(pages_.add_range(range_bytes));
  }
  const Extent added{spans_[gap].offset, spans_[gap].offset + growth};
  pages_.add_pages(added, config_.page_size);
  return spans_.give(spans_.take(gap, added), owner);
}

void Arena::release_cache() {
  // The device is idle, so every hole may pass to one owner, where it merges with its neighbours.
  adopt_all(last_owner_);
  std::vector<std::pair<SpanId, PageStore::Page>> idle;
  std::set<Bytes> offsets;
  for (const SpanId hole : spans_.holes(last_owner_, kGranularity)) {
    const Extent whole = pages_.whole_pages(spans_[hole].extent());
    if (whole.begin >= whole.end) continue;
    for (const PageStore::Page& page : pages_.pages_under(whole)) {
      idle.emplace_back(hole, page);
      offsets.insert(page.extent.begin);
    }
  }
  views_.drop_pages(offsets);
  // From the right, so that each hole keeps its id.
  for (; !idle.empty(); idle.pop_back()) {
    const auto& [hole, page] = idle.back();
    pages_.unmap_page(page);
    spans_.give(spans_.take(hole, page.extent), kGap);
  }
  pages_.release_unmapped();
  for (const SpanId gap : spans_.holes(kGap)) {
    if (spans_[gap].left != kNoSpan || spans_[gap].right != kNoSpan) continue;
    pages_.remove_range(spans_[gap].extent());
    spans_.remove_range(gap);
  }
}

void Arena::refresh_access() {
  pages_.refresh_access();
  views_.refresh_access();
}

Bytes Arena::largest_cached_bytes() const {
  Bytes largest = 0;
  for (const auto& entry : streams_) {
    for (const SpanId hole : spans_.holes(entry.second, 512, 1)) {
      largest = std::max(largest, spans_[hole].size);
    }
  }
  return largest;
}

std::size_t Arena::records() const {
  return spans_.count() + pages_.records() + views_.records() + stitched_.size();
}

}  // namespace autotune
