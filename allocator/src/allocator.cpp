#include "allocator.hpp"

#include <algorithm>
#include <chrono>

#include "backends/backends.hpp"
#include "config/values.hpp"

namespace autotune {
namespace {

using Guard = std::lock_guard<std::mutex>;

// Larger than any card, and small enough that rounding cannot overflow.
constexpr Bytes kLargestRequest = Bytes{1} << 42;

void raise(at_gauge& gauge, std::uint64_t amount) {
  gauge.added += amount;
  gauge.current += amount;
  gauge.peak = std::max(gauge.peak, gauge.current);
}

void lower(at_gauge& gauge, std::uint64_t amount) {
  gauge.removed += amount;
  gauge.current -= amount;
}

template <typename Visit>
void each_gauge(at_statistics& all, Visit visit) {
  for (at_gauge* gauge :
       {&all.blocks, &all.requested_bytes, &all.allocated_bytes, &all.reserved_bytes}) {
    visit(*gauge);
  }
}

Bytes share_of(Bytes bytes, double fraction) {
  return fraction >= 1 ? bytes : static_cast<Bytes>(static_cast<double>(bytes) * fraction);
}

}  // namespace

Allocator::Allocator(Device& device, const Config& config)
    : device_(device), config_(config), backend_(make_backend(device, config)), pending_(device) {}

Allocator::~Allocator() {
  try {
    for (auto& entry : graph_pools_) entry.second.holders = 0;
    release_cache();
  } catch (const DriverError&) {
    // The driver is gone or broken, and its memory with it.
  }
}

Address Allocator::allocate(Bytes bytes, Stream stream) {
  if (bytes == 0) return 0;
  const Guard guard(mutex_);
  if (bytes > kLargestRequest) give_up(bytes);
  if (!pending_.empty() && captures_.empty()) collect_pending();
  Backend& backend = captures_.empty() ? *backend_ : backend_for(stream);
  Block block = backend.reuse(bytes, stream);
  if (!block) block = obtain(backend, bytes, stream);
  live_.insert({block, bytes, stream, &backend});
  raise(statistics_.blocks, 1);
  raise(statistics_.requested_bytes, bytes);
  raise(statistics_.allocated_bytes, round_up(bytes, 512));
  return block.address;
}

void Allocator::free(Address address) {
  if (address == 0) return;
  const Guard guard(mutex_);
  const LiveBlock* found = live_.extract(address);
  if (!found) throw std::invalid_argument("freed an address at which no live block starts");
  const LiveBlock& live = *found;
  lower(statistics_.blocks, 1);
  lower(statistics_.allocated_bytes, round_up(live.bytes, 512));
  if (!other_streams_.empty() && defer(live)) return;
  try {
    recycle(live);
  } catch (const DriverError&) {
    // Destructors call `free`, so it must not fail. The next request tries the call again.
    pending_.add(live, {});
  }
}

bool Allocator::defer(const LiveBlock& live) {
  const auto others = other_streams_.extract(live.block.address);
  if (!others) return false;
  pending_.add(live, others.mapped());
  try {
    if (captures_.empty()) pending_.fence();
  } catch (const DriverError&) {
    // The next request records the events instead.
  }
  return true;
}

bool Allocator::owns(Address address) {
  const Guard guard(mutex_);
  return live_.find(address) != nullptr;
}

void Allocator::recycle(const LiveBlock& live) {
  live.backend->free(live.block, live.bytes, live.stream);
  lower(statistics_.requested_bytes, live.bytes);
}

void Allocator::collect_pending() {
  pending_.collect([this](const LiveBlock& live) { recycle(live); });
}

void Allocator::record_stream(Address address, Stream stream) {
  const Guard guard(mutex_);
  const LiveBlock* live = live_.find(address);
  if (!live || live->stream == stream) return;
  auto& streams = other_streams_[address];
  if (std::find(streams.begin(), streams.end(), stream) == streams.end()) streams.push_back(stream);
}

Block Allocator::obtain(Backend& backend, Bytes bytes, Stream stream) {
  const auto start = std::chrono::steady_clock::now();
  const Bytes highest_before = highest_reserved_bytes_;
  Block block;
  try {
    block = backend.obtain(bytes, stream, {room_bytes(), false, !captures_.empty()});
  } catch (const OutOfMemory&) {
    block = obtain_under_pressure(backend, bytes, stream);
  }
  note_reserved();
  if (highest_reserved_bytes_ == highest_before) {
    const std::chrono::nanoseconds spent = std::chrono::steady_clock::now() - start;
    statistics_.slow_path_nanoseconds += static_cast<std::uint64_t>(spent.count());
  }
  return block;
}

// Tries ever costlier remedies. The last two wait for the device, which a capture forbids.
Block Allocator::obtain_under_pressure(Backend& backend, Bytes bytes, Stream stream) {
  const bool capturing = !captures_.empty();
  const auto serve = [&] {
    try {
      const Block cached = backend.reuse(bytes, stream);
      return cached ? cached : backend.obtain(bytes, stream, {room_bytes(), true, capturing});
    } catch (const OutOfMemory&) {
      return Block{};
    }
  };
  if (const Block block = serve()) return block;
  if (capturing) give_up(bytes);
  if (!pending_.empty()) {
    device_.synchronize();
    collect_pending();
    if (const Block block = serve()) return block;
  }
  ++statistics_.retries;
  release_cache();
  if (const Block block = serve()) return block;
  give_up(bytes);
}

Bytes Allocator::room_bytes() {
  note_reserved();
  Bytes room = limit_bytes_;
  if (room != kUnlimited) room -= std::min(room, statistics_.reserved_bytes.current);
  if (config_.reserve > 0) {
    const CardMemory card = device_.card_memory();
    const Bytes kept = share_of(card.total_bytes, config_.reserve);
    room = std::min(room, card.free_bytes - std::min(card.free_bytes, kept));
  }
  return room;
}

void Allocator::give_up(Bytes bytes) {
  ++statistics_.out_of_memory_errors;
  note_reserved();
  const CardMemory card = device_.card_memory();
  const auto text = approximate_size_text;
  std::string message = "CUDA out of memory. Tried to allocate " + text(bytes) + " with " +
                        text(statistics_.requested_bytes.current) + " live and " +
                        text(statistics_.reserved_bytes.current) + " reserved. The card has " +
                        text(card.free_bytes) + " free of " + text(card.total_bytes) + ".";
  if (limit_bytes_ != kUnlimited) message += " This process may use " + text(limit_bytes_) + ".";
  throw OutOfMemory(message + " Allocator: autotune, " + canonical_text(config_) + ".");
}

void Allocator::note_reserved() {
  Bytes now = backend_->reserved_bytes();
  for (const auto& entry : graph_pools_) now += entry.second.backend->reserved_bytes();
  at_gauge& gauge = statistics_.reserved_bytes;
  now > gauge.current ? raise(gauge, now - gauge.current) : lower(gauge, gauge.current - now);
  highest_reserved_bytes_ = std::max(highest_reserved_bytes_, now);
}

void Allocator::release_cache() {
  if (!pending_.empty()) {
    pending_.fence();
    device_.synchronize();
    collect_pending();
  }
  backend_->release_cache();
  for (auto pool = graph_pools_.begin(); pool != graph_pools_.end();) {
    const bool released = pool->second.holders == 0;
    if (released) pool->second.backend->release_cache();
    const bool empty = released && pool->second.backend->reserved_bytes() == 0;
    pool = empty ? graph_pools_.erase(pool) : std::next(pool);
  }
}

void Allocator::empty_cache() {
  const Guard guard(mutex_);
  if (captures_.empty()) release_cache();
}

void Allocator::set_memory_fraction(double fraction) {
  if (!(fraction >= 0 && fraction <= 1)) throw BadInput("a memory fraction lies between 0 and 1");
  const Guard guard(mutex_);
  limit_bytes_ = fraction == 1 ? kUnlimited : share_of(device_.card_memory().total_bytes, fraction);
}

void Allocator::add_peer(int ordinal) {
  const Guard guard(mutex_);
  device_.add_peer(ordinal);
  backend_->refresh_access();
  for (auto& entry : graph_pools_) entry.second.backend->refresh_access();
}

Backend& Allocator::backend_for(Stream stream) {
  for (auto capture = captures_.rbegin(); capture != captures_.rend(); ++capture) {
    if (capture->filter(stream)) return *capture->backend;
  }
  return *backend_;
}

void Allocator::begin_capture(GraphPoolId pool, std::function<bool(Stream)> filter) {
  const Guard guard(mutex_);
  if (config_.backend == BackendKind::kAsync || config_.backend == BackendKind::kManaged) {
    throw Unsupported("CUDA graph capture is not supported by the autotune allocator with " +
                      canonical_text(config_) + ". Use backend:vmm or backend:pool.");
  }
  GraphPool& graph_pool = graph_pools_[pool];
  // It only serves requests during captures, when no view is ever retired.
  if (!graph_pool.backend) graph_pool.backend = make_backend(device_, config_);
  ++graph_pool.holders;
  captures_.push_back({pool, graph_pool.backend.get(), std::move(filter)});
}

void Allocator::end_capture(GraphPoolId pool) {
  const Guard guard(mutex_);
  const auto capture = std::find_if(captures_.begin(), captures_.end(),
                                    [&](const Capture& other) { return other.pool == pool; });
  if (capture == captures_.end()) throw std::invalid_argument("no capture uses this pool");
  captures_.erase(capture);
}

void Allocator::release_pool(GraphPoolId pool) {
  const Guard guard(mutex_);
  const auto found = graph_pools_.find(pool);
  if (found != graph_pools_.end() && found->second.holders > 0) --found->second.holders;
}

at_statistics Allocator::statistics() {
  const Guard guard(mutex_);
  note_reserved();
  return statistics_;
}

void Allocator::reset_peaks() {
  const Guard guard(mutex_);
  note_reserved();
  each_gauge(statistics_, [](at_gauge& gauge) { gauge.peak = gauge.current; });
}

void Allocator::reset_totals() {
  const Guard guard(mutex_);
  each_gauge(statistics_, [](at_gauge& gauge) { gauge.added = gauge.removed = 0; });
  statistics_.retries = statistics_.out_of_memory_errors = 0;
}

Bytes Allocator::largest_cached_bytes() {
  const Guard guard(mutex_);
  return backend_->largest_cached_bytes();
}

std::size_t Allocator::bookkeeping_records() {
  const Guard guard(mutex_);
  return backend_->bookkeeping_records() + live_.size() + pending_.size() + other_streams_.size() +
         graph_pools_.size();
}

}  // namespace autotune
