// Passes pages between processes of one user, over a Unix socket that has a name but no file.
//
// Unlike taking descriptors with pidfd_getfd, this needs no permission to trace the sender, which
// containers rarely give. It also keeps no descriptor open for a tensor that is under way.
#pragma once

#include <string>
#include <utility>

#include "common.hpp"

namespace autotune::ipc {

class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  ~Descriptor();
  int get() const { return number_; }

 private:
  int number_;
};

// The receiver sends its ticket. The sender answers with one of these for each page.
struct Reply {
  Bytes page_bytes;  // 0 if the sender cannot, for this reason.
  char reason[248];
};

// These throw DriverError.
Descriptor listen_as(std::uint64_t name);
Descriptor connect_to(std::uint64_t name);
void send_message(const Descriptor& socket, const void* data, std::size_t bytes, int attached = -1);
// Returns the descriptor that came with the message, if any.
Descriptor receive_message(const Descriptor& socket, void* data, std::size_t bytes);

}  // namespace autotune::ipc
