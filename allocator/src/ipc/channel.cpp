#include "ipc/channel.hpp"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

namespace autotune::ipc {
namespace {

template <typename Call>
ssize_t checked(const char* what, Call call) {
  const ssize_t result = TEMP_FAILURE_RETRY(call());
  if (result < 0) throw DriverError(std::string(what) + ": " + std::strerror(errno));
  return result;
}

Descriptor open_socket(std::uint64_t name, decltype(&connect) attach, const char* what) {
  sockaddr_un address{AF_UNIX, {}};
  ("autotune-" + std::to_string(name)).copy(address.sun_path + 1, sizeof address.sun_path - 1);
  Descriptor made(static_cast<int>(
      checked(what, [] { return socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0); })));
  checked(what, [&] {
    return attach(made.get(), reinterpret_cast<sockaddr*>(&address), sizeof address);
  });
  return made;
}

// A message with room for one descriptor.
struct Envelope {
  Envelope(void* data, std::size_t bytes) : part{data, bytes} {
    header.msg_iov = &part;
    header.msg_iovlen = 1;
    header.msg_control = control;
    header.msg_controllen = sizeof control;
  }
  iovec part;
  msghdr header{};
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
};

}  // namespace

Descriptor::~Descriptor() {
  if (number_ >= 0) close(number_);
}

Descriptor listen_as(std::uint64_t name) {
  constexpr const char* kWhat = "cannot offer a CUDA tensor to other processes";
  Descriptor made = open_socket(name, bind, kWhat);
  checked(kWhat, [&] { return listen(made.get(), SOMAXCONN); });
  return made;
}

Descriptor connect_to(std::uint64_t name) {
  return open_socket(
      name, connect,
      "cannot reach the process that sent this CUDA tensor, which must still be running");
}

void send_message(const Descriptor& socket, const void* data, std::size_t bytes, int attached) {
  Envelope envelope(const_cast<void*>(data), bytes);
  cmsghdr* control = CMSG_FIRSTHDR(&envelope.header);
  *control = {CMSG_LEN(sizeof attached), SOL_SOCKET, SCM_RIGHTS};
  std::memcpy(CMSG_DATA(control), &attached, sizeof attached);
  if (attached < 0) envelope.header.msg_controllen = 0;
  checked("cannot pass a CUDA tensor on",
          [&] { return sendmsg(socket.get(), &envelope.header, MSG_NOSIGNAL); });
}

Descriptor receive_message(const Descriptor& socket, void* data, std::size_t bytes) {
  Envelope envelope(data, bytes);
  const ssize_t got = checked("cannot receive a CUDA tensor", [&] {
    return recvmsg(socket.get(), &envelope.header, MSG_CMSG_CLOEXEC);
  });
  int number = -1;
  if (const cmsghdr* control = CMSG_FIRSTHDR(&envelope.header)) {
    std::memcpy(&number, CMSG_DATA(control), sizeof number);
  }
  Descriptor attached(number);
  if (static_cast<std::size_t>(got) != bytes) {
    throw DriverError("cannot receive a CUDA tensor: the other process hung up");
  }
  return attached;
}

}  // namespace autotune::ipc
