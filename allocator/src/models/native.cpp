#include "models/native.hpp"

#include <algorithm>

namespace autotune::native {
namespace {

constexpr Bytes kOwnSegmentBytes = 10 * MiB;  // From here on a request gets a segment to itself.

int floor_log2(Bytes bytes) { return 63 - __builtin_clzll(bytes); }

TieRule tie_rule(std::uint64_t torch_release) {
  if (torch_release >= 214) return TieRule::kOldestSegment;
  return torch_release >= 212 ? TieRule::kOldestBlock : TieRule::kLowestAddress;
}

Bytes with_unmapped_successor(const Block* block) {
  return block->bytes + (block->next && !block->next->mapped ? block->next->bytes : 0);
}

}  // namespace

Model::Model(Device& device, const at_native_options& options)
    : device_(device), options_(options), card_bytes_(device.card_memory().total_bytes) {}

Block* Model::allocate(Bytes bytes, Stream stream) {
  const Bytes rounded = round_request(bytes);
  Pool& pool = pool_for(stream, rounded <= kLargestSmallBytes);
  Block* block = take_cached(pool, rounded);
  return hand_out(block ? block : obtain(pool, rounded), rounded);
}

void Model::free(Block* block) {
  allocated_bytes_ -= block->bytes;
  block->allocated = false;
  blocks_.merge_neighbours(block);
  cache(block);
}

void Model::empty_cache() {
  for (auto& [key, pool] : pools_) {
    for (Block* block : std::vector<Block*>(pool.free.begin(), pool.free.end())) {
      if (options_.expandable) {
        pool.free.erase(block);
        unmap_whole_pages(block);
      } else if (block->whole_segment()) {
        release_segment(block);
      }
    }
  }
}

Pool& Model::pool_for(Stream stream, bool small) {
  return pools_.try_emplace({stream, small}, small, tie_rule(options_.torch_release)).first->second;
}

Bytes Model::round_request(Bytes bytes) const {
  const int log2 = floor_log2(bytes);
  const Bytes divisions = options_.divisions[std::clamp(log2 - 20, 0, 15)];
  const bool divided = divisions > 1 && bytes > kMinBlockBytes * divisions;
  return round_up(bytes, divided ? (Bytes{1} << log2) / divisions : kMinBlockBytes);
}

Block* Model::take_cached(Pool& pool, Bytes bytes) {
  if (!pool.small) ++large_lookups_;
  auto best = pool.free.lower_bound(bytes);
  if (best == pool.free.end()) return nullptr;
  // A block that could grow is kept for a request that needs it to.
  for (auto next = std::next(best); options_.expandable && next != pool.free.end(); ++next) {
    if (with_unmapped_successor(*next) >= with_unmapped_successor(*best)) break;
    best = next;
  }
  Block* block = *best;
  const Bytes too_large = bytes < options_.max_split_bytes
                              ? options_.max_split_bytes
                              : bytes + options_.max_non_split_rounding_bytes;
  if (block->bytes >= too_large) return nullptr;
  pool.free.erase(best);
  return block;
}

Block* Model::obtain(Pool& pool, Bytes bytes) {
  collect_garbage();
  Block* block = grow(pool, bytes);
  if (!block && release_oversize(pool, bytes)) block = grow(pool, bytes);
  if (block) return block;
  ++retries_;
  empty_cache();
  block = grow(pool, bytes);
  if (!block) throw OutOfMemory("the card is full");
  return block;
}

Block* Model::grow(Pool& pool, Bytes bytes) {
  const Bytes segment_bytes =
      bytes < kOwnSegmentBytes ? page_bytes(pool) : round_up(bytes, kGranularity);
  // Torch tests the fraction against a whole segment even where it would map only a shortfall.
  if (reserved_bytes_ + segment_bytes > options_.limit_bytes) return nullptr;
  if (options_.expandable) return expand(pool, bytes);
  if (segment_bytes > card_bytes_ - reserved_bytes_) return nullptr;
  add_reserved(segment_bytes);
  return blocks_.new_segment(pool, device_.allocate_plain(segment_bytes), segment_bytes);
}

Block* Model::hand_out(Block* block, Bytes bytes) {
  if (worth_splitting(*block->pool, bytes, block->bytes - bytes)) {
    Block* rest = block;
    block = blocks_.cut_front(rest, bytes);
    cache(rest);
  }
  block->allocated = true;
  allocated_bytes_ += block->bytes;
  return block;
}

bool Model::worth_splitting(const Pool& pool, Bytes bytes, Bytes rest_bytes) const {
  if (pool.small || options_.expandable) return rest_bytes >= kMinBlockBytes;
  return bytes < options_.max_split_bytes && rest_bytes > kLargestSmallBytes;
}

void Model::cache(Block* block) {
  block->freed_at_lookup = large_lookups_;
  Blocks::index(block);
}

void Model::add_reserved(Bytes bytes) {
  reserved_bytes_ += bytes;
  peak_reserved_bytes_ = std::max(peak_reserved_bytes_, reserved_bytes_);
}

void Model::release_segment(Block* block) {
  device_.free_plain(block->device_address, block->bytes);
  reserved_bytes_ -= block->bytes;
  Blocks::unindex(block);
  blocks_.drop(block);
}

// Frees one block that is large enough, or else oversize ones from the largest down.
bool Model::release_oversize(Pool& pool, Bytes bytes) {
  if (options_.max_split_bytes == kUnlimited || options_.expandable) return false;
  const Bytes wanted = std::max(bytes, options_.max_split_bytes);
  const auto enough = pool.free.lower_bound(wanted);
  std::vector<Block*> candidates(pool.free.lower_bound(options_.max_split_bytes), enough);
  if (enough != pool.free.end()) candidates.push_back(*enough);
  Bytes released = 0;
  for (auto block = candidates.rbegin(); block != candidates.rend() && released < wanted; ++block) {
    if (!(*block)->whole_segment()) continue;
    released += (*block)->bytes;
    release_segment(*block);
  }
  return released >= wanted;
}

void Model::collect_garbage() {
  const double threshold = options_.garbage_collection_threshold;
  if (threshold <= 0 || options_.limit_bytes == kUnlimited || options_.expandable) return;
  const auto target = static_cast<Bytes>(threshold * static_cast<double>(options_.limit_bytes));
  while (reserved_bytes_ > target) {
    std::vector<Block*> idle;
    std::uint64_t total_age = 0;
    for (auto& [key, pool] : pools_) {
      if (pool.small) continue;
      for (Block* block : pool.free) {
        if (!block->whole_segment()) continue;
        idle.push_back(block);
        total_age += large_lookups_ - block->freed_at_lookup;
      }
    }
    if (idle.empty()) return;
    for (Block* block : idle) {
      const std::uint64_t age = large_lookups_ - block->freed_at_lookup;
      if (age * idle.size() >= total_age) release_segment(block);
    }
  }
}

}  // namespace autotune::native
