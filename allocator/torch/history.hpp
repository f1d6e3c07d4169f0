// The memory history of the bundled allocators on one device, and their segments in a snapshot.
#pragma once

#include <c10/util/ApproximateClock.h>

#include <algorithm>
#include <unordered_map>
#include <vector>

#include "common.hpp"

namespace autotune_torch {

using caching::RecordContext;
using caching::TraceEntry;
using Context = std::shared_ptr<c10::GatheredContext>;

// What the job has asked torch to record.
struct Recording {
  std::atomic<bool> enabled{false};
  std::atomic<caching::CreateContextFn> gather{nullptr};
  std::atomic<RecordContext> when{RecordContext::NEVER};
  std::atomic<size_t> most_entries{1};
  std::atomic<unsigned> skipped_actions{0};
};
inline Recording recording;

// Labels that torch keeps for each thread, and stamps on entries. Never freed: tensors are still
// freed after a thread's destructors have run.
struct Labels {
  std::vector<std::string> compiling;
  std::string user;
};
inline thread_local Labels* labels = nullptr;
inline std::atomic<bool> any_labels{false};  // Cheaper to read than a thread's variable.
inline Labels& own_labels() {
  any_labels = true;
  return *(labels ? labels : labels = new Labels);
}

// The stack of the call under way. It is gathered before any lock is taken, since that needs the
// GIL, and the events of the call pick it up here.
class CallStack {
 public:
  explicit CallStack(RecordContext needed) {
    if (C10_LIKELY(recording.when.load(std::memory_order_relaxed) < needed)) return;
    if (const auto gather = recording.gather.load()) context_ = gather();
    if (context_) outer_ = std::exchange(current_, this);
  }
  CallStack(const CallStack&) = delete;
  ~CallStack() {
    if (context_) current_ = outer_;
  }
  static Context current() { return current_ ? current_->context_ : nullptr; }

 private:
  static inline thread_local const CallStack* current_ = nullptr;
  const CallStack* outer_ = nullptr;
  Context context_;
};

class History {
 public:
  explicit History(DeviceIndex device) : device_(device) {}

  static void observe(void* self, const at_event* event) {
    static constexpr TraceEntry::Action kActions[] = {
        TraceEntry::ALLOC,         TraceEntry::FREE_REQUESTED, TraceEntry::FREE_COMPLETED,
        TraceEntry::SEGMENT_ALLOC, TraceEntry::SEGMENT_FREE,   TraceEntry::SEGMENT_MAP,
        TraceEntry::SEGMENT_UNMAP};
    static_cast<History*>(self)->record(kActions[event->action], event->address, event->bytes,
                                        event->stream);
  }

  void record(TraceEntry::Action action, uint64_t address, uint64_t bytes, uint64_t stream) {
    const bool stacks = recording.when.load(std::memory_order_relaxed) != RecordContext::NEVER;
    Context context = stacks ? CallStack::current() : nullptr;
    const Guard guard(mutex_);
    if (action == TraceEntry::FREE_COMPLETED && completes_last(address)) return;
    if (action == TraceEntry::ALLOC && context) allocated_at_[address] = context;
    if (action == TraceEntry::FREE_REQUESTED && !allocated_at_.empty()) {
      // Without a stack of its own, a free carries that of its allocation, as in torch.
      auto known = allocated_at_.extract(address);
      if (known && !context) context = std::move(known.mapped());
    }
    if (recording.when < RecordContext::ALLOC) context = nullptr;
    Entry entry{
        action, false, address, bytes, stream, c10::getApproximateTime(), std::move(context),
        nullptr};
    if (any_labels.load(std::memory_order_relaxed) && labels &&
        (!labels->user.empty() || !labels->compiling.empty())) {
      entry.labels = std::make_shared<Labels>(*labels);
    }
    // NCCL registers each new segment that it hears of, which ours are not fit for.
    if (action != TraceEntry::SEGMENT_ALLOC && action != TraceEntry::SEGMENT_FREE) {
      for (const auto& tracker : trackers_) tracker(in_torchs_form(entry));
    }
    if (!recording.enabled || (recording.skipped_actions >> action & 1)) return;
    if (ring_.size() < recording.most_entries) return ring_.push_back(std::move(entry));
    ring_[oldest_] = std::move(entry);
    if (++oldest_ == ring_.size()) oldest_ = 0;
    __builtin_prefetch(&ring_[std::min(oldest_ + 2, ring_.size() - 1)], 1);
  }

  // After `recording` has changed.
  void adjust(bool clear) {
    const Guard guard(mutex_);
    if (!recording.enabled) allocated_at_.clear();
    if (!clear && ring_.size() == recording.most_entries) return;
    std::rotate(ring_.begin(), ring_.begin() + std::exchange(oldest_, 0), ring_.end());
    const size_t kept = clear ? 0 : std::min<size_t>(ring_.size(), recording.most_entries);
    ring_.erase(ring_.begin(), ring_.end() - kept);
  }

