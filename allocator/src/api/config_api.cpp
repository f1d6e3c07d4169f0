#include "api/status.hpp"
#include "config/config.hpp"
#include "config/values.hpp"

using namespace autotune;

const char* at_knob_table() { return hand_out(knob_table_json()); }

const char* at_backend_table() { return hand_out(backend_table_json()); }

int at_normalize_config(const char* text, const char** canonical) {
  return guarded([&] { *canonical = hand_out(canonical_text(parse_config(text))); });
}

int at_parse_size(const char* text, uint64_t* bytes) {
  return guarded([&] { *bytes = parse_size(text); });
}

int at_parse_fraction(const char* text, double* fraction) {
  return guarded([&] { *fraction = parse_fraction(text); });
}
