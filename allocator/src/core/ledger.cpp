#include "core/ledger.hpp"

namespace autotune {
namespace {

template <typename Visit>
void each_gauge(at_statistics& all, Visit visit) {
  for (at_usage* usage : {&all.all, &all.small, &all.large}) {
    for (at_gauge* gauge :
         {&usage->blocks, &usage->allocated_bytes, &usage->active_blocks, &usage->active_bytes,
          &usage->requested_bytes, &usage->segments, &usage->reserved_bytes}) {
      visit(*gauge);
    }
  }
  visit(all.spilled_bytes);
  visit(all.host_reserved_bytes);
}

}  // namespace

void Ledger::move_to(at_gauge& gauge, std::uint64_t now) {
  if (now > gauge.current) raise(gauge, now - gauge.current);
  gauge.current = now;
}

bool Ledger::note_footprint(const Footprint& held) {
  const auto note = [](at_usage& usage, Footprint::Part part) {
    move_to(usage.reserved_bytes, part.bytes);
    move_to(usage.segments, part.segments);
  };
  note(all_.small, held.small);
  note(all_.large, held.large);
  note(all_.all, {held.card_bytes(), held.small.segments + held.large.segments});
  move_to(all_.spilled_bytes, held.spilled_bytes);
  move_to(all_.host_reserved_bytes, held.host_reserved_bytes);
  all_.search_steps = held.search_steps;
  if (held.card_bytes() <= highest_reserved_bytes_) return false;
  highest_reserved_bytes_ = held.card_bytes();
  return true;
}

at_statistics Ledger::read() const {
  at_statistics now = all_;
  each_gauge(now, [](at_gauge& gauge) { gauge.removed += gauge.added - gauge.current; });
  return now;
}

void Ledger::reset_peaks() {
  each_gauge(all_, [](at_gauge& gauge) { gauge.peak = gauge.current; });
}

void Ledger::reset_totals() {
  each_gauge(all_, [](at_gauge& gauge) {
    gauge.added = 0;
    gauge.removed = gauge.current;
  });
  all_.retries = all_.spilled_requests = 0;
}

}  // namespace autotune
