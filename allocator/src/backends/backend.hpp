// What a backend does: place blocks. Locking, statistics and retries are the Allocator's.
#pragma once

#include "common.hpp"

namespace autotune {

struct Block {
  Address address = 0;
  std::uint64_t token = 0;  // The backend's own handle.
  explicit operator bool() const { return address != 0; }
};

// How much a backend may spend on one request.
struct Effort {
  Bytes room_bytes = kUnlimited;  // Reserved memory may grow by this much at most.
  bool frugal = false;            // Memory is short: save it, whatever the knobs say.
  bool capturing = false;         // A graph capture is under way: events are illegal.
};

// A call that throws leaves every live block, and the backend, usable.
class Backend {
 public:
  virtual ~Backend() = default;

  // Serves a request of at least one byte from the cache, or returns no block. No driver call.
  virtual Block reuse(Bytes bytes, Stream stream) = 0;
  // Serves a request that `reuse` has just declined. Throws OutOfMemory.
  virtual Block obtain(Bytes bytes, Stream stream, const Effort& effort) = 0;
  // Work queued on `stream`, which allocated the block, may still use it. No other stream's does.
  virtual void free(Block block, Bytes bytes, Stream stream) = 0;
  // Gives cached memory back to the driver. May wait for the device.
  virtual void release_cache() = 0;
  // Opens what is already mapped to a peer that the device has just been told of.
  virtual void refresh_access() {}

  virtual Bytes reserved_bytes() const = 0;
  // The largest request that the cache can serve on any one stream.
  virtual Bytes largest_cached_bytes() const { return 0; }
  // Records held on the host, live blocks included. Tests watch it for growth.
  virtual std::size_t bookkeeping_records() const { return 0; }
};

}  // namespace autotune
