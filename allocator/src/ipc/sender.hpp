// Hands the pages of an allocator's blocks to processes that show a ticket.
#pragma once

#include <thread>

#include "core/allocator.hpp"
#include "ipc/channel.hpp"

namespace autotune::ipc {

class Sender {
 public:
  explicit Sender(Allocator& allocator);
  ~Sender();

  // The ticket for a live block, and where the block begins in its pages.
  std::pair<at_ticket, Bytes> offer(Address address);

 private:
  void serve() noexcept;
  void answer(const Descriptor& client);

  Allocator& allocator_;
  const std::uint64_t name_, secret_;
  const Descriptor listener_;
  std::thread thread_;
};

}  // namespace autotune::ipc
