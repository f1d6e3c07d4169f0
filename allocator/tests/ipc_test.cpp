// Two host devices stand for two processes. The socket and the descriptors between them are real.
#include "device/host.hpp"
#include "ipc/received.hpp"
#include "ipc/sender.hpp"
#include "workload.hpp"

using namespace autotune;
using namespace autotune::testing;

TEST_CASE("threads: a small, a plain and a stitched block are shared, not copied") {
  HostDevice here, there;
  Allocator allocator(here, parse_config("backend:vmm,page_size:2MiB"));
  ipc::Sender sender(allocator);
  allocator.allocate(700, 0);
  const Address small = allocator.allocate(1000, 0), first = allocator.allocate(5 * MiB, 0);
  const Address plain = allocator.allocate(3 * MiB + 512, 0);
  allocator.free(first);
  const Address stitched = allocator.allocate(9 * MiB, 0);
  for (const Address block : {small, plain, stitched}) {
    const Bytes bytes = allocator.bytes_at(block);
    fill(block, bytes, block);
    const auto [ticket, offset] = sender.offer(block);
    const ipc::Received received(there, ticket);
    CHECK(intact(received.base() + offset, bytes, block));
    fill(received.base() + offset, bytes, 5);
    CHECK(intact(block, bytes, 5));
  }
  CHECK(there.open_handles() == 0);
}

TEST_CASE("a ticket that is forged, outlived or orphaned is refused by name") {
  HostDevice here, there;
  Allocator allocator(here, parse_config("backend:vmm"));
  auto sender = std::make_unique<ipc::Sender>(allocator);
  const Address block = allocator.allocate(MiB, 0);
  const at_ticket ticket = sender->offer(block).first;
  at_ticket forged = ticket;
  ++forged.secret;
  CHECK_THROWS_WITH(ipc::Received(there, forged), doctest::Contains("not this process's"));
  allocator.free(block);
  CHECK_THROWS_WITH(ipc::Received(there, ticket), doctest::Contains("has been freed"));
  sender.reset();
  CHECK_THROWS_WITH(ipc::Received(there, ticket), doctest::Contains("must still be running"));
  CHECK(there.open_handles() == 0);
}

TEST_CASE("a backend without pages refuses to send") {
  HostDevice device;
  Allocator allocator(device, parse_config("backend:pool"));
  CHECK_THROWS_AS(allocator.pages_of(allocator.allocate(MiB, 0)), Unsupported);
}
