/* The C interface: the only door to Python and to the torch adapter.
 *
 * Functions that return int return a status. After a failure, at_last_error has the message.
 * Returned strings belong to the library, and last until the thread's next call. Every function is
 * safe from any thread. */
#ifndef AUTOTUNE_H_
#define AUTOTUNE_H_

#include <stdint.h>

#define AT_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

enum { AT_OK = 0, AT_FAILED = 1, AT_BAD_INPUT = 2, AT_OUT_OF_MEMORY = 3, AT_UNSUPPORTED = 4 };

AT_API const char* at_last_error(void);

/* Configurations. */
AT_API const char* at_knob_table(void);
AT_API int at_normalize_config(const char* text, const char** canonical);
AT_API int at_parse_size(const char* text, uint64_t* bytes);
AT_API int at_parse_fraction(const char* text, double* fraction);

/* One allocator serves one CUDA device. A stream is a CUstream. */
typedef struct at_allocator at_allocator;

typedef struct {
  uint64_t current, peak, added, removed;
} at_gauge;

typedef struct {
  at_gauge blocks;
  at_gauge requested_bytes; /* Until a block is reusable, so with pending frees. */
  at_gauge allocated_bytes; /* Rounded, until the program frees the block. */
  at_gauge reserved_bytes;
  uint64_t retries;
  uint64_t out_of_memory_errors;
  uint64_t slow_path_nanoseconds; /* Requests that the cache missed, growth left out. */
} at_statistics;

typedef struct {
  uint64_t first, second;
} at_pool_id;

/* Says whether a request on `stream` belongs to a capture. */
typedef int (*at_stream_filter)(void* context, uint64_t stream);

AT_API int at_create(const char* config, int ordinal, at_allocator** allocator);
AT_API void at_destroy(at_allocator* allocator);
AT_API int at_allocate(at_allocator* allocator, uint64_t bytes, uint64_t stream, uint64_t* address);
AT_API int at_owns(at_allocator* allocator, uint64_t address, int* owns);
AT_API int at_free(at_allocator* allocator, uint64_t address);
/* Ignores an address at which no block of this allocator starts. */
AT_API int at_record_stream(at_allocator* allocator, uint64_t address, uint64_t stream);
AT_API int at_empty_cache(at_allocator* allocator);
AT_API int at_set_memory_fraction(at_allocator* allocator, double fraction);
AT_API int at_add_peer(at_allocator* allocator, int ordinal);
AT_API int at_largest_cached(at_allocator* allocator, uint64_t* bytes);
AT_API int at_get_statistics(at_allocator* allocator, at_statistics* statistics);
AT_API int at_reset_peaks(at_allocator* allocator);
AT_API int at_reset_totals(at_allocator* allocator);

/* Graph pools. Each at_begin_capture holds the pool until one at_release_pool. */
AT_API int at_begin_capture(at_allocator* allocator, at_pool_id pool, at_stream_filter filter,
                            void* context);
AT_API int at_end_capture(at_allocator* allocator, at_pool_id pool);
AT_API int at_release_pool(at_allocator* allocator, at_pool_id pool);

/* Times each driver call on an idle GPU. Gives a JSON object of microseconds. */
AT_API int at_measure_prices(int ordinal, const char** json);

#ifdef __cplusplus
}
#endif

#endif /* AUTOTUNE_H_ */
