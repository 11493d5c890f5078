#pragma once

#include <cstddef>

namespace instep {

// From now on, torch takes its large CPU tensors from a BlockCache. Does nothing if the program
// has given torch an allocator of its own.
void keep_freed_memory();

// What that cache holds for later tensors.
size_t kept_bytes();

}  // namespace instep
