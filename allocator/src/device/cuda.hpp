// The device port on a real GPU.
#pragma once

#include <memory>

#include "device/device.hpp"

namespace autotune {

// Initialises the driver, and works in the device's primary context, as torch does.
std::unique_ptr<Device> open_cuda_device(int ordinal);

}  // namespace autotune
