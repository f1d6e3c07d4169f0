// Serves torch's CUDA allocations from the bundled allocator. It is compiled against the job's own
// torch, and uses only the parts of torch's interface that are the same in every supported version.
#include <c10/cuda/CUDAFunctions.h>
#include <torch/csrc/cuda/CUDAPluggableAllocator.h>

#include <array>
#include <atomic>
#include <map>
#include <mutex>
#include <string>

#include "autotune.h"

namespace {

namespace pluggable = torch::cuda::CUDAPluggableAllocator;
using c10::DeviceIndex;
using c10::cuda::MempoolId_t;
using StreamFilter = std::function<bool(cudaStream_t)>;

constexpr const char* kRefusal =
    " is not supported by the autotune allocator. Unset AUTOTUNE_ALLOC_CONF to use torch's own.";

void check(int status) {
  TORCH_CHECK_WITH(OutOfMemoryError, status != AT_OUT_OF_MEMORY, at_last_error());
  TORCH_CHECK(status == AT_OK, at_last_error());
}

uint64_t number(const void* pointer) { return reinterpret_cast<uint64_t>(pointer); }

// One allocator per device, made on first use and never destroyed: tensors outlive static objects.
class Devices {
 public:
  explicit Devices(std::string config) : config_(std::move(config)) {}

  at_allocator* find(DeviceIndex device) const { return by_index_.at(device).load(); }

  at_allocator* get(DeviceIndex device) {
    if (at_allocator* known = find(device)) return known;
    const std::lock_guard<std::mutex> guard(mutex_);
    if (!find(device)) {
      at_allocator* made = nullptr;
      check(at_create(config_.c_str(), device, &made));
      in_use_[count_] = made;
      ++count_;
      by_index_[device] = made;
    }
    return find(device);
  }

  // The only allocator that can hold this address.
  at_allocator* holder(const void* pointer) const {
    const int last = count_ - 1;
    for (int i = 0, owns = 0; i < last; ++i) {
      if (at_owns(in_use_[i], number(pointer), &owns) == AT_OK && owns) return in_use_[i];
    }
    return last < 0 ? nullptr : in_use_[last];
  }

  void empty_caches() const {
    for (int i = 0; i < count_; ++i) check(at_empty_cache(in_use_[i]));
  }

 private:
  static constexpr int kMostDevices = 128;

  const std::string config_;
  std::mutex mutex_;
  std::array<std::atomic<at_allocator*>, kMostDevices> by_index_{};
  std::array<at_allocator*, kMostDevices> in_use_{};
  std::atomic<int> count_{0};
};

Devices* devices = nullptr;

void* allocate_block(size_t bytes, int device, cudaStream_t stream) {
  uint64_t address = 0;
  if (bytes != 0) check(at_allocate(devices->get(device), bytes, number(stream), &address));
  return reinterpret_cast<void*>(address);
}

void free_block(void* pointer) {
  if (pointer && at_free(devices->holder(pointer), number(pointer)) != AT_OK) {
    TORCH_WARN("autotune allocator: ", at_last_error());
  }
}

template <typename StatArray>
void copy_gauge(const at_gauge& gauge, StatArray& pools) {
  auto& all = pools[0];  // The figure over all pools.
  all.current = gauge.current;
  all.peak = gauge.peak;
  all.allocated = gauge.added;
  all.freed = gauge.removed;
}

class Adapter final : public pluggable::CUDAPluggableAllocator {
 public:
  Adapter()
      : CUDAPluggableAllocator(allocate_block,
                               [](void* block, size_t, int, cudaStream_t) { free_block(block); }) {
    set_reset_fn([] { devices->empty_caches(); });
    fractions_.fill(1.0);
  }

  std::string name() override { return "autotune"; }

  // The base class would keep a second table of every block, behind a second lock.
  c10::DataPtr allocate(size_t bytes) override {
    const DeviceIndex device = c10::cuda::current_device();
    void* block = allocate_block(bytes, device, c10::cuda::getCurrentCUDAStream(device));
    return {block, block, free_block, c10::Device(c10::kCUDA, device)};
  }
  c10::DeleterFnPtr raw_deleter() const override { return free_block; }
  void* raw_alloc(size_t bytes) override {
    return raw_alloc_with_stream(bytes, c10::cuda::getCurrentCUDAStream());
  }
  void* raw_alloc_with_stream(size_t bytes, cudaStream_t stream) override {
    return allocate_block(bytes, c10::cuda::current_device(), stream);
  }
  void raw_delete(void* pointer) override { free_block(pointer); }

