// The part of torch's interface that concerns private pools, which torch's own allocator serves.
#pragma once

#include <torch/csrc/cuda/CUDAPluggableAllocator.h>

#include "dispatch.hpp"

namespace autotune_torch {

// The base answers whatever a newer torch adds to the interface.
class PoolForwarding : public torch::cuda::CUDAPluggableAllocator::CUDAPluggableAllocator {
 public:
  PoolForwarding() : CUDAPluggableAllocator(nullptr, nullptr), torchs_(dispatch->torchs) {}

  void beginAllocateToPool(DeviceIndex device, MempoolId_t pool, StreamFilter filter) override {
    torchs_.beginAllocateToPool(device, pool, filter);
    dispatch->on(device).routes.begin(pool, std::move(filter));
    dispatch->on(device).brief();
  }
  void endAllocateToPool(DeviceIndex device, MempoolId_t pool) override {
    dispatch->on(device).routes.end(pool);
    dispatch->on(device).brief();
    torchs_.endAllocateToPool(device, pool);
  }
  void releasePool(DeviceIndex device, MempoolId_t pool) override {
    torchs_.releasePool(device, pool);
  }
  int getPoolUseCount(DeviceIndex device, MempoolId_t pool) override {
    return torchs_.getPoolUseCount(device, pool);
  }

  // Cudagraph trees use these three.
  bool checkPoolLiveAllocations(DeviceIndex device, MempoolId_t pool,
                                const std::unordered_set<void*>& expected) override {
    return torchs_.checkPoolLiveAllocations(device, pool, expected);
  }
  std::shared_ptr<caching::AllocatorState> getCheckpointState(DeviceIndex device,
                                                              MempoolId_t pool) override {
    return torchs_.getCheckpointState(device, pool);
  }
  caching::CheckpointDelta setCheckpointPoolState(
      DeviceIndex device, std::shared_ptr<caching::AllocatorState> state) override {
    caching::CheckpointDelta delta;
    dispatch->change_torchs([&] { delta = torchs_.setCheckpointPoolState(device, state); });
    for (c10::DataPtr& data : delta.dataptrs_allocd) adopt(data);
    return delta;
  }

#if AT_TORCH_RELEASE >= 211
  void createOrIncrefPool(DeviceIndex device, MempoolId_t pool,
                          std::shared_ptr<CUDAAllocator> source) override {
    torchs_.createOrIncrefPool(device, pool, std::move(source));
  }
  void setUseOnOOM(DeviceIndex device, MempoolId_t pool, bool lends) override {
    torchs_.setUseOnOOM(device, pool, lends);
    dispatch->on(device).routes.set_lends(pool, lends);
  }
#elif AT_TORCH_RELEASE >= 208
  void createOrIncrefPool(DeviceIndex device, MempoolId_t pool, CUDAAllocator* source) override {
    torchs_.createOrIncrefPool(device, pool, source);
  }
  void setUseOnOOM(DeviceIndex device, MempoolId_t pool) override {
    torchs_.setUseOnOOM(device, pool);
    dispatch->on(device).routes.set_lends(pool, true);
  }
#else
  void ensureExistsAndIncrefPool(DeviceIndex device, MempoolId_t pool) override {
    torchs_.ensureExistsAndIncrefPool(device, pool);
  }
#endif

#if AT_TORCH_RELEASE >= 210
  void setNoSplit(DeviceIndex device, MempoolId_t pool) override {
    torchs_.setNoSplit(device, pool);
  }
  std::vector<caching::StreamSegmentSize> getExpandableSegmentSizes(DeviceIndex device) override {
    return torchs_.getExpandableSegmentSizes(device);
  }
#endif

#if AT_TORCH_RELEASE >= 213
  void markCaptureBegin(DeviceIndex device) override {
    torchs_.markCaptureBegin(device);
    dispatch->on(device).routes.count_capture(1);
    dispatch->on(device).brief();
  }
  void markCaptureEnd(DeviceIndex device) override {
    torchs_.markCaptureEnd(device);
    dispatch->on(device).routes.count_capture(-1);
    dispatch->on(device).brief();
  }
  c10::DataPtr allocateWithAddress(size_t bytes, void* address) override {
    c10::DataPtr data;
    dispatch->change_torchs([&] { data = torchs_.allocateWithAddress(bytes, address); });
    adopt(data);
    return data;
  }
#endif

#if AT_TORCH_RELEASE >= 216
  void restoreExpandableSegment(DeviceIndex device, cudaStream_t stream, MempoolId_t pool,
                                bool small, size_t address, size_t reserved_bytes,
                                size_t page_bytes, caching::Expandable_Segments_Handle_Type handles,
                                const std::vector<std::pair<size_t, size_t>>& mapped) override {
    dispatch->change_torchs([&] {
      torchs_.restoreExpandableSegment(device, stream, pool, small, address, reserved_bytes,
                                       page_bytes, handles, mapped);
    });
  }
#endif

 protected:
  caching::CUDAAllocator& torchs_;

 private:
  static void adopt(c10::DataPtr& data) {
    (void)data.compare_exchange_deleter(dispatch->torchs_deleter, free_block);
  }
};

}  // namespace autotune_torch
