// Makes the backend that a configuration names.
#pragma once

#include <memory>

#include "backends/backend.hpp"
#include "backends/events.hpp"
#include "config/config.hpp"
#include "device/device.hpp"

namespace autotune {

std::unique_ptr<Backend> make_vmm_backend(Device& device, const Config& config,
                                          const Events& events);
// Also serves `managed`, which differs only in where a new block comes from.
std::unique_ptr<Backend> make_pool_backend(Device& device, const Config& config,
                                           const Events& events);
std::unique_ptr<Backend> make_async_backend(Device& device, const Config& config,
                                            const Events& events);

inline std::unique_ptr<Backend> make_backend(Device& device, const Config& config,
                                             const Events& events) {
  switch (config.backend) {
    case BackendKind::kVmm:
      return make_vmm_backend(device, config, events);
    case BackendKind::kAsync:
      return make_async_backend(device, config, events);
    default:
      return make_pool_backend(device, config, events);
  }
}

}  // namespace autotune
