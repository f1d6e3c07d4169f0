// The limits on what a backend may reserve of the card.
#pragma once

#include "backends/backend.hpp"
#include "config/config.hpp"

namespace autotune {

class Budget final : public Room {
 public:
  Budget(Device& device, const Config& config, const Backend& backend)
      : device_(device), config_(config), backend_(backend) {}

  Bytes allowed_bytes() override;
  Bytes available_bytes() override;

  void set_fraction(double fraction);
  void set_neighbour_bytes(Bytes bytes) { neighbour_bytes_ = bytes; }
  // A job that can spill would fill the card, and libraries that start later need some of it.
  void keep_library_margin(bool keep) { keeps_margin_ = keep; }
  Bytes neighbour_bytes() const { return neighbour_bytes_; }
  Bytes limit_bytes() const { return limit_bytes_; }

 private:
  Bytes under_limit_bytes() const;
  Bytes margin_bytes() const;

  Device& device_;
  const Config& config_;
  const Backend& backend_;
  Bytes limit_bytes_ = kUnlimited;
  Bytes neighbour_bytes_ = 0;
  bool keeps_margin_ = true;
};

}  // namespace autotune
