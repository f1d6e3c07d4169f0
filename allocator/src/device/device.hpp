// The port to one device. Backends know no other way to reach memory, streams or events.
//
// Every call either takes effect or throws (OutOfMemory, DriverError, Unsupported) and changes
// nothing. Callers serialise their calls. Sizes and addresses of ranges and pages are multiples of
// kGranularity.
#pragma once

#include "common.hpp"

namespace autotune {

using PageHandle = std::uint64_t;
using Event = std::uint64_t;
using DriverPool = std::uint64_t;

inline constexpr Bytes kGranularity = 2 * MiB;

struct CardMemory {
  Bytes free_bytes;
  Bytes total_bytes;
};

struct ManagedHints {
  bool prefetch;
  bool prefer_device;
};

class Device {
 public:
  virtual ~Device() = default;

  virtual CardMemory card_memory() = 0;
  // How much address space a growing arena should take at a time.
  virtual Bytes growth_range_bytes() const { return 256 * GiB; }

  // Virtual memory. A page maps whole and may be mapped at several addresses at once. A mapping
  // is unusable before set_access. unmap does not wait for work that still uses the mapping.
  virtual Address reserve_range(Bytes bytes) = 0;
  virtual void free_range(Address base, Bytes bytes) = 0;
  virtual PageHandle create_page(Bytes bytes) = 0;
  virtual void release_page(PageHandle page, Bytes bytes) = 0;
  virtual void map(Address address, Bytes bytes, PageHandle page) = 0;
  virtual void unmap(Address address, Bytes bytes) = 0;
  // Opens a run of adjacent mappings to this device and to every peer added so far.
  virtual void set_access(Address address, Bytes bytes) = 0;
  virtual void add_peer(int ordinal) = 0;

  // Plain and managed memory. free_plain serves both, and waits for the device first.
  virtual Address allocate_plain(Bytes bytes) = 0;
  virtual Address allocate_managed(Bytes bytes, ManagedHints hints, Stream stream) = 0;
  virtual void free_plain(Address address, Bytes bytes) = 0;

  // The driver's own stream-ordered pools.
  virtual DriverPool create_pool(Bytes release_threshold_bytes) = 0;
  virtual void destroy_pool(DriverPool pool) = 0;
  virtual Address pool_allocate(DriverPool pool, Bytes bytes, Stream stream) = 0;
  virtual void pool_free(DriverPool pool, Address address, Stream stream) = 0;
  virtual void trim_pool(DriverPool pool) = 0;
  virtual Bytes pool_reserved_bytes(DriverPool pool) = 0;

  // An event stands for the work queued on its stream so far. Each is handed back to drop_event.
  virtual Event record_event(Stream stream) = 0;
  virtual bool event_done(Event event) = 0;
  // Orders later work on `stream` after the event. The host does not wait.
  virtual void wait_event(Stream stream, Event event) = 0;
  virtual void drop_event(Event event) noexcept = 0;
  // Blocks the host until all work on the device is done.
  virtual void synchronize() = 0;
};

// Orders later work on `stream` after the work that is queued on `earlier` now.
inline void order_after(Device& device, Stream stream, Stream earlier) {
  const Event event = device.record_event(earlier);
  try {
    device.wait_event(stream, event);
  } catch (...) {
    device.drop_event(event);
    throw;
  }
  device.drop_event(event);
}

}  // namespace autotune
