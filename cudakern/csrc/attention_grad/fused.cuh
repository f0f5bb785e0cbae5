// Builds a tensor-core variant's three kernels from its Gpu: an Sm90 or an Sm80.
#pragma once

#include "attention_grad/bias_pass.cuh"
#include "attention_grad/key_row.cuh"
#include "attention_grad/query_row.cuh"
#include "attention_grad/rows_pass.cuh"
#include "core/shared_memory.cuh"

namespace cudakern::attention_grad {

/// What a ring's stages may take on Hopper.
constexpr int kRingBytes = 221 * 1024;

template <class Variant, Pass kPass>
struct PassOf {
  using Gpu = typename Variant::Gpu;
  using Work =
      std::tuple_element_t<kPass,
                           std::tuple<RowsPass<Gpu, QueryRow<Gpu>>,
                                      RowsPass<Gpu, KeyRow<Gpu>, Gpu::kSumsBias>, BiasPass<Gpu>>>;
  using Ring = typename Gpu::template Ring<Work, kRingBytes>;
  static constexpr int kThreads = (Work::kWarpgroups + Gpu::kProducers) * kWarpgroupThreads;
  static constexpr int kSharedBytes = sizeof(typename Ring::SharedStorage);
};

template <class Variant, Pass kPass>
__global__ void __launch_bounds__(PassOf<Variant, kPass>::kThreads, 1)
    pass_kernel(const __grid_constant__ Params p) {
  using Ring = typename PassOf<Variant, kPass>::Ring;
  Ring(shared_memory<typename Ring::SharedStorage>()).run(p);
}

template <class Variant, Pass kPass>
FusedGradient::Shape::Launch launch_of() {
  if constexpr (kPass == kBiasPass && Variant::Gpu::kSumsBias) {
    return {};
  } else {
    static const Entry entry(pass_kernel<Variant, kPass>, PassOf<Variant, kPass>::kSharedBytes);
    return {&entry, PassOf<Variant, kPass>::kThreads};
  }
}

template <class Variant, int kSharedBytes>
const Kernel& fused_kernel() {
  using Gpu = typename Variant::Gpu;
  static_assert(
      std::max({PassOf<Variant, kQueryPass>::kSharedBytes, PassOf<Variant, kKeyPass>::kSharedBytes,
                PassOf<Variant, kBiasPass>::kSharedBytes}) == kSharedBytes,
      "codegen's count of shared memory no longer matches the kernel");
  static const FusedGradient kernel(
      {{Gpu::kIsPortable, dtype_of<typename Gpu::Element>(), 1 + Gpu::kIsExact, Gpu::kWidth,
        Gpu::kRows * Gpu::kRowGroups, Gpu::kTiles},
       Gpu::kPatchSteps,
       {launch_of<Variant, kQueryPass>(), launch_of<Variant, kKeyPass>(),
        launch_of<Variant, kBiasPass>()}});
  return kernel;
}

}  // namespace cudakern::attention_grad
