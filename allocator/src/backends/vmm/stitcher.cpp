#include "backends/vmm/stitcher.hpp"

namespace autotune {
namespace {

// Cutting a piece out of its hole and merging it back costs about three look-ups.
constexpr std::uint64_t kStepsPerPiece = 3;

}  // namespace

Block Stitcher::reuse_view(Bytes size, Stream stream) {
  const auto window = views.find(heap_.owner_of(stream), size);
  return window ? place(*window, size, stream) : Block{};
}

Block Stitcher::reuse_spilled_view(Bytes card_bytes, Bytes size, Stream stream) {
  const Owner owner = heap_.owner_of(stream);
  const auto window = card_bytes == 0 ? views.find(Heap::owner_in(Memory::kHost, owner), size)
                                      : views.find_spilled(owner, card_bytes, size);
  return window ? place(*window, size, stream) : Block{};
}

Gathered Stitcher::gather(Owner owner, Bytes size, RaggedEnds ends) {
  Gatherer gatherer(size);
  heap_.spans.visit_holes(owner, kSmallestUsefulHole, [&](SpanId id) {
    ++search_steps_;
    const Extent hole = heap_.spans[id].extent(), whole = heap_.pages.whole_pages(hole);
    const Extent usable{ends.front ? hole.begin : whole.begin, ends.back ? hole.end : whole.end};
    return whole.begin <= whole.end && gatherer.offer({id, usable, whole});
  });
  return gatherer.result();
}

Block Stitcher::stitch(Gathered gathered, Stream stream) {
  if (gathered.pieces.size() == 1) {
    return place({nullptr, 0, std::move(gathered.pieces)}, gathered.size, stream);
  }
  return place(views.create(std::move(gathered.pieces)), gathered.size, stream);
}

Block Stitcher::place(const Window& window, Bytes size, Stream stream) {
  if (spare_.empty()) {
    spare_.push_back(blocks_.size());
    blocks_.emplace_back();
  }
  const std::size_t index = spare_.back();
  spare_.pop_back();
  Stitched& block = blocks_[index];
  block.view = window.view;
  block.host_bytes = 0;
  for (const auto& [hole, extent] : window.pieces) {
    // An earlier piece may have been cut from the same hole.
    const Span& span = heap_.spans[hole];
    const bool intact = extent.begin - span.offset < span.size;
    block.spans.push_back(heap_.spans.take(intact ? hole : heap_.spans.at(extent.begin), extent));
    if (heap_.pages.memory_at(extent.begin) == Memory::kHost) block.host_bytes += extent.size();
  }
  spilled_bytes_ += block.host_bytes;
  search_steps_ += kStepsPerPiece * window.pieces.size();
  if (window.view) views.enter(window, size);
  const Address address = window.view ? window.view->base + window.offset
                                      : heap_.pages.address(window.pieces[0].extent.begin);
  tell_of_pieces(AT_UNMAPPED, block);
  events_.tell(AT_SEGMENT_ADDED, address, size, stream);
  return {address, index | kTokenBit};
}

void Stitcher::free(Block freed, Bytes size, Stream stream) {
  const std::size_t index = freed.token ^ kTokenBit;
  Stitched& block = blocks_[index];
  events_.tell(AT_SEGMENT_REMOVED, freed.address, size, stream);
  tell_of_pieces(AT_MAPPED, block);
  const Owner owner = heap_.owner_of(stream);
  for (const SpanId span : block.spans) {
    heap_.give(span, Heap::owner_in(heap_.pages.memory_at(heap_.spans[span].offset), owner));
  }
  block.spans.clear();
  spilled_bytes_ -= block.host_bytes;
  if (block.view) Views::leave(*block.view);
  spare_.push_back(index);
}

void Stitcher::tell_of_pieces(at_action action, const Stitched& block) const {
  if (!events_.observed()) return;
  for (const SpanId id : block.spans) {
    const Span& span = heap_.spans[id];
    if (heap_.pages.memory_at(span.offset) == Memory::kHost) continue;
    events_.tell(action, heap_.pages.address(span.offset), span.size);
  }
}

std::vector<Extent> Stitcher::pieces_of(Block block) const {
  std::vector<Extent> pieces;
  for (const SpanId id : blocks_[block.token ^ kTokenBit].spans) {
    pieces.push_back(heap_.spans[id].extent());
  }
  return pieces;
}

std::vector<Extent> Stitcher::all_pieces() const {
  std::vector<Extent> pieces;
  for (const Stitched& block : blocks_) {
    for (const SpanId id : block.spans) pieces.push_back(heap_.spans[id].extent());
  }
  return pieces;
}

}  // namespace autotune
