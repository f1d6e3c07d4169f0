#include "device/cuda.hpp"

#include <algorithm>
#include <chrono>
#include <set>
#include <string>
#include <vector>

#include "device/cuda_driver.hpp"

namespace autotune {
namespace {

// For one call: makes the device's context current, and lets the call through while some stream
// is being captured. The caller's thread is left as it was, unless it had no context.
class Entered {
 public:
  Entered(const cuda::Driver& driver, cuda::Handle context) : driver_(driver) {
    driver_.get_context(&previous_);
    if (previous_ == context) {
      previous_ = 0;
    } else {
      driver_.set_context(context);
    }
    driver_.exchange_capture_mode.status(&capture_mode_);
  }
  Entered(const Entered&) = delete;
  ~Entered() {
    driver_.exchange_capture_mode.status(&capture_mode_);
    if (previous_ != 0) driver_.set_context.status(previous_);
  }
  const cuda::Driver* operator->() const { return &driver_; }

 private:
  const cuda::Driver& driver_;
  cuda::Handle previous_ = 0;
  int capture_mode_ = cuda::kRelaxedCapture;
};

class CudaDevice final : public Device {
 public:
  explicit CudaDevice(int ordinal) {
    driver_.init(0);
    driver_.get_device(&device_, ordinal);
    driver_.retain_context(&context_, device_);
    page_properties_.location.ordinal = ordinal;
    // NCCL can only register memory that was created with these two.
    page_properties_.handle_types = has(cuda::kHasFileHandles);
    page_properties_.rdma_capable = has(cuda::kHasRdma);
    access_.push_back({page_properties_.location});
  }

  int ordinal() const override { return page_properties_.location.ordinal; }

  CardMemory card_memory() override {
    CardMemory card{};
    call()->memory_info(&card.free_bytes, &card.total_bytes);
    return card;
  }

  Bytes granularity_bytes() override {
    if (granularity_bytes_ != 0) return granularity_bytes_;
    if (!has(cuda::kHasVirtualMemory)) refuse_virtual_memory("the driver does not offer it");
    call()->get_granularity(&granularity_bytes_, &page_properties_, 0);
    return granularity_bytes_;
  }
  Bytes library_margin_bytes() const override { return GiB; }

  Address reserve_range(Bytes bytes) override {
    Address base = 0;
    call()->reserve_range(&base, bytes, std::max(kGranularity, granularity_bytes()), 0, 0);
    return base;
  }
  void free_range(Address base, Bytes bytes) override { call()->free_range(base, bytes); }

  PageHandle create_page(Bytes bytes, Memory memory) override {
    cuda::PageProperties properties = page_properties_;
    if (memory == Memory::kHost) {
      properties = {};
      properties.location = {cuda::kOnHostNode, std::max(0, attribute(cuda::kNearestHostNode))};
    }
    PageHandle page = 0;
    call()->create_page(&page, bytes, &properties, 0);
    return page;
  }
  void release_page(PageHandle page, Bytes) override { call()->release_page(page); }
  void map(Address address, Bytes bytes, PageHandle page) override {
    call()->map(address, bytes, 0, page, 0);
  }
  void unmap(Address address, Bytes bytes) override { call()->unmap(address, bytes); }

  // Some platforms advertise virtual memory, and only fail here.
  void set_access(Address address, Bytes bytes) override {
    try {
      call()->set_access(address, bytes, access_.data(), access_.size());
    } catch (const DriverError& error) {
      if (!virtual_memory_works_) refuse_virtual_memory(error.what());
      throw;
    }
    virtual_memory_works_ = true;
  }

  void add_peer(int ordinal) override {
    for (const cuda::Access& known : access_) {
      if (known.location.ordinal == ordinal) return;
    }
    cuda::Access peer;
    peer.location.ordinal = ordinal;
    for (const DriverPool pool : pools_) call()->set_pool_access(pool, &peer, 1);
    access_.push_back(peer);
  }

  int export_page(PageHandle page) override {
    int descriptor = -1;
    call()->export_page(&descriptor, page, cuda::kFileHandle, 0);
    return descriptor;
  }
  PageHandle import_page(int descriptor, Bytes) override {
    PageHandle page = 0;
    call()->import_page(&page, descriptor, cuda::kFileHandle);
    return page;
  }

  Address allocate_plain(Bytes bytes) override {
    Address address = 0;
    call()->allocate(&address, bytes);
    return address;
  }

