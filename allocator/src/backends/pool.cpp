// The `pool` and `managed` backends, after MXNet: whole blocks in buckets, never split or merged.
#include <map>
#include <vector>

#include "backends/backends.hpp"
#include "placement/rounding.hpp"

namespace autotune {
namespace {

class PoolBackend final : public Backend {
 public:
  PoolBackend(Device& device, const Config& config, const Events& events)
      : device_(device),
        events_(events),
        config_(config),
        round_{config.round_cutoff, config.min_block} {}

  Block reuse(Bytes bytes, Stream stream) override {
    const auto bucket = buckets_.find({placed_bytes(bytes), stream});
    if (bucket == buckets_.end() || bucket->second.empty()) return {};
    const Block block{bucket->second.back(), bucket->first.first};
    bucket->second.pop_back();
    return block;
  }

  Block obtain(Bytes bytes, Stream stream, const Effort& effort) override {
    const Bytes size = placed_bytes(bytes);
    if (size > effort.room.allowed_bytes()) throw OutOfMemory("the memory limit is reached");
    const Address address = config_.backend == BackendKind::kManaged
                                ? allocate_managed(size, stream)
                                : device_.allocate_plain(size);
    part_for(size).bytes += size;
    ++part_for(size).segments;
    events_.tell(AT_SEGMENT_ADDED, address, size, stream);
    return {address, size};
  }

  void free(Block block, Bytes, Stream stream) override {
    buckets_[{block.token, stream}].push_back(block.address);
  }

  void release_cache(Release, Room&) override {
    for (auto bucket = buckets_.begin(); bucket != buckets_.end();
         bucket = buckets_.erase(bucket)) {
      const auto [size, stream] = bucket->first;
      for (auto& idle = bucket->second; !idle.empty(); idle.pop_back()) {
        device_.free_plain(idle.back(), size);
        part_for(size).bytes -= size;
        --part_for(size).segments;
        events_.tell(AT_SEGMENT_REMOVED, idle.back(), size, stream);
      }
    }
  }

  Footprint footprint() const override { return held_; }

  // The driver packs small blocks together, and rounds the others to its granularity.
  Bytes placed_bytes(Bytes bytes) const override {
    const Bytes size = round_(bytes);
    return size > kLargestSmallBlock ? round_up(size, kGranularity) : size;
  }

  std::vector<Run> runs() const override {
    std::vector<Run> found;
    for (const auto& [bucket, idle] : buckets_) {
      const auto [size, stream] = bucket;
      for (const Address address : idle) {
        found.push_back({address, size, stream, size <= kLargestSmallBlock, false});
      }
    }
    return found;
  }

  std::size_t bookkeeping_records() const override {
    return buckets_.size() + held_.small.segments + held_.large.segments;
  }

 private:
  Footprint::Part& part_for(Bytes size) {
    return size > kLargestSmallBlock ? held_.large : held_.small;
  }

  // Asking for more managed memory than the card has free can hang it. Blocks that are not yet
  // touched still show as free, so the budget only ever shrinks, and it keeps a margin.
  Address allocate_managed(Bytes size, Stream stream) {
    const CardMemory card = device_.card_memory();
    managed_budget_bytes_ = std::min(managed_budget_bytes_, card.free_bytes + held_.card_bytes());
    if (held_.card_bytes() + size + card.total_bytes / 32 > managed_budget_bytes_) {
      throw OutOfMemory("managed memory would spill to the host");
    }
    return device_.allocate_managed(size, {config_.prefetch, config_.prefer_device}, stream);
  }

  Device& device_;
  const Events& events_;
  const Config config_;
  const Rounding round_;
  std::map<std::pair<Bytes, Stream>, std::vector<Address>> buckets_;
  Footprint held_;
  Bytes managed_budget_bytes_ = kUnlimited;
};

}  // namespace

std::unique_ptr<Backend> make_pool_backend(Device& device, const Config& config,
                                           const Events& events) {
  return std::make_unique<PoolBackend>(device, config, events);
}

}  // namespace autotune
