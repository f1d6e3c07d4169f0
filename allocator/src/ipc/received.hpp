// The pages of another process's block, mapped side by side.
#pragma once

#include <vector>

#include "autotune.h"
#include "device/device.hpp"

namespace autotune::ipc {

class Received {
 public:
  Received(Device& device, const at_ticket& ticket);
  // Waits for the device.
  ~Received() { close(); }
  Received(const Received&) = delete;

  Address base() const { return base_; }
  void add_peer(int ordinal);

 private:
  struct Page {
    PageHandle handle;
    Bytes bytes;
    Address address = 0;  // Once it is mapped.
  };

  void fetch(const at_ticket& ticket);
  void close() noexcept;

  Device& device_;
  const Bytes bytes_;
  const Address base_;
  std::vector<Page> pages_;
};

}  // namespace autotune::ipc
