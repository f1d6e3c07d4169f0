#include "traces/cells.hpp"

#include <algorithm>
#include <charconv>

namespace autotune {
namespace {

constexpr auto npos = std::string_view::npos;

bool is_digit(char c) { return c >= '0' && c <= '9'; }

std::string_view trim(std::string_view text) {
  const auto blank = [](char c) { return c == ' ' || c == '\t'; };
  while (!text.empty() && blank(text.front())) text.remove_prefix(1);
  while (!text.empty() && blank(text.back())) text.remove_suffix(1);
  return text;
}

bool parse_digits(std::string_view text, std::uint64_t& value) {
  const char* end = text.data() + text.size();
  const auto result = std::from_chars(text.data(), end, value);
  return result.ec == std::errc() && result.ptr == end;
}

[[noreturn]] void refuse(std::string_view column, std::string_view cell, const char* cause) {
  if (cell.empty()) throw BadInput("`" + std::string(column) + "` is missing");
  throw BadInput("`" + std::string(column) + "` is " + shown(cell) + ", " + cause);
}

// Removes the marks between groups of three digits. Fails if the groups are anything else.
bool ungroup(std::string_view text, std::string& digits) {
  const std::size_t first = text.find_first_not_of("0123456789");
  digits = text.substr(0, first);
  if (first == npos) return true;
  if (first == 0 || first > 3) return false;
  text.remove_prefix(first);
  for (std::string_view mark : {",", ".", " ", "'", "_", "\u00a0", "\u202f", "\u2019"}) {
    if (text.substr(0, mark.size()) != mark) continue;
    for (; text.size() >= mark.size() + 3; text.remove_prefix(mark.size() + 3)) {
      if (text.substr(0, mark.size()) != mark) return false;
      digits += text.substr(mark.size(), 3);
    }
    break;
  }
  return text.empty();
}

struct Number {
  std::uint64_t whole = 0;
  double fraction = 0;
};

// 1.0485760E+06 is 1048576.0. 1.05E+06 is what a spreadsheet left of a longer number.
std::string without_exponent(std::string_view cell, std::string_view column) {
  const std::size_t letter = cell.find_first_of("eE");
  std::string digits(cell.substr(0, letter));
  std::uint64_t shift = 0;
  const bool has_mark = digits.size() > 1 && (digits[1] == '.' || digits[1] == ',');
  if (!has_mark || !parse_digits(cell.substr(letter + 1 + (cell[letter + 1] == '+')), shift) ||
      shift > digits.size() - 2) {
    refuse(column, cell, "which may have lost digits: write it out in full");
  }
  return digits.erase(1, 1).insert(shift + 1, ".") + "0000";
}

Number read_number(std::string_view cell, std::string_view column, char separator) {
  Number number;
  if (parse_digits(cell, number.whole)) return number;
  if (cell.find_first_of("eE") != npos && is_digit(cell.front()) && is_digit(cell.back())) {
    return read_number(without_exponent(cell, column), column, separator);
  }

  std::string_view whole = cell;
  const std::size_t mark = cell.find_last_of(separator == ',' ? "." : ".,");
  if (mark != npos && cell.find(cell[mark]) == mark) {
    whole = cell.substr(0, mark);
    const std::string_view fraction = cell.substr(mark + 1);
    if (!std::all_of(fraction.begin(), fraction.end(), is_digit)) {
      refuse(column, cell, "not a number");
    }
    if (fraction.size() == 3 && !whole.empty() && whole.size() <= 3 && whole[0] != '0') {
      refuse(column, cell, "which could be thousands or a decimal: write digits alone");
    }
    for (auto digit = fraction.rbegin(); digit != fraction.rend(); ++digit) {
      number.fraction = (number.fraction + (*digit - '0')) / 10;
    }
  }
  std::string digits;
  if (!ungroup(whole, digits) || !parse_digits(digits, number.whole)) {
    refuse(column, cell, "not a number from 0 to 2^64");
  }
  return number;
}

}  // namespace

bool split_cells(std::string& line, char separator, std::vector<std::string_view>& cells) {
  cells.clear();
  char* const text = line.data();
  const std::size_t size = line.size();
  for (std::size_t at = 0; at <= size; ++at) {
    while (at < size && text[at] == ' ' && separator != ' ') ++at;
    const std::size_t start = at;
    std::size_t end = at;
    if (at < size && text[at] == '"') {
      for (++at;; text[end++] = text[at++]) {
        if (at == size) return false;
        if (text[at] == '"' && text[++at] != '"') break;  // text[size] is the terminator.
      }
    }
    while (at < size && text[at] != separator) text[end++] = text[at++];
    cells.push_back(trim({text + start, end - start}));
  }
  return true;
}

std::uint64_t read_whole(std::string_view cell, std::string_view column, char separator) {
  const Number number = read_number(cell, column, separator);
  if (number.fraction != 0) refuse(column, cell, "not a whole number");
  return number.whole;
}

double read_decimal(std::string_view cell, std::string_view column, char separator) {
  const Number number = read_number(cell, column, separator);
  return static_cast<double>(number.whole) + number.fraction;
}

std::string shown(std::string_view cell) {
  constexpr std::size_t kLongest = 40;
  std::string text(cell.substr(0, kLongest));
  std::replace_if(
      text.begin(), text.end(), [](unsigned char c) { return c < ' ' || c == 127; }, '?');
  return "`" + text + (cell.size() > kLongest ? "...`" : "`");
}

}  // namespace autotune
