#include "traces/parser.hpp"

#include <algorithm>

#include "config/values.hpp"
#include "traces/cells.hpp"

namespace autotune {
namespace {

constexpr std::string_view kColumnNames[] = {"op", "id", "bytes", "stream", "step_us", "note"};
constexpr std::size_t kMaxTitleLines = 50;
constexpr std::size_t kFreeSkippedLines = 1'000'000;
constexpr char kNoHeader[] =
    "line 1: this is neither a torch memory snapshot nor a CSV trace with the header "
    "`op,id,bytes,stream,step_us`";

bool is_blank(std::string_view cell) { return cell.empty(); }

}  // namespace

void TraceParser::feed(std::string_view chunk) {
  while (!chunk.empty()) {
    if (after_carriage_return_ && chunk.front() == '\n') chunk.remove_prefix(1);
    after_carriage_return_ = false;
    const auto end =
        std::find_if(chunk.begin(), chunk.end(), [](char c) { return c == '\n' || c == '\r'; });
    const auto length = static_cast<std::size_t>(end - chunk.begin());
    if (line_.size() + length > kMaxLineBytes) {
      throw BadInput("line " + std::to_string(line_number_) +
                     ": longer than the limit of 64 KiB. Is this a trace?");
    }
    line_.append(chunk.substr(0, length));
    if (end == chunk.end()) return;
    after_carriage_return_ = *end == '\r';
    chunk.remove_prefix(length + 1);
    end_line();
  }
}

Trace TraceParser::finish() {
  if (line_number_ == 1 && line_.empty()) throw BadInput("the file is empty");
  end_line();
  if (!separator_) throw BadInput(kNoHeader);
  return builder_.finish();
}

void TraceParser::end_line() {
  if (!separator_ && line_number_ > kMaxTitleLines) throw BadInput(kNoHeader);
  try {
    separator_ ? read_row() : look_for_header();
  } catch (const BadInput& error) {
    throw BadInput("line " + std::to_string(line_number_) + ": " + error.what());
  }
  line_.clear();
  ++line_number_;
}

// Lines above the header are a title, or Excel's `sep=;`.
void TraceParser::look_for_header() {
  for (const char separator : {',', ';', '\t', '|'}) {
    std::string line = lower_case(line_);
    if (split_cells(line, separator, cells_) && read_header()) {
      separator_ = separator;
      return;
    }
    const bool is_allocation = cells_.size() >= 3 && cells_[0] == "a";
    if (is_allocation) throw BadInput("the header `op,id,bytes,stream,step_us` must come first");
  }
}

bool TraceParser::read_header() {
  if (cells_.size() < 2 || std::count(cells_.begin(), cells_.end(), "op") == 0) return false;
  positions_.fill(kAbsent);
  for (std::size_t position = 0; position < cells_.size(); ++position) {
    std::string name(cells_[position]);
    std::replace_if(name.begin(), name.end(), [](char c) { return c == ' ' || c == '-'; }, '_');
    const auto known = std::find(std::begin(kColumnNames), std::end(kColumnNames), name);
    if (known == std::end(kColumnNames)) continue;
    std::size_t& slot = positions_[known - std::begin(kColumnNames)];
    if (slot != kAbsent) throw BadInput("the header has the column " + shown(name) + " twice");
    slot = position;
  }
  for (const Column column : {kId, kBytes, kStream}) {
    if (positions_[column] == kAbsent) {
      throw BadInput("the header has no column " + shown(kColumnNames[column]));
    }
  }
  header_cells_ = cells_.size();
  return true;
}

void TraceParser::read_row() {
  if (line_[0] == '#') return skip_line();
  if (!split_cells(line_, separator_, cells_)) throw BadInput("a quote is not closed");
  const std::string_view op = cell(kOp);
  if (op.empty() && std::all_of(cells_.begin(), cells_.end(), is_blank)) return skip_line();
  if (cells_.size() > header_cells_ &&
      !std::all_of(cells_.begin() + header_cells_, cells_.end(), is_blank)) {
    throw BadInput("the row has more cells than the header. Quote a cell that holds " +
                   shown({&separator_, 1}));
  }
  switch (op.size() == 1 ? op[0] | 0x20 : 0) {  // Lower case.
    case 'a':
      return builder_.allocate(whole(kId), whole(kBytes), whole(kStream), cell(kNote));
    case 'f':
      return builder_.free(whole(kId));
    case 'd':
      return builder_.defer(whole(kId));
    case 's':
      return builder_.step(
          cell(kStepUs).empty() ? 0 : read_decimal(cell(kStepUs), "step_us", separator_));
    case 'e':
      return builder_.empty_cache();
    case 'm':
      return builder_.metadata(cell(kNote));
    case 'l':
      return builder_.inherit(whole(kId), whole(kBytes), whole(kStream), cell(kNote));
    case 'g':
      return read_start_segment();
    default:
      throw BadInput("`op` is " + shown(op) + ", not one of a, d, f, s, e, m, g, l");
  }
}

void TraceParser::read_start_segment() {
  const std::string kind = lower_case(cell(kNote));
  builder_.start_segment({whole(kId), whole(kBytes), whole(kStream),
                          kind.find("small") != kind.npos, kind.find("expandable") != kind.npos});
}

// A double-spaced file passes; one that unpacks into endless blank lines does not.
void TraceParser::skip_line() {
  if (++skipped_lines_ > kFreeSkippedLines + line_number_ / 4 * 3) {
    throw BadInput("the file passes the limit of blank and comment lines");
  }
}

std::string_view TraceParser::cell(Column column) const {
  return positions_[column] < cells_.size() ? cells_[positions_[column]] : std::string_view();
}

std::uint64_t TraceParser::whole(Column column) const {
  return read_whole(cell(column), kColumnNames[column], separator_);
}

}  // namespace autotune
