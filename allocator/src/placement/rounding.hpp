// MXNet's size classes: powers of two as far as a cutoff, then multiples of it.
#pragma once

#include <algorithm>

#include "common.hpp"

namespace autotune {

struct Rounding {
  Bytes cutoff;     // A power of two.
  Bytes min_block;  // A power of two, at least 512.

  Bytes operator()(Bytes bytes) const {
    bytes = std::max(bytes, min_block);
    if (bytes >= cutoff) return (bytes + cutoff - 1) & ~(cutoff - 1);
    return Bytes{1} << (64 - __builtin_clzll(bytes - 1));
  }
};

}  // namespace autotune
