// Measures the prices of driver calls on a device.
#pragma once

#include "device/device.hpp"
#include "device/prices.hpp"

namespace autotune {

// Needs 512 MiB of free memory for a moment.
Prices measure_prices(Device& device);

}  // namespace autotune
