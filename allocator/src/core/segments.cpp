#include "core/segments.hpp"

#include <algorithm>

namespace autotune {

std::vector<Segment> lay_out(std::vector<Run> runs, std::vector<PlacedBlock> blocks) {
  const auto by_address = [](const auto& a, const auto& b) { return a.address < b.address; };
  std::sort(runs.begin(), runs.end(), by_address);
  std::sort(blocks.begin(), blocks.end(), by_address);
  std::vector<Segment> segments;
  auto next = blocks.begin();
  const auto add_loose_below = [&](Address end) {
    for (; next != blocks.end() && next->address < end; ++next) {
      const Bytes bytes = next->block.bytes;
      segments.push_back({{next->address, bytes, next->stream, bytes <= kLargestSmallBlock, false},
                          {next->block}});
    }
  };
  for (const Run& run : runs) {
    add_loose_below(run.address);
    Segment segment{run, {}};
    Address covered = run.address;
    const auto free_until = [&](Address end) {
      if (end != covered) segment.blocks.push_back({AT_BLOCK_FREE, end - covered, 0});
    };
    for (; next != blocks.end() && next->address < run.address + run.bytes; ++next) {
      free_until(next->address);
      segment.blocks.push_back(next->block);
      covered = next->address + next->block.bytes;
    }
    free_until(run.address + run.bytes);
    segments.push_back(std::move(segment));
  }
  add_loose_below(~Address{0});
  return segments;
}

}  // namespace autotune
