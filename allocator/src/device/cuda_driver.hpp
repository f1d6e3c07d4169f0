// The part of the CUDA driver's binary interface that we call, found with dlopen. Declaring it
// here lets the library build with no toolkit, and load on a machine with no driver.
#pragma once

#include <cstddef>

#include "common.hpp"

namespace autotune::cuda {

using Handle = std::uint64_t;  // A context, stream, event, pool or page.

inline constexpr int kOutOfMemory = 2, kNotReady = 600;
inline constexpr int kHasVirtualMemory = 102, kHasFileHandles = 103, kHasRdma = 110,
                     kHasPools = 115, kNearestHostNode = 134;
inline constexpr int kOnHostNode = 3, kFileHandle = 1;
inline constexpr int kPoolReleaseThreshold = 4, kPoolReservedBytes = 5;
inline constexpr int kRelaxedCapture = 2, kPreferredLocation = 3;
inline constexpr unsigned kEventWithoutTiming = 2, kAttachGlobal = 1;

struct Location {
  int type = 1;  // A device.
  int ordinal = 0;
};

struct PageProperties {
  int type = 1;  // Pinned.
  int handle_types = 0;
  Location location;
  void* windows_only = nullptr;
  unsigned char compression = 0, rdma_capable = 0, reserved[6] = {};
};

struct PoolProperties {
  int type = 1;  // Pinned.
  int handle_types = 0;
  Location location;
  void* windows_only = nullptr;
  unsigned char reserved[64] = {};
};

struct Access {
  Location location;
  int flags = 3;  // Read and write.
};

enum class Need { kRequired, kOptional };

// One entry point. Calling it throws OutOfMemory or DriverError; `status` leaves that to the
// caller.
template <typename... Arguments>
class Function {
 public:
  explicit Function(const char* name, Need need = Need::kRequired);
  explicit operator bool() const { return pointer_ != nullptr; }
  int status(Arguments... arguments) const { return pointer_(arguments...); }
  void operator()(Arguments... arguments) const;

 private:
  const char* name_;
  int (*pointer_)(Arguments...);
};

// Throws Unsupported on a machine without a driver.
void* find_symbol(const char* name, Need need);
[[noreturn]] void raise(const char* call, int status);

template <typename... Arguments>
Function<Arguments...>::Function(const char* name, Need need)
    : name_(name), pointer_(reinterpret_cast<decltype(pointer_)>(find_symbol(name, need))) {}

template <typename... Arguments>
void Function<Arguments...>::operator()(Arguments... arguments) const {
  if (const int failure = status(arguments...)) raise(name_, failure);
}

struct Driver {
  Function<unsigned> init{"cuInit"};
  Function<int*, int> get_device{"cuDeviceGet"};
  Function<int*, int, int> get_attribute{"cuDeviceGetAttribute"};
  Function<Handle*, int> retain_context{"cuDevicePrimaryCtxRetain"};
  Function<Handle*> get_context{"cuCtxGetCurrent"};
  Function<Handle> set_context{"cuCtxSetCurrent"};
  Function<int*> exchange_capture_mode{"cuThreadExchangeStreamCaptureMode"};
  Function<> synchronize{"cuCtxSynchronize"};
  Function<Bytes*, Bytes*> memory_info{"cuMemGetInfo_v2"};
  Function<Address*, Bytes, Bytes, Address, std::uint64_t> reserve_range{"cuMemAddressReserve"};
  Function<Bytes*, const PageProperties*, int> get_granularity{"cuMemGetAllocationGranularity"};
  Function<Address, Bytes> free_range{"cuMemAddressFree"};
  Function<Handle*, Bytes, const PageProperties*, std::uint64_t> create_page{"cuMemCreate"};
  Function<Handle> release_page{"cuMemRelease"};
  Function<Address, Bytes, Bytes, Handle, std::uint64_t> map{"cuMemMap"};
  Function<int*, Handle, int, std::uint64_t> export_page{"cuMemExportToShareableHandle"};
  Function<Handle*, std::intptr_t, int> import_page{"cuMemImportFromShareableHandle"};
  Function<Address, Bytes> unmap{"cuMemUnmap"};
  Function<Address, Bytes, const Access*, std::size_t> set_access{"cuMemSetAccess"};
  Function<Address*, Bytes> allocate{"cuMemAlloc_v2"};
  Function<Address*, Bytes, unsigned> allocate_managed{"cuMemAllocManaged"};
  Function<Address, Bytes, int, int> advise{"cuMemAdvise"};
  Function<Address, Bytes, int, Handle> prefetch{"cuMemPrefetchAsync"};
  Function<Address> free{"cuMemFree_v2"};
  Function<Handle*, const PoolProperties*> create_pool{"cuMemPoolCreate"};
  Function<Handle> destroy_pool{"cuMemPoolDestroy"};
  Function<Handle, int, Bytes*> set_pool_attribute{"cuMemPoolSetAttribute"};
  Function<Handle, int, Bytes*> get_pool_attribute{"cuMemPoolGetAttribute"};
  Function<Handle, const Access*, std::size_t> set_pool_access{"cuMemPoolSetAccess"};
  Function<Handle, Bytes> trim_pool{"cuMemPoolTrimTo"};
  Function<Address*, Bytes, Handle, Handle> pool_allocate{"cuMemAllocFromPoolAsync"};
  Function<Address, Handle> pool_free{"cuMemFreeAsync"};
  Function<Handle*, unsigned> create_event{"cuEventCreate"};
  Function<Handle, Handle> record_event{"cuEventRecord"};
  Function<Handle, Handle> record_context_event{"cuCtxRecordEvent", Need::kOptional};
  Function<Handle, int*> is_capturing{"cuStreamIsCapturing"};
  Function<Handle> query_event{"cuEventQuery"};
  Function<Handle, Handle, unsigned> wait_event{"cuStreamWaitEvent"};
};

}  // namespace autotune::cuda
