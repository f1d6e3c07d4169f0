// Puts the model in the state in which a snapshot's history begins.
#include <algorithm>
#include <numeric>
#include <utility>

#include "models/native.hpp"

namespace autotune::native {
namespace {

using PoolKey = std::pair<Stream, bool>;

std::vector<std::size_t> order_by_address(const std::vector<Address>& addresses) {
  std::vector<std::size_t> order(addresses.size());
  std::iota(order.begin(), order.end(), 0);
  std::sort(order.begin(), order.end(),
            [&](auto a, auto b) { return addresses[a] < addresses[b]; });
  return order;
}

}  // namespace

std::vector<Block*> Model::start_from(const Trace& trace) {
  const std::vector<Address>& addresses = trace.inherited_addresses;
  std::vector<Block*> inherited(addresses.size());
  std::vector<StartSegment> segments = trace.start_segments;
  std::sort(segments.begin(), segments.end(),
            [](const auto& a, const auto& b) { return a.address < b.address; });
  if (!could_have_made(segments)) return inherited;

  const std::vector<std::size_t> order = order_by_address(addresses);
  auto next = order.begin();
  std::map<PoolKey, Address> lowest;
  for (const StartSegment& segment : segments) {
    const auto base = lowest.try_emplace({segment.stream, segment.small}, segment.address).first;
    Block* rest = adopt_segment(segment, base->second);
    const Address end = segment.address + segment.bytes;
    while (next != order.end() && addresses[*next] < end) {
      const std::size_t block = *next++;
      const Address address = addresses[block];
      const Address limit = next == order.end() ? end : std::min(end, addresses[*next]);
      const Bytes bytes = trace.block_bytes[block];
      if (!rest || address < segment.address || bytes == 0 || bytes > limit - address) continue;
      const Bytes gap_bytes = rest->bytes - (end - address);
      inherited[block] = adopt_block(rest, gap_bytes, bytes, limit - address);
    }
    if (rest) cache(rest);
  }
  return inherited;
}

bool Model::could_have_made(const std::vector<StartSegment>& segments) const {
  std::map<PoolKey, Address> lowest;
  Address previous_end = 0;
  Bytes total = 0;
  for (const StartSegment& segment : segments) {
    if (segment.expandable != (options_.expandable != 0)) return false;
    if (segment.address < previous_end) return false;
    previous_end = segment.address + segment.bytes;
    total += segment.bytes;
    if (!segment.expandable) continue;
    const Bytes page = segment.small ? kGranularity : options_.large_segment_bytes;
    const Address base =
        lowest.try_emplace({segment.stream, segment.small}, segment.address).first->second;
    const bool on_pages = (segment.address - base) % page == 0 && segment.bytes % page == 0;
    if (!on_pages || previous_end - base > range_bytes()) return false;
  }
  return total <= std::min(card_bytes_, options_.limit_bytes);
}

// Returns the free block that ends where the segment does.
Block* Model::adopt_segment(const StartSegment& segment, Address lowest_address) {
  Pool& pool = pool_for(segment.stream, segment.small);
  if (!segment.expandable) {
    Block* block = blocks_.new_segment(pool, device_.allocate_plain(segment.bytes), segment.bytes);
    block->address = segment.address;
    add_reserved(segment.bytes);
    return block;
  }
  // A snapshot lists each mapped run of a range as a segment, and not where the range begins.
  Block* tail = pool.unmapped.empty() ? new_range(pool) : *pool.unmapped.rbegin();
  Blocks::unindex(tail);
  const Bytes gap_bytes =
      (segment.address - lowest_address) - (tail->address - tail->device_address);
  if (gap_bytes != 0) Blocks::index(blocks_.cut_front(tail, gap_bytes));
  return map_front(tail, segment.bytes);
}

// Carves a block out of `rest`, `gap_bytes` in and `room_bytes` short of whatever comes next.
// `rest` becomes what lies behind the block, or null.
Block* Model::adopt_block(Block*& rest, Bytes gap_bytes, Bytes bytes, Bytes room_bytes) {
  if (gap_bytes != 0) cache(blocks_.cut_front(rest, gap_bytes));
  bytes = std::min(round_request(bytes), room_bytes);
  if (!worth_splitting(*rest->pool, 0, room_bytes - bytes)) bytes = room_bytes;
  Block* block =
      bytes < rest->bytes ? blocks_.cut_front(rest, bytes) : std::exchange(rest, nullptr);
  block->allocated = true;
  allocated_bytes_ += bytes;
  return block;
}

}  // namespace autotune::native
