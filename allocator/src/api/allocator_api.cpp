#include "allocator.hpp"
#include "api/status.hpp"
#include "config/values.hpp"
#include "device/cuda.hpp"
#include "device/price_probe.hpp"

using namespace autotune;

struct at_allocator {
  at_allocator(const Config& config, int ordinal)
      : device(open_cuda_device(ordinal)), allocator(*device, config) {}

  std::unique_ptr<Device> device;
  Allocator allocator;
};

int at_create(const char* config, int ordinal, at_allocator** allocator) {
  return guarded([&] { *allocator = new at_allocator(parse_config(config), ordinal); });
}

void at_destroy(at_allocator* self) { delete self; }

int at_allocate(at_allocator* self, uint64_t bytes, uint64_t stream, uint64_t* address) {
  return guarded([&] { *address = self->allocator.allocate(bytes, stream); });
}

int at_owns(at_allocator* self, uint64_t address, int* owns) {
  return guarded([&] { *owns = self->allocator.owns(address); });
}

int at_free(at_allocator* self, uint64_t address) {
  return guarded([&] { self->allocator.free(address); });
}

int at_record_stream(at_allocator* self, uint64_t address, uint64_t stream) {
  return guarded([&] { self->allocator.record_stream(address, stream); });
}

int at_empty_cache(at_allocator* self) {
  return guarded([&] { self->allocator.empty_cache(); });
}

int at_set_memory_fraction(at_allocator* self, double fraction) {
  return guarded([&] { self->allocator.set_memory_fraction(fraction); });
}

int at_add_peer(at_allocator* self, int ordinal) {
  return guarded([&] { self->allocator.add_peer(ordinal); });
}

int at_largest_cached(at_allocator* self, uint64_t* bytes) {
  return guarded([&] { *bytes = self->allocator.largest_cached_bytes(); });
}

int at_get_statistics(at_allocator* self, at_statistics* statistics) {
  return guarded([&] { *statistics = self->allocator.statistics(); });
}

int at_reset_peaks(at_allocator* self) {
  return guarded([&] { self->allocator.reset_peaks(); });
}

int at_reset_totals(at_allocator* self) {
  return guarded([&] { self->allocator.reset_totals(); });
}

int at_begin_capture(at_allocator* self, at_pool_id pool, at_stream_filter filter, void* context) {
  return guarded([&] {
    self->allocator.begin_capture({pool.first, pool.second},
                                  [=](Stream stream) { return filter(context, stream) != 0; });
  });
}

int at_end_capture(at_allocator* self, at_pool_id pool) {
  return guarded([&] { self->allocator.end_capture({pool.first, pool.second}); });
}

int at_release_pool(at_allocator* self, at_pool_id pool) {
  return guarded([&] { self->allocator.release_pool({pool.first, pool.second}); });
}

int at_measure_prices(int ordinal, const char** json) {
  return guarded([&] {
    const Prices prices = measure_prices(*open_cuda_device(ordinal));
    std::string members;
    for (const auto& [name, field] : kPriceNames) {
      members += ",\"" + std::string(name) + "\":" + number_text(prices.*field);
    }
    *json = hand_out("{" + members.substr(1) + "}");
  });
}
