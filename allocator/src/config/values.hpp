// Reads and prints the values that knobs take. Each reader throws BadInput.
#pragma once

#include <string>
#include <string_view>

#include "common.hpp"

namespace autotune {

std::string_view trimmed(std::string_view text);
std::string lower_case(std::string_view text);

// `512`, `512B`, `16MiB`, `1.5 GB`. KiB, MiB, ... are powers of 1024, and kB, MB, ... of 1000.
Bytes parse_size(std::string_view text);
// `0.05` or `5%`.
double parse_fraction(std::string_view text);
bool parse_bool(std::string_view text);

// In the largest binary unit that is exact.
std::string size_text(Bytes bytes);
// Rounded, for messages, as torch writes it.
std::string approximate_size_text(Bytes bytes);
std::string number_text(double number);

}  // namespace autotune
