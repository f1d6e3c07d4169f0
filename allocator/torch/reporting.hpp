// The part of torch's interface that reports: statistics, history, snapshots and observers.
#pragma once

#include "forwarding.hpp"

namespace autotune_torch {

class Reporting : public PoolForwarding {
 public:
  DeviceStats getDeviceStats(DeviceIndex device) override {
    return dispatch->on(device).statistics();
  }
  void resetPeakStats(DeviceIndex device) override { dispatch->on(device).reset_peaks(); }
  void resetAccumulatedStats(DeviceIndex device) override { dispatch->on(device).reset_totals(); }

  void attachOutOfMemoryObserver(caching::OutOfMemoryObserver observer) override {
    dispatch->add_observer(std::move(observer));
  }
  void attachAllocatorTraceTracker(caching::AllocatorTraceTracker tracker) override {
    torchs_.attachAllocatorTraceTracker(tracker);
    for (Caches* caches : dispatch->devices()) {
      caches->history.add_tracker(tracker);
      caches->brief();
    }
  }

  bool isHistoryEnabled() override { return recording.enabled; }
  void recordAnnotation(const std::vector<std::pair<std::string, std::string>>& notes) override {
    torchs_.recordAnnotation(notes);
  }

#if AT_TORCH_RELEASE >= 211
  void recordHistory(bool enabled, caching::CreateContextFn gather, size_t most, RecordContext when,
                     bool clear, const std::vector<std::string>& skipped) override {
    torchs_.recordHistory(enabled, gather, most, when, clear, skipped);
    recording.skipped_actions = 0;
    for (const std::string& name : skipped) {
      recording.skipped_actions |= 1u << c10::CachingDeviceAllocator::parseTraceEntryAction(name);
    }
    record(enabled, gather, most, when, clear);
  }
  caching::SnapshotInfo snapshot(MempoolId_t pool, bool traces) override {
    caching::SnapshotInfo theirs = torchs_.snapshot(pool, traces);
    return pool == MempoolId_t{} ? with_ours(std::move(theirs), traces) : theirs;
  }
#elif AT_TORCH_RELEASE >= 208
  void recordHistory(bool enabled, caching::CreateContextFn gather, size_t most, RecordContext when,
                     bool clear) override {
    torchs_.recordHistory(enabled, gather, most, when, clear);
    record(enabled, gather, most, when, clear);
  }
  caching::SnapshotInfo snapshot(MempoolId_t pool) override {
    caching::SnapshotInfo theirs = torchs_.snapshot(pool);
    return pool == MempoolId_t{} ? with_ours(std::move(theirs), true) : theirs;
  }
#else
  void recordHistory(bool enabled, caching::CreateContextFn gather, size_t most,
                     RecordContext when) override {
    torchs_.recordHistory(enabled, gather, most, when);
    record(enabled, gather, most, when, false);
  }
  caching::SnapshotInfo snapshot() override { return with_ours(torchs_.snapshot(), true); }
#endif

#if AT_TORCH_RELEASE >= 208
  void pushCompileContext(std::string& label) override {
    torchs_.pushCompileContext(label);
    if (recording.enabled) own_labels().compiling.push_back(label);
  }
  void popCompileContext() override {
    torchs_.popCompileContext();
    if (labels && !labels->compiling.empty()) labels->compiling.pop_back();
  }
#endif
#if AT_TORCH_RELEASE >= 210
  void setUserMetadata(const std::string& label) override {
    torchs_.setUserMetadata(own_labels().user = label);
  }
  std::string getUserMetadata() override { return torchs_.getUserMetadata(); }
#endif
#if AT_TORCH_RELEASE >= 212
  Context getContextForPointer(const void* block) override {
    for (Caches* caches : dispatch->devices()) {
      if (Context context = caches->history.context_of(number(block))) return context;
    }
    return torchs_.getContextForPointer(block);
  }
  void attachOomRejectionObserver(caching::OomRejectionObserver observer) override {
    torchs_.attachOomRejectionObserver(std::move(observer));
  }
#endif
#if AT_TORCH_RELEASE >= 214
  bool supportsUserMetadata() override { return true; }
#endif

 private:
  static void record(bool enabled, caching::CreateContextFn gather, size_t most, RecordContext when,
                     bool clear) {
    recording.gather = enabled ? gather : nullptr;
    recording.when = enabled ? when : RecordContext::NEVER;
    recording.most_entries = std::max<size_t>(most, 1);
    recording.enabled = enabled;
    for (Caches* caches : dispatch->devices()) {
      caches->brief();
      caches->history.adjust(clear || !enabled);
    }
  }

  caching::SnapshotInfo with_ours(caching::SnapshotInfo snapshot, bool traces) {
    const auto nanoseconds = traces && recording.enabled ? clock_.makeConverter() : nullptr;
    for (Caches* const& caches : dispatch->devices()) {
      std::pair sink(&snapshot, caches);
      const auto add = [](void* context, const at_segment* segment) {
        const auto [into, from] = *static_cast<decltype(sink)*>(context);
        into->segments.push_back(from->history.describe(*segment));
      };
      caches->each_bundled([&](at_allocator* each) { check(at_each_segment(each, add, &sink)); });
      if (!nanoseconds) continue;
      caches->history.merge_into(snapshot.device_traces.at(&caches - dispatch->devices().begin()),
                                 nanoseconds);
    }
    std::sort(snapshot.segments.begin(), snapshot.segments.end(), [](const auto& a, const auto& b) {
      return std::pair(a.device, a.address) < std::pair(b.device, b.address);
    });
    if (const std::string* config = dispatch->config())
      snapshot.config_metadata.last_allocator_settings = *config;
    return snapshot;
  }

  c10::ApproximateClockToUnixTimeConverter clock_;
};

}  // namespace autotune_torch
