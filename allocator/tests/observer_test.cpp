// Events, segments and statistics tell one story, as torch's memory viewer needs.
#include "rig.hpp"

using namespace autotune;
using namespace autotune::testing;

namespace {

// Follows events the naive way: which bytes are reserved, and which blocks lie in them.
struct Follower {
  static void observe(void* context, const at_event* event) {
    static_cast<Follower*>(context)->see(*event);
  }

  void see(const at_event& event) {
    const Address end = event.address + event.bytes;
    if (event.action == AT_MAPPED || event.action == AT_SEGMENT_ADDED) {
      sound = sound && edges.upper_bound(event.address) == edges.lower_bound(end) &&
              !reserved(event.address);
      toggle(event.address, end);
    } else {
      sound = sound && reserved(event.address) && *edges.upper_bound(event.address) >= end;
      if (event.action == AT_UNMAPPED || event.action == AT_SEGMENT_REMOVED)
        toggle(event.address, end);
    }
    if (event.action == AT_ALLOCATED) blocks[event.address] = event.bytes;
    if (event.action == AT_FREE_COMPLETED) sound = sound && blocks.erase(event.address) == 1;
  }
  bool reserved(Address address) const {
    return std::distance(edges.begin(), edges.upper_bound(address)) % 2;
  }
  void toggle(Address begin, Address end) {
    for (const Address edge : {begin, end}) edges.erase(edge) || edges.insert(edge).second;
  }

  std::set<Address> edges;  // Reserved runs begin and end at these in turn.
  std::map<Address, Bytes> blocks;
  bool sound = true;
};

void check_agreement(Allocator& allocator, const Follower& heard) {
  Follower seen;
  Bytes reserved_bytes = 0;
  for (const auto& [run, blocks] : allocator.segments()) {
    seen.toggle(run.address, run.address + run.bytes);
    Address address = run.address;
    for (const at_block& block : blocks) {
      if (block.state != AT_BLOCK_FREE) seen.blocks[address] = block.requested_bytes;
      address += block.bytes;
    }
    REQUIRE(address == run.address + run.bytes);
    reserved_bytes += run.bytes;
  }
  REQUIRE(heard.sound);
  REQUIRE(seen.edges == heard.edges);
  REQUIRE(seen.blocks == heard.blocks);
  const at_statistics now = allocator.statistics();
  REQUIRE(reserved_bytes == now.all.reserved_bytes.current + now.spilled_bytes.current);
  REQUIRE(now.all.active_blocks.current == seen.blocks.size());
  REQUIRE(now.small.reserved_bytes.current + now.large.reserved_bytes.current ==
          now.all.reserved_bytes.current);
  REQUIRE(now.all.blocks.added - now.all.blocks.removed == now.all.blocks.current);
}

}  // namespace

TEST_CASE("the events so far lead to the segments of now, which count each page once") {
  for (const char* text :
       {"backend:vmm,page_size:4MiB", "backend:vmm,expandable:False,share_behind_wait:True",
        "backend:vmm,spill:1GiB", "backend:pool,round_cutoff:2MiB"}) {
    CAPTURE(text);
    Follower heard;
    SimulatedDevice device(192 * MiB);
    Allocator allocator(device, parse_config(text));
    allocator.observe(Follower::observe, &heard);
    Workload workload(device, allocator, 7, {30 * MiB, 24, 10});
    for (int round = 0; round < 60; ++round) {
      workload.run(25);
      check_agreement(allocator, heard);
    }
    workload.finish();
    CHECK(heard.edges.empty());
  }
}

TEST_CASE("other caches count towards the fraction, and are asked before a request fails") {
  Rig rig("", 256 * MiB);
  rig.allocator.set_memory_fraction(0.5);
  rig.allocator.set_neighbour_bytes(96 * MiB);
  CHECK_THROWS_WITH(rig.allocator.allocate(64 * MiB, 0),
                    doctest::Contains("96.00 MiB allocated in private pools"));
  rig.allocator.set_neighbour([&] { rig.allocator.set_neighbour_bytes(0); });
  CHECK_NOTHROW(rig.allocator.allocate(64 * MiB, 0));
}
