// Lays blocks out in segments, as snapshots show them.
#pragma once

#include <vector>

#include "backends/backend.hpp"

namespace autotune {

struct PlacedBlock {
  Address address;
  Stream stream;
  at_block block;
};

struct Segment {
  Run run;
  std::vector<at_block> blocks;
};

// A block outside every run becomes a segment of its own. What no block covers is free.
std::vector<Segment> lay_out(std::vector<Run> runs, std::vector<PlacedBlock> blocks);

}  // namespace autotune
