// The port to one device. Backends know no other way to reach memory, streams or events.
//
// Every call either takes effect or throws (OutOfMemory, DriverError, Unsupported) and changes
// nothing. Callers serialise their calls. Sizes and addresses of ranges and pages are multiples of
// the device's granularity.
#pragma once

#include <optional>

#include "common.hpp"

namespace autotune {

using PageHandle = std::uint64_t;
using Event = std::uint64_t;
using DriverPool = std::uint64_t;

// The smallest page that we ever ask for. A device may demand a multiple of it.
inline constexpr Bytes kGranularity = 2 * MiB;

// Where a page lies. Kernels reach pinned host memory over the bus.
enum class Memory { kCard, kHost };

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

  virtual int ordinal() const { return 0; }
  virtual CardMemory card_memory() = 0;
  // How much address space a growing arena should take at a time.
  virtual Bytes growth_range_bytes() const { return 256 * GiB; }
  // The unit of the driver's pages.
  virtual Bytes granularity_bytes() = 0;
  // What libraries take from the card by themselves when they start.
  virtual Bytes library_margin_bytes() const = 0;

  // Virtual memory. A page maps whole and may be mapped at several addresses at once. A mapping
  // is unusable before set_access. unmap does not wait for work that still uses the mapping.
  virtual Address reserve_range(Bytes bytes) = 0;
  virtual void free_range(Address base, Bytes bytes) = 0;
  virtual PageHandle create_page(Bytes bytes, Memory memory = Memory::kCard) = 0;
  virtual void release_page(PageHandle page, Bytes bytes) = 0;
  virtual void map(Address address, Bytes bytes, PageHandle page) = 0;
  virtual void unmap(Address address, Bytes bytes) = 0;
  // Opens a run of adjacent mappings to this device and to every peer added so far.
  virtual void set_access(Address address, Bytes bytes) = 0;
  virtual void add_peer(int ordinal) = 0;
  // A page travels to another process as a file descriptor, which the caller closes.
  virtual int export_page(PageHandle page) = 0;
  virtual PageHandle import_page(int descriptor, Bytes bytes) = 0;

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
  // An event for the work queued so far on every stream, known to us or not. There is none before
  // CUDA 12.5, nor while `asking` is being captured. It would spoil a capture on another stream.
  virtual std::optional<Event> record_all_work(Stream asking) = 0;
  virtual bool event_done(Event event) = 0;
  // Orders later work on `stream` after the event. The host does not wait.
  virtual void wait_event(Stream stream, Event event) = 0;
  virtual void drop_event(Event event) noexcept = 0;
  // Blocks the host until all work on the device is done.
  virtual void synchronize() = 0;
};

// Orders later work on `stream` after `event`, and hands the event back.
inline void wait_and_drop(Device& device, Stream stream, Event event) {
  try {
    device.wait_event(stream, event);
  } catch (...) {
    device.drop_event(event);
    throw;
  }
  device.drop_event(event);
}

}  // namespace autotune
