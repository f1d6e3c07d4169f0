// The `async` backend: stream-ordered memory pools of the driver's, which does all the placing.
// Each stream has its own. A shared one would hand a stream bytes that a third may still read.
#include <map>

#include "backends/backends.hpp"

namespace autotune {
namespace {

class AsyncBackend final : public Backend {
 public:
  AsyncBackend(Device& device, const Config& config, const Events& events)
      : device_(device), events_(events), release_threshold_bytes_(config.release_threshold) {}

  Block reuse(Bytes, Stream) override { return {}; }

  Block obtain(Bytes bytes, Stream stream, const Effort& effort) override {
    if (pools_.count(stream) == 0) {
      pools_.emplace(stream, StreamPool{device_.create_pool(release_threshold_bytes_)});
    }
    StreamPool& own = pools_[stream];
    refuse_hopeless_growth(device_, bytes - std::min(bytes, own.reserved_bytes));
    // The driver trims by itself. What it grew by for a refused request must not raise the limit.
    for (auto& [_, each] : pools_) {
      each.reserved_bytes = std::min(each.reserved_bytes, device_.pool_reserved_bytes(each.pool));
    }
    const Bytes room_bytes = effort.room.allowed_bytes();
    // The driver cannot be told of a limit, nor asked whether a request fits in its cache.
    const Bytes allowed_bytes = own.reserved_bytes + std::min(room_bytes, ~own.reserved_bytes);
    const Address address = device_.pool_allocate(own.pool, bytes, stream);
    try {
      const Bytes now_bytes = device_.pool_reserved_bytes(own.pool);
      if (now_bytes > allowed_bytes) throw OutOfMemory("the memory limit is reached");
      own.reserved_bytes = now_bytes;
    } catch (...) {
      device_.pool_free(own.pool, address, stream);
      throw;
    }
    ++own.blocks;
    events_.tell(AT_SEGMENT_ADDED, address, placed_bytes(bytes), stream);
    return {address, 0};
  }

  void free(Block block, Bytes bytes, Stream stream) override {
    StreamPool& own = pools_.at(stream);
    device_.pool_free(own.pool, block.address, stream);
    --own.blocks;
    events_.tell(AT_SEGMENT_REMOVED, block.address, placed_bytes(bytes), stream);
  }

  void release_cache(Release, Room&) override {
    if (pools_.empty()) return;
    device_.synchronize();
    for (auto entry = pools_.begin(); entry != pools_.end();) {
      StreamPool& each = entry->second;
      device_.trim_pool(each.pool);
      each.reserved_bytes = device_.pool_reserved_bytes(each.pool);
      if (each.blocks == 0) device_.destroy_pool(each.pool);
      entry = each.blocks == 0 ? pools_.erase(entry) : std::next(entry);
    }
  }

  // The driver does not say what it holds for small blocks.
  Footprint footprint() const override {
    Footprint all{{}, {0, pools_.size()}};
    for (const auto& entry : pools_) all.large.bytes += entry.second.reserved_bytes;
    return all;
  }
  Bytes placed_bytes(Bytes bytes) const override { return round_up(bytes, 512); }

 private:
  struct StreamPool {
    DriverPool pool = 0;
    Bytes reserved_bytes = 0;
    std::size_t blocks = 0;
  };

  Device& device_;
  const Events& events_;
  const Bytes release_threshold_bytes_;
  std::map<Stream, StreamPool> pools_;
};

}  // namespace

std::unique_ptr<Backend> make_async_backend(Device& device, const Config& config,
                                            const Events& events) {
  return std::make_unique<AsyncBackend>(device, config, events);
}

}  // namespace autotune
