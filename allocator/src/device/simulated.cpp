#include "device/simulated.hpp"

#include <algorithm>
#include <string>

namespace autotune {
namespace {

void require(bool holds, const char* rule) {
  if (!holds) throw std::logic_error(std::string("device rule broken: ") + rule);
}

bool forbidden_in_capture(Call call) {
  return call == Call::kRecordEvent || call == Call::kQueryEvent || call == Call::kWaitEvent ||
         call == Call::kSynchronize || call == Call::kFreePlain;
}

// The last entry that starts at or below `address`.
template <typename Map>
auto at_or_below(Map& map, Address address) {
  const auto above = map.upper_bound(address);
  return above == map.begin() ? map.end() : std::prev(above);
}

}  // namespace

void SimulatedDevice::begin(Call call, Bytes bytes, Bytes charged_bytes) {
  require(!(capturing_ && forbidden_in_capture(call)), "call is illegal during a capture");
  if (calls_to_failure_ != 0 && --calls_to_failure_ == 0) throw DriverError("injected failure");
  if (charged_bytes > capacity_bytes_ - used_bytes_) throw OutOfMemory("the card is full");
  ++totals_[call].calls;
  totals_[call].bytes += bytes;
}

std::size_t SimulatedDevice::open_handles() const {
  return ranges_.size() + pages_.size() + mappings_.size() + pools_.size() + order_.events();
}

CardMemory SimulatedDevice::card_memory() {
  begin(Call::kCardMemory);
  return {capacity_bytes_ - used_bytes_, capacity_bytes_};
}

Address SimulatedDevice::reserve_range(Bytes bytes) {
  require(bytes != 0 && bytes % traits_.granularity_bytes == 0,
          "range size is off the granularity");
  begin(Call::kReserveRange, bytes);
  const Address base = place_range(bytes);
  ranges_[base] = bytes;
  address_space_bytes_ += bytes;
  return base;
}

void SimulatedDevice::free_range(Address base, Bytes bytes) {
  require(ranges_.count(base) && ranges_[base] == bytes, "no such range");
  const auto mapping = mappings_.lower_bound(base);
  require(mapping == mappings_.end() || mapping->first >= base + bytes, "range is still mapped");
  begin(Call::kFreeRange, bytes);
  remove_range(base, bytes);
  ranges_.erase(base);
  address_space_bytes_ -= bytes;
}

PageHandle SimulatedDevice::add_page(Bytes bytes, Memory memory) {
  const PageHandle page = next_page_;
  next_page_ += round_up(bytes, kGranularity);
  pages_[page] = Page{bytes, memory, 0, {}};
  (memory == Memory::kCard ? used_bytes_ : host_bytes_) += bytes;
  return page;
}

void SimulatedDevice::remove_page(PageHandle page) {
  const Page& found = pages_.at(page);
  discard(page, found.bytes);
  (found.memory == Memory::kCard ? used_bytes_ : host_bytes_) -= found.bytes;
  pages_.erase(page);
}

PageHandle SimulatedDevice::create_page(Bytes bytes, Memory memory) {
  require(bytes != 0 && bytes % traits_.granularity_bytes == 0, "page size is off the granularity");
  if (memory == Memory::kHost && !traits_.has_host_pages) throw DriverError("no host pages");
  begin(Call::kCreatePage, bytes, memory == Memory::kCard ? bytes : 0);
  return add_page(bytes, memory);
}

void SimulatedDevice::release_page(PageHandle page, Bytes bytes) {
  require(pages_.count(page) && pages_[page].bytes == bytes, "no such page");
  require(pages_[page].mappings == 0, "page is still mapped");
  begin(Call::kReleasePage, bytes);
  remove_page(page);
}

void SimulatedDevice::map(Address address, Bytes bytes, PageHandle page) {
  const auto found = pages_.find(page);
  require(found != pages_.end() && found->second.bytes == bytes, "a page maps only whole");
  const auto range = at_or_below(ranges_, address);
  require(range != ranges_.end() && address + bytes <= range->first + range->second &&
              address % traits_.granularity_bytes == 0,
          "mapping lies outside every range");
  const auto below = at_or_below(mappings_, address + bytes - 1);
  require(below == mappings_.end() || below->first + below->second.bytes <= address,
          "address is already mapped");
  begin(Call::kMap, bytes);
  attach(address, bytes, page);
  mappings_[address] = Mapping{bytes, page, -1, {}};
  ++found->second.mappings;
}

void SimulatedDevice::unmap(Address address, Bytes bytes) {
  const auto found = mappings_.find(address);
  require(found != mappings_.end() && found->second.bytes == bytes, "a mapping unmaps only whole");
  for (const auto& [stream, tick] : found->second.last_ticks) {
    require(order_.finished({stream, tick}), "unmapped under a running kernel");
  }
  begin(Call::kUnmap, bytes);
  detach(address, bytes);
  --pages_.at(found->second.page).mappings;
  mappings_.erase(found);
}

void SimulatedDevice::set_access(Address address, Bytes bytes) {
  begin(Call::kSetAccess, bytes);
  auto mapping = mappings_.find(address);
  for (Address at = address; at != address + bytes; at += (mapping++)->second.bytes) {
    require(mapping != mappings_.end() && mapping->first == at, "access set on unmapped bytes");
    mapping->second.open_to_peers = peers_;
  }
}

Address SimulatedDevice::add_block(Bytes bytes) {
  const Address address = place_range(bytes);
  const PageHandle page = add_page(bytes, Memory::kCard);
  attach(address, bytes, page);
  // The driver itself opens such memory to peers.
  mappings_[address] = Mapping{bytes, page, INT32_MAX, {}};
  return address;
}

void SimulatedDevice::remove_block(Address address) {
  const Mapping& mapping = mappings_.at(address);
  remove_range(address, mapping.bytes);
  remove_page(mapping.page);
  mappings_.erase(address);
}

Address SimulatedDevice::allocate_plain(Bytes bytes) {
  begin(Call::kAllocatePlain, bytes, bytes);
  return add_block(bytes);
}

Address SimulatedDevice::allocate_managed(Bytes bytes, ManagedHints, Stream) {
  require(bytes <= capacity_bytes_ - used_bytes_, "more managed memory than the card has free");
  begin(Call::kAllocatePlain, bytes);
  return add_block(bytes);
}

void SimulatedDevice::free_plain(Address address, Bytes bytes) {
  require(mappings_.count(address) && mappings_[address].bytes == bytes, "no such block");
  begin(Call::kFreePlain, bytes);
  order_.finish_all();
  remove_block(address);
}

DriverPool SimulatedDevice::create_pool(Bytes) {
  begin(Call::kPoolControl);
  pools_[++last_pool_] = 0;
  return last_pool_;
}

void SimulatedDevice::destroy_pool(DriverPool pool) {
  begin(Call::kPoolControl);
  pools_.erase(pool);
}

Address SimulatedDevice::pool_allocate(DriverPool pool, Bytes bytes, Stream) {
  begin(Call::kPoolAllocate, bytes, bytes);
  pools_.at(pool) += bytes;
  return add_block(bytes);
}

void SimulatedDevice::pool_free(DriverPool pool, Address address, Stream stream) {
  for (const auto& [user, tick] : mappings_.at(address).last_ticks) {
    require(order_.precedes({user, tick}, stream), "freed ahead of another stream's kernel");
  }
  begin(Call::kPoolFree);
  pools_.at(pool) -= mappings_.at(address).bytes;
  remove_block(address);
}

void SimulatedDevice::trim_pool(DriverPool) { begin(Call::kPoolControl); }

Event SimulatedDevice::record_event(Stream stream) {
  require(destroyed_.count(stream) == 0, "event on a destroyed stream");
  begin(Call::kRecordEvent);
  return order_.record(stream);
}

std::optional<Event> SimulatedDevice::record_all_work(Stream asking) {
  if (!traits_.has_context_events) return std::nullopt;
  begin(Call::kRecordEvent);
  if (traits_.always_busy) order_.queue(asking);
  const Event event = order_.record_all();
  if (receiving_) behind_receive_.insert(event);
  return event;
}

void SimulatedDevice::drop_event(Event event) noexcept {
  order_.drop(event);
  behind_receive_.erase(event);
}

bool SimulatedDevice::event_done(Event event) {
  begin(Call::kQueryEvent);
  return order_.done(event) && !(receiving_ && behind_receive_.count(event));
}

void SimulatedDevice::wait_event(Stream stream, Event event) {
  require(!(receiving_ && behind_receive_.count(event)), "a stream waits for an early receive");
  begin(Call::kWaitEvent);
  order_.wait(stream, event);
}

void SimulatedDevice::synchronize() {
  require(!receiving_, "the host waits for an early receive");
  begin(Call::kSynchronize);
  order_.finish_all();
}

void SimulatedDevice::touch(Page& page, const Touch& now) {
  for (const Touch& before : page.touches) {
    const bool overlaps = before.begin < now.end && now.begin < before.end;
    require(!overlaps || order_.precedes(before.work, now.work.stream),
            "memory passed between streams without a wait");
  }
  const auto outdated = [&](const Touch& before) {
    return order_.finished(before.work) || (before.begin >= now.begin && before.end <= now.end);
  };
  page.touches.erase(std::remove_if(page.touches.begin(), page.touches.end(), outdated),
                     page.touches.end());
  page.touches.push_back(now);
}

template <typename Visit>
void SimulatedDevice::each_mapping(Address address, Bytes bytes, Visit visit) {
  for (Address at = address; at < address + bytes;) {
    const auto found = at_or_below(mappings_, at);
    require(found != mappings_.end() && at < found->first + found->second.bytes,
            "bytes are not mapped");
    auto& [base, mapping] = *found;
    const Address end = std::min(address + bytes, base + mapping.bytes);
    visit(mapping, at - base, end - base);
    at = end;
  }
}

void SimulatedDevice::launch(Address address, Bytes bytes, Stream stream) {
  const Work work = order_.queue(stream);
  each_mapping(address, bytes, [&](Mapping& mapping, Bytes from, Bytes to) {
    require(mapping.open_to_peers >= peers_, "kernel touches bytes without access");
    touch(pages_.at(mapping.page), {from, to, work});
    mapping.last_ticks[stream] = work.tick;
  });
}

Bytes SimulatedDevice::bytes_on_host(Address address, Bytes bytes) {
  Bytes found = 0;
  each_mapping(address, bytes, [&](Mapping& mapping, Bytes from, Bytes to) {
    if (pages_.at(mapping.page).memory == Memory::kHost) found += to - from;
  });
  return found;
}

std::vector<std::pair<Bytes, Bytes>> SimulatedDevice::physical(Address address, Bytes bytes) {
  std::vector<std::pair<Bytes, Bytes>> parts;
  each_mapping(address, bytes, [&](Mapping& mapping, Bytes from, Bytes to) {
    parts.emplace_back(mapping.page + from, mapping.page + to);
  });
  return parts;
}

}  // namespace autotune