  void recordStream(const c10::DataPtr& data, c10::cuda::CUDAStream stream) override {
    at_allocator* holder = data.get() ? devices->holder(data.get()) : nullptr;
    if (holder) check(at_record_stream(holder, number(data.get()), number(stream.stream())));
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(DeviceIndex device) override {
    at_statistics ours{};
    if (at_allocator* allocator = devices->find(device)) check(at_get_statistics(allocator, &ours));
    c10::CachingDeviceAllocator::DeviceStats stats;
    copy_gauge(ours.blocks, stats.allocation);
    copy_gauge(ours.blocks, stats.active);
    copy_gauge(ours.allocated_bytes, stats.allocated_bytes);
    copy_gauge(ours.allocated_bytes, stats.active_bytes);
    copy_gauge(ours.requested_bytes, stats.requested_bytes);
    copy_gauge(ours.reserved_bytes, stats.reserved_bytes);
    stats.num_alloc_retries = ours.retries;
    stats.num_ooms = ours.out_of_memory_errors;
    stats.max_split_size = -1;
    return stats;
  }
  void resetPeakStats(DeviceIndex device) override {
    if (at_allocator* allocator = devices->find(device)) check(at_reset_peaks(allocator));
  }
  void resetAccumulatedStats(DeviceIndex device) override {
    if (at_allocator* allocator = devices->find(device)) check(at_reset_totals(allocator));
  }

  // cuDNN sizes its trial workspaces by this.
  void cacheInfo(DeviceIndex device, size_t* largest) override {
    size_t total = 0;
    if (*largest == 0) C10_CUDA_CHECK(cudaMemGetInfo(largest, &total));
    uint64_t cached = 0;
    check(at_largest_cached(devices->get(device), &cached));
    *largest = std::max<size_t>(*largest, cached);
  }

  void setMemoryFraction(double fraction, DeviceIndex device) override {
    check(at_set_memory_fraction(devices->get(device), fraction));
    fractions_.at(device) = fraction;
  }
  double getMemoryFraction(DeviceIndex device) override { return fractions_.at(device); }

  void enablePeerAccess(DeviceIndex device, DeviceIndex accessed) override {
    CUDAPluggableAllocator::enablePeerAccess(device, accessed);
    check(at_add_peer(devices->get(accessed), device));
  }
  cudaError_t memcpyAsync(void* to, int to_device, const void* from, int from_device, size_t bytes,
                          cudaStream_t stream, bool peers) override {
    if (peers || to_device == from_device) {
      return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream);
    }
    return cudaMemcpyPeerAsync(to, to_device, from, from_device, bytes, stream);
  }

  void beginAllocateToPool(DeviceIndex device, MempoolId_t pool, StreamFilter filter) override {
    const std::lock_guard<std::mutex> guard(filters_mutex_);
    const auto [entry, is_new] = filters_.emplace(std::pair(device, pool), std::move(filter));
    TORCH_CHECK(is_new, "this graph pool is already being captured into");
    const auto passes = [](void* context, uint64_t stream) -> int {
      return (*static_cast<StreamFilter*>(context))(reinterpret_cast<cudaStream_t>(stream));
    };
    const int status =
        at_begin_capture(devices->get(device), {pool.first, pool.second}, passes, &entry->second);
    if (status != AT_OK) filters_.erase(entry);
    check(status);
  }
  void endAllocateToPool(DeviceIndex device, MempoolId_t pool) override {
    const std::lock_guard<std::mutex> guard(filters_mutex_);
    check(at_end_capture(devices->get(device), {pool.first, pool.second}));
    filters_.erase({device, pool});
  }
  void releasePool(DeviceIndex device, MempoolId_t pool) override {
    check(at_release_pool(devices->get(device), {pool.first, pool.second}));
  }

  bool isHistoryEnabled() override { return false; }
  c10::cuda::CUDACachingAllocator::ShareableHandle shareIpcHandle(void*) override {
    TORCH_CHECK(false, "Sending a CUDA tensor to another process", kRefusal);
  }
  std::shared_ptr<void> getIpcDevPtr(std::string) override {
    TORCH_CHECK(false, "Receiving a CUDA tensor from another process", kRefusal);
  }
  std::shared_ptr<c10::cuda::CUDACachingAllocator::AllocatorState> getCheckpointState(
      DeviceIndex, MempoolId_t) override {
    TORCH_CHECK(false, "torch.compile(mode=\"reduce-overhead\")", kRefusal);
  }

 private:
  std::array<double, 128> fractions_;
  std::mutex filters_mutex_;
  std::map<std::pair<DeviceIndex, MempoolId_t>, StreamFilter> filters_;
};

}  // namespace

// Returns null, or why the allocator could not be swapped in. Touches no driver.
extern "C" AT_API const char* at_torch_install(const char* config) {
  try {
    devices = new Devices(config);
    const auto* adapter = new std::shared_ptr<Adapter>(new Adapter);
    pluggable::changeCurrentAllocator(*adapter);
    // torch.accelerator finds its allocator here instead.
    c10::SetAllocator(c10::kCUDA, adapter->get(), 1);
    return nullptr;
  } catch (const c10::Error& error) {
    return (new std::string(error.what_without_backtrace()))->c_str();
  }
}

extern "C" AT_API uint64_t at_torch_slow_path_nanoseconds(int device) {
  at_statistics statistics{};
  if (at_allocator* allocator = devices->find(device)) at_get_statistics(allocator, &statistics);
  return statistics.slow_path_nanoseconds;
}
