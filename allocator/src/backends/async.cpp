// The `async` backend: a stream-ordered memory pool of the driver's, which does all the placing.
#include <optional>

#include "backends/backends.hpp"

namespace autotune {
namespace {

class AsyncBackend final : public Backend {
 public:
  AsyncBackend(Device& device, const Config& config, const Events& events)
      : device_(device), events_(events), release_threshold_bytes_(config.release_threshold) {}

  Block reuse(Bytes, Stream) override { return {}; }

  Block obtain(Bytes bytes, Stream stream, const Effort& effort) override {
    if (!pool_) pool_ = device_.create_pool(release_threshold_bytes_);
    // The driver trims by itself. What it grew by for a refused request must not raise the limit.
    const Bytes room_bytes = effort.room.allowed_bytes();
    if (room_bytes != kUnlimited) {
      reserved_bytes_ = std::min(reserved_bytes_, device_.pool_reserved_bytes(*pool_));
    }
    // The driver cannot be told of a limit, nor asked whether a request fits in its cache.
    const Bytes allowed_bytes = reserved_bytes_ + std::min(room_bytes, ~reserved_bytes_);
    const Address address = device_.pool_allocate(*pool_, bytes, stream);
    try {
      const Bytes now_bytes = device_.pool_reserved_bytes(*pool_);
      if (now_bytes > allowed_bytes) throw OutOfMemory("the memory limit is reached");
      reserved_bytes_ = now_bytes;
    } catch (...) {
      device_.pool_free(*pool_, address, stream);
      throw;
    }
    ++blocks_;
    events_.tell(AT_SEGMENT_ADDED, address, placed_bytes(bytes), stream);
    return {address, 0};
  }

  void free(Block block, Bytes bytes, Stream stream) override {
    device_.pool_free(*pool_, block.address, stream);
    --blocks_;
    events_.tell(AT_SEGMENT_REMOVED, block.address, placed_bytes(bytes), stream);
  }

  void release_cache(Release, Room&) override {
    if (!pool_) return;
    device_.synchronize();
    device_.trim_pool(*pool_);
    reserved_bytes_ = device_.pool_reserved_bytes(*pool_);
    if (blocks_ == 0) {
      device_.destroy_pool(*pool_);
      pool_.reset();
    }
  }

  // The driver does not say what it holds for small blocks.
  Footprint footprint() const override { return {{}, {reserved_bytes_, pool_ ? 1u : 0u}}; }
  Bytes placed_bytes(Bytes bytes) const override { return round_up(bytes, 512); }

 private:
  Device& device_;
  const Events& events_;
  const Bytes release_threshold_bytes_;
  std::optional<DriverPool> pool_;
  Bytes reserved_bytes_ = 0;
  std::size_t blocks_ = 0;
};

}  // namespace

std::unique_ptr<Backend> make_async_backend(Device& device, const Config& config,
                                            const Events& events) {
  return std::make_unique<AsyncBackend>(device, config, events);
}

}  // namespace autotune
