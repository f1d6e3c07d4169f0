// The configuration of a bundled backend: `key:value,key:value`.
#pragma once

#include <string>
#include <string_view>

#include "common.hpp"

namespace autotune {

enum class BackendKind { kVmm, kPool, kAsync, kManaged };

// Only `parse_config` fills one in: the defaults stand in the knob table.
struct Config {
  BackendKind backend;
  Bytes page_size;
  Bytes min_page_size;
  Bytes stitch_threshold;  // kUnlimited is `off`.
  bool expandable;
  bool share_streams;
  double headroom;
  Bytes round_cutoff;
  Bytes min_block;
  double reserve;
  Bytes release_threshold;  // kUnlimited is `off`.
  bool prefetch;
  bool prefer_device;
};

// Throws BadInput with the rule, the value and the way out.
Config parse_config(std::string_view text);
// The backend, then every knob that is not at its default. Equal configurations print equally.
std::string canonical_text(const Config& config);
// Every knob with its backends, type, range, default and help.
std::string knob_table_json();

}  // namespace autotune
