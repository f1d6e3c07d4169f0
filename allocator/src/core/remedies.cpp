#include "core/remedies.hpp"

#include "config/values.hpp"

namespace autotune {
namespace {

// Once the host is in use, a flush must bring this much within reach to be worth its wait.
constexpr Bytes kWorthAFlush = 32 * MiB;

Block attempt(const Shortage& need, const Effort& effort) {
  return need.pool.attempt(need.bytes, need.stream, effort);
}

Block be_frugal(const Shortage& need) { return attempt(need, need.pool.effort()); }

Block await_pending_frees(const Shortage& need) {
  if (need.pool.pending.empty()) return {};
  need.pool.await_pending();
  return be_frugal(need);
}

Block ask_neighbours(const Shortage& need) {
  need.relieve_neighbours();
  return be_frugal(need);
}

Block flush(const Shortage& need) {
  Pool& pool = need.pool;
  if (pool.backend->footprint().host_reserved_bytes != 0 &&
      pool.backend->bytes_out_of_reach(need.bytes, need.stream) < kWorthAFlush) {
    return {};
  }
  pool.ledger.note_retry();
  pool.release_cache(Release::kCardUnderPressure);
  if (const Block block = be_frugal(need)) return block;
  // What is left lies in pages that other streams partly use.
  pool.device.synchronize();
  Effort effort = pool.effort();
  effort.device_idle = true;
  return attempt(need, effort);
}

Block spill(const Shortage& need) {
  if (need.pool.config.spill == 0) return {};
  Effort effort = need.pool.effort();
  effort.spill = true;
  const Block block = attempt(need, effort);
  if (block && need.pool.backend->host_bytes_of(block, need.bytes)) need.pool.ledger.note_spill();
  return block;
}

// The host's cache may belong to another stream or arena, and the margin beats a certain failure.
Block spill_with_everything(const Shortage& need) {
  Pool& pool = need.pool;
  if (pool.config.spill == 0) return {};
  pool.ledger.note_retry();
  pool.release_cache(Release::kAllUnderPressure);
  if (const Block block = spill(need)) return block;
  struct WithoutMargin {
    Budget& budget;
    ~WithoutMargin() { budget.keep_library_margin(true); }
  } restore{pool.budget};
  pool.budget.keep_library_margin(false);
  return spill(need);
}

struct Remedy {
  Block (*serve)(const Shortage&);
  bool during_capture;  // A capture forbids waits, and what it records should not stay slow.
};

constexpr Remedy kRemedies[] = {{be_frugal, true},       {await_pending_frees, false},
                                {ask_neighbours, false}, {flush, false},
                                {spill, false},          {spill_with_everything, false}};

}  // namespace

Block remedy(const Shortage& shortage) {
  for (const Remedy& each : kRemedies) {
    if (shortage.pool.capture == AT_CAPTURING && !each.during_capture) continue;
    if (const Block block = each.serve(shortage)) return block;
  }
  give_up(shortage.pool, shortage.bytes);
}

// In torch's words, which tools and tests match on.
void give_up(Pool& pool, Bytes bytes) {
  const at_statistics now = pool.statistics();
  const CardMemory card = pool.device.card_memory();
  const Bytes neighbours = pool.budget.neighbour_bytes(), spilled = now.spilled_bytes.current;
  const Bytes allocated =
      now.all.allocated_bytes.current - std::min(now.all.allocated_bytes.current, spilled);
  const Bytes reserved = now.all.reserved_bytes.current;
  const auto text = approximate_size_text;
  std::string message = "CUDA out of memory. Tried to allocate " + text(bytes) + ". GPU " +
                        std::to_string(pool.device.ordinal()) + " has a total capacity of " +
                        text(card.total_bytes) + " of which " + text(card.free_bytes) +
                        " is free. ";
  if (pool.budget.limit_bytes() != kUnlimited)
    message += text(pool.budget.limit_bytes()) + " allowed; ";
  message +=
      "Of the allocated memory " + text(allocated + neighbours) + " is allocated by PyTorch, ";
  if (neighbours != 0) {
    message += "with " + text(neighbours) + " allocated in private pools (e.g., CUDA Graphs), ";
  }
  message += "and " + text(reserved - std::min(reserved, allocated)) +
             " is reserved by PyTorch but unallocated.";
  if (pool.config.spill != 0) {
    message +=
        " Spilled to the host: " + text(spilled) + " of at most " + text(pool.config.spill) + ".";
  }
  throw OutOfMemory(message + " Allocator: autotune, " + canonical_text(pool.config) + ".");
}

}  // namespace autotune
