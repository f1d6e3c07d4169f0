// Units, handles and errors that every layer shares.
#pragma once

#include <cstdint>
#include <stdexcept>

namespace autotune {

using Bytes = std::uint64_t;
using Address = std::uint64_t;
using Stream = std::uint64_t;

inline constexpr Bytes KiB = 1024;
inline constexpr Bytes MiB = 1024 * KiB;
inline constexpr Bytes GiB = 1024 * MiB;
inline constexpr Bytes kUnlimited = ~Bytes{0};

constexpr Bytes round_up(Bytes bytes, Bytes unit) { return (bytes + unit - 1) / unit * unit; }

// The user's configuration or file is wrong. The message names the cause.
struct BadInput : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct OutOfMemory : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// A driver call failed for any reason but a full card.
struct DriverError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// The caller asked for the work to end early.
struct Stopped : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// The backend or the machine cannot do what was asked.
struct Unsupported : std::runtime_error {
  using std::runtime_error::runtime_error;
};

}  // namespace autotune
