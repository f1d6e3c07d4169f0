// Lines and numbers of a CSV file, as programs and spreadsheets write them. All throw BadInput.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "common.hpp"

namespace autotune {

// Splits `line` into trimmed cells, which point into it. Quoted cells are unescaped in place.
// Returns false if a quote is left open.
bool split_cells(std::string& line, char separator, std::vector<std::string_view>& cells);

// Takes 4096, 4096.0 and 1,048,576. `separator` is the file's: where it is a comma, a comma is no
// decimal mark. A number that could be read two ways, or that has lost digits, is refused.
std::uint64_t read_whole(std::string_view cell, std::string_view column, char separator);
// The same, with a fraction allowed.
double read_decimal(std::string_view cell, std::string_view column, char separator);

// The start of a cell in backticks, safe to print.
std::string shown(std::string_view cell);

}  // namespace autotune
