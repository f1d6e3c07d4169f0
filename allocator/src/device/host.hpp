// The simulated device with host memory behind it. Pages are parts of one memfd, so two mappings
// of a page really alias, and a test can write to every block.
#pragma once

#include "device/simulated.hpp"

namespace autotune {

class HostDevice : public SimulatedDevice {
 public:
  explicit HostDevice(Bytes capacity_bytes = kUnlimited);
  ~HostDevice() override;
  HostDevice(const HostDevice&) = delete;
  HostDevice& operator=(const HostDevice&) = delete;

  // Small, so that tests also outgrow a range.
  Bytes growth_range_bytes() const override { return 128 * MiB; }
  // The descriptor is the memfd, opened again and positioned at the page.
  int export_page(PageHandle page) override;
  PageHandle import_page(int descriptor, Bytes bytes) override;

 private:
  Address place_range(Bytes bytes) override;
  void remove_range(Address base, Bytes bytes) override;
  void attach(Address address, Bytes bytes, PageHandle page) override;
  void detach(Address address, Bytes bytes) override;
  void discard(PageHandle page, Bytes bytes) override;

  int file_;
  std::map<PageHandle, int> imported_;
};

}  // namespace autotune
