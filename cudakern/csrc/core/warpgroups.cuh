// A barrier for some of a block's warpgroups.
#pragma once

#include "core/driver.hpp"

namespace cudakern {

/// Waits for the `kCount` warpgroups of a team. Barrier 0 is left to __syncthreads().
template <int kCount = 1>
__device__ __forceinline__ void sync_warpgroups(int team) {
  asm volatile("bar.sync %0, %1;" ::"r"(1 + team), "n"(kCount * kWarpgroupThreads) : "memory");
}

}  // namespace cudakern
