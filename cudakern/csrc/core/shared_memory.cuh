// A block's dynamic shared memory, as one struct.
#pragma once

#include "cute/arch/util.hpp"

namespace cudakern {

/// A whole warp calls this. The shuffle keeps the address in a register, or ptxas would rebuild it
/// from a slow special register in every step of a main loop.
template <class Shared>
__device__ __forceinline__ Shared& shared_memory() {
  extern __shared__ __align__(1024) char bytes[];
  uint32_t address = __shfl_sync(~0u, cute::cast_smem_ptr_to_uint(bytes), 0);
  return *static_cast<Shared*>(__cvta_shared_to_generic(address));
}

}  // namespace cudakern
