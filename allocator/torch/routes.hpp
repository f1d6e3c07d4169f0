// Which streams of one device torch has routed to private pools, for a graph or a MemPool.
#pragma once

#include <algorithm>
#include <functional>
#include <set>
#include <vector>

#include "common.hpp"

namespace autotune_torch {

using StreamFilter = std::function<bool(cudaStream_t)>;

class Routes {
 public:
  bool lead_to_a_pool(cudaStream_t stream) {
    if (C10_LIKELY(count_.load(std::memory_order_relaxed) == 0)) return false;
    const Guard guard(mutex_);
    return std::any_of(filters_.begin(), filters_.end(),
                       [&](const auto& route) { return route.second(stream); });
  }

  void begin(MempoolId_t pool, StreamFilter filter) {
    const Guard guard(mutex_);
    filters_.emplace_back(pool, std::move(filter));
    ++count_;
  }
  void end(MempoolId_t pool) {
    const Guard guard(mutex_);
    const auto route = std::find_if(filters_.begin(), filters_.end(),
                                    [&](const auto& entry) { return entry.first == pool; });
    if (route == filters_.end()) return;
    filters_.erase(route);
    --count_;
  }
  void count_capture(int change) { captures_ += change; }

  // Every capture routes its streams first. Before 2.13 torch does not say which routes are
  // captures, and treats them all as such itself.
  at_capture capture() const {
    if (captures_ > 0) return AT_CAPTURING;
    if (count_ == 0) return AT_NO_CAPTURE;
    return AT_TORCH_RELEASE >= 213 ? AT_CAPTURE_MAY_BEGIN : AT_CAPTURING;
  }

  // Whether the one route there is serves `stream` outside a capture, as a MemPool's does.
  bool serves_no_capture(cudaStream_t stream) const {
    auto status = cudaStreamCaptureStatusActive;
    return captures_ == 0 && count_ == 1 && cudaStreamIsCapturing(stream, &status) == cudaSuccess &&
           status == cudaStreamCaptureStatusNone;
  }

  // Pools that also serve other requests once memory has run out.
  void set_lends(MempoolId_t pool, bool lends) {
    const Guard guard(mutex_);
    lends ? void(lenders_.insert(pool)) : void(lenders_.erase(pool));
  }
  bool any_lends() {
    const Guard guard(mutex_);
    return !lenders_.empty();
  }

 private:
  std::mutex mutex_;
  std::atomic<int> count_{0}, captures_{0};
  std::vector<std::pair<MempoolId_t, StreamFilter>> filters_;
  std::set<MempoolId_t> lenders_;
};

}  // namespace autotune_torch
