// A device with no memory behind it. It counts calls, and throws std::logic_error at any that
// breaks the port's rules. Replay runs on it.
#pragma once

#include <algorithm>
#include <map>
#include <set>
#include <unordered_map>
#include <vector>

#include "device/calls.hpp"
#include "device/device.hpp"
#include "device/work_order.hpp"

namespace autotune {

// The ways in which real devices and drivers differ.
struct Traits {
  Bytes granularity_bytes = kGranularity;
  Bytes library_margin_bytes = 0;
  bool has_context_events = true;
  bool has_host_pages = true;
  bool always_busy = false;  // Some kernel is running whenever an event is recorded.
};

class SimulatedDevice : public Device {
 public:
  explicit SimulatedDevice(Bytes capacity_bytes = kUnlimited, Traits traits = {})
      : traits_(traits), capacity_bytes_(capacity_bytes) {}

  CardMemory card_memory() override;
  Bytes granularity_bytes() override { return traits_.granularity_bytes; }
  Bytes library_margin_bytes() const override { return traits_.library_margin_bytes; }
  Address reserve_range(Bytes bytes) override;
  void free_range(Address base, Bytes bytes) override;
  PageHandle create_page(Bytes bytes, Memory memory = Memory::kCard) override;
  void release_page(PageHandle page, Bytes bytes) override;
  void map(Address address, Bytes bytes, PageHandle page) override;
  void unmap(Address address, Bytes bytes) override;
  void set_access(Address address, Bytes bytes) override;
  void add_peer(int) override { ++peers_; }
  int export_page(PageHandle) override { throw Unsupported("no memory is behind this page"); }
  PageHandle import_page(int, Bytes) override {
    throw Unsupported("no memory is behind this page");
  }
  Address allocate_plain(Bytes bytes) override;
  Address allocate_managed(Bytes bytes, ManagedHints hints, Stream stream) override;
  void free_plain(Address address, Bytes bytes) override;
  DriverPool create_pool(Bytes release_threshold_bytes) override;
  void destroy_pool(DriverPool pool) override;
  Address pool_allocate(DriverPool pool, Bytes bytes, Stream stream) override;
  void pool_free(DriverPool pool, Address address, Stream stream) override;
  void trim_pool(DriverPool pool) override;
  Bytes pool_reserved_bytes(DriverPool pool) override { return pools_.at(pool); }
  Event record_event(Stream stream) override;
  std::optional<Event> record_all_work(Stream asking) override;
  bool event_done(Event event) override;
  void wait_event(Stream stream, Event event) override;
  void drop_event(Event event) noexcept override;
  void synchronize() override;

  const CallTotals& totals() const { return totals_; }
  Bytes used_bytes() const { return used_bytes_; }
  Bytes host_bytes() const { return host_bytes_; }
  Bytes address_space_bytes() const { return address_space_bytes_; }
  // Ranges, pages, mappings, pools and events not yet handed back.
  std::size_t open_handles() const;

  // Queues a kernel that touches these bytes, through mappings open to every peer. It stays
  // unfinished until `finish` or `synchronize`, and must be ordered after every earlier kernel
  // on the same physical bytes.
  void launch(Address address, Bytes bytes, Stream stream);
  // Where these bytes lie in physical memory, as begin and end of each part.
  std::vector<std::pair<Bytes, Bytes>> physical(Address address, Bytes bytes);
  // How many of these bytes lie in host pages.
  Bytes bytes_on_host(Address address, Bytes bytes);
  void finish(Stream stream) { order_.finish(stream); }
  void finish_all() { order_.finish_all(); }
  // From now on the stream's handle is invalid. Its queued work still runs.
  void destroy_stream(Stream stream) { destroyed_.insert(stream); }
  // Queues work that waits for work not yet queued, as an early receive does. While it is set, a
  // wait for the whole device, by the host or by a stream, would never end.
  void set_receiving(bool receiving) { receiving_ = receiving; }
  // Makes one call fail: the `nth` from now, counting from 1.
  void fail_call(std::uint64_t nth) { calls_to_failure_ = nth; }
  bool failure_pending() const { return calls_to_failure_ != 0; }
  // While set, calls that CUDA forbids during a graph capture are rejected.
  void set_capturing(bool capturing) { capturing_ = capturing; }

 protected:
  // Where a device with real memory attaches it.
  virtual Address place_range(Bytes bytes) {
    return next_address_ -= round_up(bytes, std::max(kGranularity, traits_.granularity_bytes));
  }
  virtual void remove_range(Address, Bytes) {}
  virtual void attach(Address, Bytes, PageHandle) {}
  virtual void detach(Address, Bytes) {}
  virtual void discard(PageHandle, Bytes) {}

 private:
  struct Touch {
    Bytes begin, end;
    Work work;
  };
  struct Page {
    Bytes bytes;
    Memory memory;
    int mappings = 0;
    std::vector<Touch> touches;
  };
  struct Mapping {
    Bytes bytes;
    PageHandle page;
    int open_to_peers = -1;  // Closed until set_access.
    std::map<Stream, std::uint64_t> last_ticks;
  };

  void begin(Call call, Bytes bytes = 0, Bytes charged_bytes = 0);
  PageHandle add_page(Bytes bytes, Memory memory);
  void remove_page(PageHandle page);
  Address add_block(Bytes bytes);
  void remove_block(Address address);
  template <typename Visit>
  void each_mapping(Address address, Bytes bytes, Visit visit);
  void touch(Page& page, const Touch& now);

  Traits traits_;
  Bytes capacity_bytes_;
  Bytes used_bytes_ = 0;
  Bytes host_bytes_ = 0;
  Bytes address_space_bytes_ = 0;
  Address next_address_ = Address{1} << 63;  // The driver hands out falling addresses.
  PageHandle next_page_ = kGranularity;      // Also the page's offset in physical memory.
  DriverPool last_pool_ = 0;
  int peers_ = 0;
  bool capturing_ = false;
  bool receiving_ = false;
  std::set<Stream> destroyed_;
  std::set<Event> behind_receive_;
  std::uint64_t calls_to_failure_ = 0;
  CallTotals totals_;
  WorkOrder order_;
  std::map<Address, Bytes> ranges_;
  std::map<Address, Mapping> mappings_;
  std::unordered_map<PageHandle, Page> pages_;
  std::map<DriverPool, Bytes> pools_;
};

}  // namespace autotune