  Address allocate_managed(Bytes bytes, ManagedHints hints, Stream stream) override {
    Address address = 0;
    call()->allocate_managed(&address, bytes, cuda::kAttachGlobal);
    // The memory is valid whether or not the driver takes a hint.
    if (hints.prefer_device)
      call()->advise.status(address, bytes, cuda::kPreferredLocation, device_);
    if (hints.prefetch) call()->prefetch.status(address, bytes, device_, stream);
    return address;
  }

  void free_plain(Address address, Bytes) override {
    synchronize();
    call()->free(address);
  }

  DriverPool create_pool(Bytes release_threshold_bytes) override {
    if (!has(cuda::kHasPools)) {
      throw Unsupported("backend:async is not supported by the autotune allocator on this driver");
    }
    cuda::PoolProperties properties;
    properties.location = page_properties_.location;
    DriverPool pool = 0;
    call()->create_pool(&pool, &properties);
    try {
      call()->set_pool_attribute(pool, cuda::kPoolReleaseThreshold, &release_threshold_bytes);
      if (access_.size() > 1) call()->set_pool_access(pool, &access_[1], access_.size() - 1);
    } catch (...) {
      call()->destroy_pool.status(pool);
      throw;
    }
    pools_.insert(pool);
    return pool;
  }

  void destroy_pool(DriverPool pool) override {
    call()->destroy_pool(pool);
    pools_.erase(pool);
  }

  Address pool_allocate(DriverPool pool, Bytes bytes, Stream stream) override {
    Address address = 0;
    call()->pool_allocate(&address, round_up(bytes, 512), pool, stream);
    return address;
  }
  void pool_free(DriverPool, Address address, Stream stream) override {
    call()->pool_free(address, stream);
  }
  void trim_pool(DriverPool pool) override { call()->trim_pool(pool, 0); }
  Bytes pool_reserved_bytes(DriverPool pool) override {
    Bytes bytes = 0;
    driver_.get_pool_attribute(pool, cuda::kPoolReservedBytes, &bytes);
    return bytes;
  }

  Event record_event(Stream stream) override {
    const Event event = spare_event();
    call()->record_event(event, stream);
    spare_events_.pop_back();
    return event;
  }

  std::optional<Event> record_all_work(Stream asking) override {
    int capturing = 0;
    if (!driver_.record_context_event || call()->is_capturing.status(asking, &capturing) != 0 ||
        capturing != 0) {
      return std::nullopt;
    }
    const Event event = spare_event();
    if (call()->record_context_event.status(context_, event) != 0) return std::nullopt;
    spare_events_.pop_back();
    // Even an idle device takes a moment to reach the event. A new page would take longer.
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::microseconds(40);
    while (call()->query_event.status(event) == cuda::kNotReady &&
           std::chrono::steady_clock::now() < deadline) {
    }
    return event;
  }

  bool event_done(Event event) override {
    const int status = call()->query_event.status(event);
    if (status != 0 && status != cuda::kNotReady) cuda::raise("cuEventQuery", status);
    return status == 0;
  }
  void wait_event(Stream stream, Event event) override { call()->wait_event(stream, event, 0); }
  void drop_event(Event event) noexcept override { spare_events_.push_back(event); }
  void synchronize() override { call()->synchronize(); }

 private:
  Entered call() const { return {driver_, context_}; }

  int attribute(int which) const {
    int value = 0;
    return driver_.get_attribute.status(&value, which, device_) == 0 ? value : 0;
  }
  bool has(int which) const { return attribute(which) != 0; }

  // It stays among the spare ones until it has been recorded.
  Event spare_event() {
    if (spare_events_.empty()) {
      Event event = 0;
      call()->create_event(&event, cuda::kEventWithoutTiming);
      spare_events_.push_back(event);
    }
    return spare_events_.back();
  }

  [[noreturn]] static void refuse_virtual_memory(const std::string& why) {
    throw Unsupported("no virtual memory here: " + why + ". Use backend:native or backend:pool.");
  }

  const cuda::Driver driver_;
  int device_ = 0;
  cuda::Handle context_ = 0;
  cuda::PageProperties page_properties_;
  std::vector<cuda::Access> access_;  // This device, then its peers.
  std::set<DriverPool> pools_;
  std::vector<Event> spare_events_;
  Bytes granularity_bytes_ = 0;
  bool virtual_memory_works_ = false;
};

}  // namespace

std::unique_ptr<Device> open_cuda_device(int ordinal) {
  return std::make_unique<CudaDevice>(ordinal);
}

}  // namespace autotune
