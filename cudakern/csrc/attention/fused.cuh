// Builds a tensor-core variant from its block: a MmaBlock or a WgmmaBlock.
#pragma once

#include "attention/fused.hpp"
#include "core/shared_memory.cuh"

namespace cudakern::attention {

template <class Variant>
__global__ void __launch_bounds__(Variant::Block::kThreads, Variant::kBlocksPerSm)
    block_kernel(const __grid_constant__ Params p) {
  using Block = typename Variant::Block;
  Block(p, shared_memory<typename Block::SharedStorage>()).run();
}

template <class Variant, int kSharedBytes>
const Kernel& fused_kernel() {
  using Block = typename Variant::Block;
  static_assert(sizeof(typename Block::SharedStorage) == kSharedBytes,
                "codegen's count of shared memory no longer matches the kernel");
  static const Entry entry(block_kernel<Variant>, kSharedBytes);
  static const FusedAttention kernel(Block::shape(&entry));
  return kernel;
}

}  // namespace cudakern::attention