  void add_tracker(caching::AllocatorTraceTracker tracker) {
    const Guard guard(mutex_);
    trackers_.push_back(std::move(tracker));
  }
  bool wanted() {
    const Guard guard(mutex_);
    return recording.enabled || !trackers_.empty();
  }
  Context context_of(uint64_t address) {
    const Guard guard(mutex_);
    const auto found = allocated_at_.find(address);
    return found == allocated_at_.end() ? nullptr : found->second;
  }

  // Merges our entries into those of torch's allocator, by time.
  void merge_into(std::vector<TraceEntry>& entries,
                  const std::function<time_t(c10::approx_time_t)>& nanoseconds) {
    // A failure there may have been mended. The adapter records those that reach the job.
    const auto failure = [](const TraceEntry& entry) { return entry.action_ == TraceEntry::OOM; };
    entries.erase(std::remove_if(entries.begin(), entries.end(), failure), entries.end());
    const size_t theirs = entries.size();
    const Guard guard(mutex_);
    entries.reserve(theirs + 2 * ring_.size());
    for (size_t i = 0; i < ring_.size(); ++i) {
      const Entry& entry = ring_[(oldest_ + i) % ring_.size()];
      entries.push_back(in_torchs_form(entry));
      entries.back().time_.t_ = nanoseconds(entry.time) / 1000;
      if (!entry.completed) continue;
      entries.push_back(entries.back());
      entries.back().action_ = TraceEntry::FREE_COMPLETED;
    }
    std::inplace_merge(entries.begin(), entries.begin() + theirs, entries.end(),
                       [](const auto& a, const auto& b) { return a.time_.t_ < b.time_.t_; });
    entries.erase(entries.begin(),
                  entries.end() - std::min<size_t>(entries.size(), recording.most_entries));
  }

  caching::SegmentInfo describe(const at_segment& ours) {
    caching::SegmentInfo segment;
    segment.device = device_;
    segment.address = ours.address;
    segment.stream = reinterpret_cast<cudaStream_t>(ours.stream);
    segment.is_large = !ours.small;
    segment.is_expandable = ours.expandable;
    for (const at_block* block = ours.blocks; block != ours.blocks + ours.block_count; ++block) {
      auto& info = segment.blocks.emplace_back();
      info.size = block->bytes;
      info.requested_size = block->requested_bytes;
      info.allocated = block->state == AT_BLOCK_LIVE;
      info.active = block->state != AT_BLOCK_FREE;
      if (info.allocated)
        info.context_when_allocated = context_of(ours.address + segment.total_size);
      segment.total_size += info.size;
      segment.allocated_size += info.allocated ? info.size : 0;
      segment.active_size += info.active ? info.size : 0;
      segment.requested_size += info.requested_size;
    }
    return segment;
  }

 private:
  // Smaller and quicker to fill in than torch's own.
  struct Entry {
    TraceEntry::Action action;
    bool completed;  // A free that was requested, and completed at once.
    uint64_t address, bytes, stream;
    c10::approx_time_t time;
    Context context;
    std::shared_ptr<Labels> labels;
  };

  // Most frees complete at once, and then one entry stands for both events.
  bool completes_last(uint64_t address) {
    if (ring_.empty() || !trackers_.empty() || recording.skipped_actions != 0) return false;
    Entry& last = ring_[(oldest_ ? oldest_ : ring_.size()) - 1];
    if (last.action != TraceEntry::FREE_REQUESTED || last.address != address) return false;
    return last.completed = true;
  }

  TraceEntry in_torchs_form(const Entry& entry) const {
    const auto stream = reinterpret_cast<cudaStream_t>(entry.stream);
#if AT_TORCH_RELEASE >= 208
    const bool compiling = entry.labels && !entry.labels->compiling.empty();
    TraceEntry made(entry.action, device_, entry.address, entry.bytes, stream, {0, 0}, entry.time,
                    entry.context, compiling ? entry.labels->compiling.back() : "N/A");
#else
    TraceEntry made(entry.action, device_, entry.address, entry.bytes, stream, entry.time,
                    entry.context);
#endif
#if AT_TORCH_RELEASE >= 210
    if (entry.labels) made.user_metadata_ = entry.labels->user;
#endif
    return made;
  }

  const DeviceIndex device_;
  std::mutex mutex_;
  std::vector<Entry> ring_;
  size_t oldest_ = 0;
  std::unordered_map<uint64_t, Context> allocated_at_;
  std::vector<caching::AllocatorTraceTracker> trackers_;
};

}  // namespace autotune_torch
