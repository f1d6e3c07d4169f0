// Builds a Trace row by row, and refuses (BadInput) any history that cannot have happened.
#pragma once

#include <string_view>
#include <unordered_map>

#include "traces/trace.hpp"

namespace autotune {

inline constexpr std::uint64_t kTraceFormat = 1;
inline constexpr std::size_t kMaxTraceRows = 50'000'000;
inline constexpr std::size_t kMaxTraceStreams = 4096;
inline constexpr Bytes kMaxLiveBytes = 4096 * GiB;
inline constexpr Bytes kMaxMetadataBytes = 1 * MiB;

class TraceBuilder {
 public:
  // An id may be used again once its block is free.
  void allocate(std::uint64_t id, Bytes bytes, Stream stream, std::string_view source);
  void defer(std::uint64_t id);
  void free(std::uint64_t id);
  void empty_cache() { add_row(Op::kEmptyCache, 0); }
  void step(double microseconds);
  void metadata(std::string_view entry);

  // The state at the start. Both come before any other row.
  void start_segment(StartSegment segment);
  void inherit(Address address, Bytes bytes, Stream stream, std::string_view source);

  Trace finish();

 private:
  struct LiveBlock {
    std::uint32_t block;
    bool deferred;
  };
  // Ids are often addresses, whose low bits are all equal.
  struct Scatter {
    std::size_t operator()(std::uint64_t id) const noexcept { return id ^ (id >> 21) * 0x9e3779b1; }
  };
  using LiveBlocks = std::unordered_map<std::uint64_t, LiveBlock, Scatter>;

  void add_row(Op op, std::uint32_t block);
  void add_block(Op op, std::uint64_t id, Bytes bytes, Stream stream, std::string_view source);
  void require_start(Address address) const;
  LiveBlocks::iterator find_live(std::uint64_t id);
  std::uint32_t stream_number(Stream stream);
  std::uint32_t source_number(std::string_view source);

  Trace trace_;
  LiveBlocks live_;
  std::unordered_map<Stream, std::uint32_t> streams_;
  std::unordered_map<std::string, std::uint32_t> sources_;
  Bytes live_bytes_ = 0;
  Bytes start_segment_bytes_ = 0;
};

}  // namespace autotune
