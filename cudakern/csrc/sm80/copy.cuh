// Copies from global to shared memory that pass by the registers (cp.async).
#pragma once

#include "cute/arch/copy_sm80.hpp"

namespace cudakern::sm80 {

/// Up to 16 bytes at an aligned address, which need not be valid if there are none.
struct Vector {
  const void* at;
  int bytes;
};

/// Fills 16 bytes of shared memory: the vector, and then zeros. CuTe's atom takes all or nothing.
CUTE_DEVICE void copy_async(uint32_t to, Vector from) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from.at),
               "r"(from.bytes)
               : "memory");
}

}  // namespace cudakern::sm80
