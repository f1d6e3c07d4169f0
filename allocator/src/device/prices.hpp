// What driver calls cost the host. Replay has no clock, so it ranks speed by these.
#pragma once

#include <string_view>
#include <utility>

#include "device/calls.hpp"

namespace autotune {

// Microseconds per call, as measured on an H200 with driver 580. The cost of a page hardly depends
// on its size. `autotune doctor` measures the same figures on the user's machine.
struct Prices {
  double create_page = 16;
  double release_page = 30;
  double map_page = 36;  // With its share of the set-access call.
  double unmap_page = 25;
  double address_range = 5;  // Reserving or freeing one.
  double allocate_plain = 200;
  double free_plain = 300;
  double event = 2;  // Recording, querying or waiting on one.
  // No driver call: one look at a view, a hole or a piece on the slow path of `vmm`.
  double search_step = 0.03;

  // Throws BadInput for an unknown name.
  void set(std::string_view name, double microseconds);
};

inline constexpr std::pair<std::string_view, double Prices::*> kPriceNames[] = {
    {"create_page", &Prices::create_page},     {"release_page", &Prices::release_page},
    {"map_page", &Prices::map_page},           {"unmap_page", &Prices::unmap_page},
    {"address_range", &Prices::address_range}, {"allocate_plain", &Prices::allocate_plain},
    {"free_plain", &Prices::free_plain},       {"event", &Prices::event}};

// The price of the calls between two readings, less those that only added to reserved memory:
// a job pays for growth once, and for the rest as long as it runs.
double recurring_microseconds(const CallTotals& before, const CallTotals& after,
                              const Prices& prices);

}  // namespace autotune
