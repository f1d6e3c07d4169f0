// What to do when a request does not fit.
#pragma once

#include <functional>

#include "core/pool.hpp"

namespace autotune {

struct Shortage {
  Pool& pool;
  Bytes bytes;
  Stream stream;
  // Has the process's other caches give up what they can. The pool may change meanwhile.
  const std::function<void()>& relieve_neighbours;
};

// Tries ever costlier remedies, and throws OutOfMemory with the pool's figures if none helps.
Block remedy(const Shortage& shortage);
[[noreturn]] void give_up(Pool& pool, Bytes bytes);

}  // namespace autotune
