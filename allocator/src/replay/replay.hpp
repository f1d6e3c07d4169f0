// Runs a trace through an allocator on a simulated device.
#pragma once

#include "autotune_replay.h"
#include "traces/trace.hpp"

namespace autotune {

// Stops at the first request that fails. Throws BadInput for a configuration or a price.
at_replay_result replay(const Trace& trace, const at_replay_request& request);

}  // namespace autotune
