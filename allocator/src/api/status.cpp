#include "api/status.hpp"

#include <cstdio>

namespace autotune {
namespace {

// A plain array, because tensors are still freed after a thread's destructors have run.
thread_local char last_error[2048];

}  // namespace

int fail(int status, const char* message) noexcept {
  std::snprintf(last_error, sizeof last_error, "%s", message);
  return status;
}

const char* hand_out(std::string text) {
  thread_local std::string kept;
  kept = std::move(text);
  return kept.c_str();
}

}  // namespace autotune

const char* at_last_error() { return autotune::last_error; }
