// Vets a pickle before Python's unpickler sees it.
//
// Refusing classes stops a pickle from running code, but not from harming its reader: a deeply
// nested tuple overflows the stack when hashed as a key, a shared one takes for ever, and one large
// memo index allocates gigabytes.
#pragma once

#include <cstddef>
#include <string_view>

namespace autotune {

inline constexpr std::size_t kMaxPickleContainers = 30'000'000;
inline constexpr std::size_t kMaxPickleStack = 1'000'000;

// Throws BadInput, starting "byte N: ", unless `pickle` builds only numbers, strings, lists, tuples
// and dictionaries with strings or small integers as keys. Reads protocols 2 to 5.
void check_pickle(std::string_view pickle);

}  // namespace autotune
