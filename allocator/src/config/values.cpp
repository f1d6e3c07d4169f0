#include "config/values.hpp"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstdio>

namespace autotune {
namespace {

struct Unit {
  std::string_view name;
  Bytes bytes;
};

constexpr Unit kBinaryUnits[] = {{"TiB", 1024 * GiB}, {"GiB", GiB}, {"MiB", MiB}, {"KiB", KiB}};
constexpr Unit kOtherUnits[] = {{"", 1},
                                {"B", 1},
                                {"kB", 1000},
                                {"MB", 1000'000},
                                {"GB", 1000'000'000},
                                {"TB", 1000'000'000'000}};
constexpr double kLargestSize = 9e15;  // A double holds every whole number below this.

std::string quoted(std::string_view text) { return "`" + std::string(text.substr(0, 80)) + "`"; }

// Takes a leading number of at least zero off `text`.
bool take_number(std::string_view& text, double& number) {
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || !std::isfinite(number) || std::signbit(number)) return false;
  text = trimmed(text.substr(static_cast<std::size_t>(end - text.data())));
  return true;
}

Bytes unit_bytes(std::string_view name) {
  const std::string lower = lower_case(name);
  for (const Unit& unit : kBinaryUnits) {
    const std::string known = lower_case(unit.name);
    if (lower == known || lower == known.substr(0, 2)) return unit.bytes;
  }
  for (const Unit& unit : kOtherUnits) {
    if (lower == lower_case(unit.name)) return unit.bytes;
  }
  return 0;
}

}  // namespace

std::string_view trimmed(std::string_view text) {
  const std::size_t first = text.find_first_not_of(" \t\r\n");
  if (first == std::string_view::npos) return {};
  return text.substr(first, text.find_last_not_of(" \t\r\n") - first + 1);
}

std::string lower_case(std::string_view text) {
  std::string lower(text);
  for (char& letter : lower) {
    if (letter >= 'A' && letter <= 'Z') letter = static_cast<char>(letter - 'A' + 'a');
  }
  return lower;
}

Bytes parse_size(std::string_view text) {
  std::string_view rest = trimmed(text);
  double number = 0;
  const Bytes unit = take_number(rest, number) ? unit_bytes(rest) : 0;
  if (unit == 0 || (unit == 1 && number != std::floor(number))) {
    throw BadInput(quoted(text) + " is not a size. Write it like 512B, 16MiB or 40 GB.");
  }
  const double bytes = number * static_cast<double>(unit);
  if (bytes > kLargestSize) throw BadInput(quoted(text) + " is too large a size.");
  return static_cast<Bytes>(std::llround(bytes));
}

double parse_fraction(std::string_view text) {
  std::string_view rest = trimmed(text);
  double number = 0;
  if (!take_number(rest, number) || !(rest.empty() || rest == "%")) {
    throw BadInput(quoted(text) + " is not a share. Write it like 0.05 or 5%.");
  }
  // Six decimals, so that 0.7% and 0.007 are one value.
  return std::round(number * (rest.empty() ? 1e6 : 1e4)) / 1e6;
}

bool parse_bool(std::string_view text) {
  const std::string word = lower_case(trimmed(text));
  if (word == "true" || word == "on" || word == "yes" || word == "1") return true;
  if (word == "false" || word == "off" || word == "no" || word == "0") return false;
  throw BadInput(quoted(text) + " is neither True nor False.");
}

std::string size_text(Bytes bytes) {
  for (const Unit& unit : kBinaryUnits) {
    if (bytes != 0 && bytes % unit.bytes == 0) {
      return std::to_string(bytes / unit.bytes) + std::string(unit.name);
    }
  }
  return std::to_string(bytes) + "B";
}

std::string approximate_size_text(Bytes bytes) {
  for (const Unit& unit : kBinaryUnits) {
    if (bytes >= unit.bytes && unit.bytes <= GiB) {
      char text[32];
      std::snprintf(text, sizeof text, "%.2f ",
                    static_cast<double>(bytes) / static_cast<double>(unit.bytes));
      return text + std::string(unit.name);
    }
  }
  return std::to_string(bytes) + " bytes";
}

std::string number_text(double number) {
  char text[32];
  return {text, std::to_chars(text, text + sizeof text, number, std::chars_format::fixed).ptr};
}

}  // namespace autotune
