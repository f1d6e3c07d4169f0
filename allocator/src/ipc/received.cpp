#include "ipc/received.hpp"

#include "ipc/channel.hpp"

namespace autotune::ipc {

Received::Received(Device& device, const at_ticket& ticket)
    : device_(device), bytes_(ticket.page_bytes), base_(device.reserve_range(bytes_)) {
  try {
    fetch(ticket);
    device_.set_access(base_, bytes_);
  } catch (...) {
    close();
    throw;
  }
}

void Received::fetch(const at_ticket& ticket) {
  const Descriptor sender = connect_to(ticket.sender);
  send_message(sender, &ticket, sizeof ticket);
  for (Bytes mapped = 0; mapped < bytes_; mapped += pages_.back().bytes) {
    Reply reply{};
    const Descriptor page = receive_message(sender, &reply, sizeof reply);
    if (reply.page_bytes == 0)
      throw DriverError(std::string("cannot receive a CUDA tensor: ") + reply.reason);
    pages_.push_back({device_.import_page(page.get(), reply.page_bytes), reply.page_bytes});
    device_.map(base_ + mapped, reply.page_bytes, pages_.back().handle);
    pages_.back().address = base_ + mapped;
  }
}

void Received::add_peer(int ordinal) {
  device_.add_peer(ordinal);
  device_.set_access(base_, bytes_);
}

void Received::close() noexcept {
  try {
    device_.synchronize();
    for (const Page& page : pages_) {
      if (page.address != 0) device_.unmap(page.address, page.bytes);
      device_.release_page(page.handle, page.bytes);
    }
    device_.free_range(base_, bytes_);
  } catch (const std::exception&) {
    // The driver is gone or broken, and the mapping with it.
  }
}

}  // namespace autotune::ipc
