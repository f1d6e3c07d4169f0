// Turns exceptions into the status codes of the C interface.
#pragma once

#include <string>

#include "autotune.h"
#include "common.hpp"

namespace autotune {

// Keeps the message for at_last_error, and returns `status`.
int fail(int status, const char* message) noexcept;
// Keeps a string alive until the thread's next call.
const char* hand_out(std::string text);

template <typename Body>
int guarded(Body&& body) noexcept {
  try {
    body();
    return AT_OK;
  } catch (const BadInput& error) {
    return fail(AT_BAD_INPUT, error.what());
  } catch (const OutOfMemory& error) {
    return fail(AT_OUT_OF_MEMORY, error.what());
  } catch (const Unsupported& error) {
    return fail(AT_UNSUPPORTED, error.what());
  } catch (const Stopped& error) {
    return fail(AT_STOPPED, error.what());
  } catch (const std::exception& error) {
    return fail(AT_FAILED, error.what());
  }
}

}  // namespace autotune
