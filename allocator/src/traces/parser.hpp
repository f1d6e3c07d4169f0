// Reads a CSV trace from UTF-8 chunks, so that the unpacked file is never in memory at once.
#pragma once

#include <array>
#include <string>
#include <string_view>
#include <vector>

#include "traces/builder.hpp"

namespace autotune {

inline constexpr std::size_t kMaxLineBytes = 64 * KiB;

// Throws BadInput, starting "line N: " where a line is at fault. It is of no use after that.
class TraceParser {
 public:
  // A chunk may end anywhere.
  void feed(std::string_view chunk);
  Trace finish();

 private:
  enum Column { kOp, kId, kBytes, kStream, kStepUs, kNote, kColumnCount };
  static constexpr std::size_t kAbsent = ~std::size_t{0};

  void end_line();
  void look_for_header();
  bool read_header();
  void read_row();
  void read_start_segment();
  void skip_line();
  std::string_view cell(Column column) const;
  std::uint64_t whole(Column column) const;

  TraceBuilder builder_;
  std::string line_;
  std::vector<std::string_view> cells_;
  std::array<std::size_t, kColumnCount> positions_{};
  std::size_t header_cells_ = 0;
  std::size_t line_number_ = 1;
  std::size_t skipped_lines_ = 0;
  char separator_ = 0;  // 0 until the header has been read.
  bool after_carriage_return_ = false;
};

}  // namespace autotune
