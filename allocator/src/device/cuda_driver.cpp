#include "device/cuda_driver.hpp"

#include <dlfcn.h>

#include <string>

namespace autotune::cuda {

static_assert(sizeof(PageProperties) == 32 && sizeof(PoolProperties) == 88 && sizeof(Access) == 12);

void* find_symbol(const char* name, Need need) {
  static void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  if (!library) throw Unsupported("no NVIDIA driver here: libcuda.so.1 does not load");
  void* symbol = dlsym(library, name);
  if (!symbol && need == Need::kRequired)
    throw Unsupported(std::string("the NVIDIA driver is too old: it lacks ") + name);
  return symbol;
}

void raise(const char* call, int status) {
  const char* text = "unknown error";
  Function<int, const char**>("cuGetErrorString").status(status, &text);
  const std::string message =
      std::string(call) + " failed: " + (text ? text : "") + " (" + std::to_string(status) + ")";
  if (status == kOutOfMemory) throw OutOfMemory(message);
  throw DriverError(message);
}

}  // namespace autotune::cuda
