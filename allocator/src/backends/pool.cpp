// The `pool` and `managed` backends, after MXNet: whole blocks in buckets, never split or merged.
#include <map>
#include <vector>

#include "backends/backends.hpp"
#include "placement/rounding.hpp"

namespace autotune {
namespace {

// The driver packs small blocks together, and rounds the others to its granularity.
Bytes footprint(Bytes size) { return size > MiB ? round_up(size, kGranularity) : size; }

class PoolBackend final : public Backend {
 public:
  PoolBackend(Device& device, const Config& config)
      : device_(device), config_(config), round_{config.round_cutoff, config.min_block} {}

  Block reuse(Bytes bytes, Stream stream) override {
    const auto bucket = buckets_.find({footprint(round_(bytes)), stream});
    if (bucket == buckets_.end() || bucket->second.empty()) return {};
    const Block block{bucket->second.back(), bucket->first.first};
    bucket->second.pop_back();
    return block;
  }

  Block obtain(Bytes bytes, Stream stream, const Effort& effort) override {
    const Bytes size = footprint(round_(bytes));
    if (size > effort.room_bytes) throw OutOfMemory("the memory limit is reached");
    const Address address = config_.backend == BackendKind::kManaged
                                ? allocate_managed(size, stream)
                                : device_.allocate_plain(size);
    reserved_bytes_ += size;
    ++blocks_;
    return {address, size};
  }

  void free(Block block, Bytes, Stream stream) override {
    buckets_[{block.token, stream}].push_back(block.address);
  }

  void release_cache() override {
    for (auto bucket = buckets_.begin(); bucket != buckets_.end();
         bucket = buckets_.erase(bucket)) {
      const Bytes size = bucket->first.first;
      for (auto& idle = bucket->second; !idle.empty(); idle.pop_back()) {
        device_.free_plain(idle.back(), size);
        reserved_bytes_ -= size;
        --blocks_;
      }
    }
  }

  Bytes reserved_bytes() const override { return reserved_bytes_; }
  std::size_t bookkeeping_records() const override { return buckets_.size() + blocks_; }

 private:
  // Asking for more managed memory than the card has free can hang it. Blocks that are not yet
  // touched still show as free, so the budget only ever shrinks, and it keeps a margin.
  Address allocate_managed(Bytes size, Stream stream) {
    const CardMemory card = device_.card_memory();
    managed_budget_bytes_ = std::min(managed_budget_bytes_, card.free_bytes + reserved_bytes_);
    if (reserved_bytes_ + size + card.total_bytes / 32 > managed_budget_bytes_) {
      throw OutOfMemory("managed memory would spill to the host");
    }
    return device_.allocate_managed(size, {config_.prefetch, config_.prefer_device}, stream);
  }

  Device& device_;
  const Config config_;
  const Rounding round_;
  std::map<std::pair<Bytes, Stream>, std::vector<Address>> buckets_;
  Bytes reserved_bytes_ = 0;
  Bytes managed_budget_bytes_ = kUnlimited;
  std::size_t blocks_ = 0;
};

}  // namespace

std::unique_ptr<Backend> make_pool_backend(Device& device, const Config& config) {
  return std::make_unique<PoolBackend>(device, config);
}

}  // namespace autotune
