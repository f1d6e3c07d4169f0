#include "ipc/sender.hpp"

#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <random>

namespace autotune::ipc {
namespace {

std::uint64_t random_number() {
  std::random_device source;
  return std::uniform_int_distribution<std::uint64_t>()(source);
}

bool is_our_user(const Descriptor& client) {
  ucred peer{};
  socklen_t bytes = sizeof peer;
  return getsockopt(client.get(), SOL_SOCKET, SO_PEERCRED, &peer, &bytes) == 0 &&
         peer.uid == geteuid();
}

}  // namespace

Sender::Sender(Allocator& allocator)
    : allocator_(allocator),
      name_(random_number()),
      secret_(random_number()),
      listener_(listen_as(name_)),
      thread_([this] { serve(); }) {}

Sender::~Sender() {
  shutdown(listener_.get(), SHUT_RDWR);
  thread_.join();
}

std::pair<at_ticket, Bytes> Sender::offer(Address address) {
  const BlockPages under = allocator_.pages_of(address);
  at_ticket ticket{AT_TICKET_MAGIC, name_, secret_, address, 0};
  for (const auto& page : under.pages) ticket.page_bytes += page.second;
  return {ticket, under.offset};
}

void Sender::serve() noexcept {
  // A receiver that stalls must not hold up the others for ever.
  const timeval patience{30, 0};
  for (;;) {
    const Descriptor client(accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC));
    if (client.get() < 0) {
      if (errno == EINVAL || errno == EBADF) return;
      usleep(10000);  // The process may have run out of descriptors.
    } else if (is_our_user(client)) {
      for (const int option : {SO_RCVTIMEO, SO_SNDTIMEO}) {
        setsockopt(client.get(), SOL_SOCKET, option, &patience, sizeof patience);
      }
      answer(client);
    }
  }
}

void Sender::answer(const Descriptor& client) {
  Reply reply{};
  try {
    at_ticket ticket{};
    receive_message(client, &ticket, sizeof ticket);
    if (ticket.secret != secret_) throw BadInput("the ticket is not this process's");
    for (const auto& [page, bytes] : allocator_.pages_of(ticket.address).pages) {
      const Descriptor exported(allocator_.export_page(ticket.address, page));
      reply.page_bytes = bytes;
      send_message(client, &reply, sizeof reply, exported.get());
    }
  } catch (const std::exception& error) {
    reply.page_bytes = 0;
    std::snprintf(reply.reason, sizeof reply.reason, "%s", error.what());
    send(client.get(), &reply, sizeof reply, MSG_NOSIGNAL | MSG_DONTWAIT);
  }
}

}  // namespace autotune::ipc
