// The `vmm` backend: two arenas, so that small blocks never pin the pages that large ones stitch.
#include "backends/arena.hpp"
#include "backends/backends.hpp"
#include "placement/rounding.hpp"

namespace autotune {
namespace {

constexpr Bytes kLargestSmallBlock = MiB;

Config small_arena_config(Config config) {
  config.page_size = kGranularity;
  config.stitch_threshold = kUnlimited;
  config.expandable = true;
  config.headroom = 0;
  return config;
}

class VmmBackend final : public Backend {
 public:
  VmmBackend(Device& device, const Config& config)
      : device_(device),
        round_{config.round_cutoff, config.min_block},
        arenas_{{device, small_arena_config(config), device.growth_range_bytes() / 16},
                {device, config, device.growth_range_bytes()}} {}

  Block reuse(Bytes bytes, Stream stream) override {
    const Bytes size = round_(bytes);
    return arena_for(size).reuse(size, stream);
  }

  Block obtain(Bytes bytes, Stream stream, const Effort& effort) override {
    const Bytes size = round_(bytes);
    return arena_for(size).obtain(size, stream, effort);
  }

  void free(Block block, Bytes bytes, Stream stream) override {
    const Bytes size = round_(bytes);
    arena_for(size).free(block, size, stream);
  }

  void release_cache() override {
    device_.synchronize();
    for (Arena& arena : arenas_) arena.release_cache();
  }

  void refresh_access() override {
    for (Arena& arena : arenas_) arena.refresh_access();
  }

  Bytes reserved_bytes() const override {
    return arenas_[0].reserved_bytes() + arenas_[1].reserved_bytes();
  }
  Bytes largest_cached_bytes() const override { return arenas_[1].largest_cached_bytes(); }
  std::size_t bookkeeping_records() const override {
    return arenas_[0].records() + arenas_[1].records();
  }

 private:
  Arena& arena_for(Bytes size) { return size > kLargestSmallBlock ? arenas_[1] : arenas_[0]; }

  Device& device_;
  const Rounding round_;
  Arena arenas_[2];
};

}  // namespace

std::unique_ptr<Backend> make_vmm_backend(Device& device, const Config& config) {
  return std::make_unique<VmmBackend>(device, config);
}

}  // namespace autotune
