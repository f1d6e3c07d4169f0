// Tells observers what happens to blocks and segments.
#pragma once

#include <algorithm>
#include <vector>

#include "autotune.h"
#include "common.hpp"

namespace autotune {

class Events {
 public:
  using Observer = void (*)(void* context, const at_event* event);

  // A context has one observer at most.
  void add(Observer observer, void* context) {
    remove(context);
    observers_.emplace_back(observer, context);
  }
  void remove(void* context) {
    const auto its = [&](const auto& entry) { return entry.second == context; };
    observers_.erase(std::remove_if(observers_.begin(), observers_.end(), its), observers_.end());
  }
  bool observed() const { return !observers_.empty(); }

  void tell(at_action action, Address address, Bytes bytes, Stream stream = 0,
            Bytes host_bytes = 0) const {
    const at_event event{action, address, bytes, stream, host_bytes};
    for (const auto& [observer, context] : observers_) observer(context, &event);
  }

 private:
  std::vector<std::pair<Observer, void*>> observers_;
};

}  // namespace autotune
