// Builds a tensor-core variant's three kernels from its Gpu: an Sm90 or an Sm80.
#pragma once

#include "attention_grad/bias_pass.cuh"
#include "attention_grad/key_row.cuh"
#include "attention_grad/query_row.cuh"
#include "attention_grad/rows_pass.cuh"
#include "core/shared_memory.cuh"

namespace cudakern::attention_grad {

/// What a ring's stages may take on Hopper.
constexpr int kRingBytes = 220 * 1024;

template <class Variant, Pass kPass, class Gpu = typename Variant::Gpu>
using RingOf = typename Gpu::template Ring<
    std::tuple_element_t<
        kPass, std::tuple<RowsPass<Gpu, QueryRow<Gpu>>, RowsPass<Gpu, KeyRow<Gpu>>, BiasPass<Gpu>>>,
    kRingBytes>;

template <class Variant, Pass kPass>
__global__ void __launch_bounds__(Variant::Gpu::kThreads, 1)
    pass_kernel(const __grid_constant__ Params p) {
  using Ring = RingOf<Variant, kPass>;
  Ring(shared_memory<typename Ring::SharedStorage>()).run(p);
}

template <class Variant, Pass kPass>
const Entry* entry_of() {
  static const Entry entry(pass_kernel<Variant, kPass>,
                           sizeof(typename RingOf<Variant, kPass>::SharedStorage));
  return &entry;
}

template <class Variant, int kSharedBytes>
const Kernel& fused_kernel() {
  using Gpu = typename Variant::Gpu;
  static_assert(
      std::max(sizeof(typename RingOf<Variant, kKeyPass>::SharedStorage),
               sizeof(typename RingOf<Variant, kBiasPass>::SharedStorage)) == kSharedBytes,
      "codegen's count of shared memory no longer matches the kernel");
  static const FusedGradient kernel(
      {{Gpu::kIsPortable, dtype_of<typename Gpu::Element>(), 1 + Gpu::kIsExact, Gpu::kWidth,
        Gpu::kRows, kBlockTiles},
       Gpu::kPatchSteps,
       Gpu::kThreads,
       {entry_of<Variant, kQueryPass>(), entry_of<Variant, kKeyPass>(),
        entry_of<Variant, kBiasPass>()}});
  return kernel;
}

}  // namespace cudakern::attention_grad
