// Generated from templates/conv/mma.cu.j2 by `python -m codegen`. Do not edit.
#include "conv/mma_forward.cuh"

namespace cudakern::conv {

const Kernel& conv_mma_sm80_bf16_256x64x32_w4x1_s4_kernel() {
  using Tiling = sm80::Tiling<bf16, 256, 64, 32, /*warps=*/4, 1, /*stages=*/4>;
  static_assert(Tiling::kSharedBytes == 81920, "codegen miscounts the shared memory");
  return mma_kernel<Tiling>();
}

const Kernel& conv_mma_sm80_f16_256x64x32_w4x1_s4_kernel() {
  using Tiling = sm80::Tiling<f16, 256, 64, 32, /*warps=*/4, 1, /*stages=*/4>;
  static_assert(Tiling::kSharedBytes == 81920, "codegen miscounts the shared memory");
  return mma_kernel<Tiling>();
}

}  // namespace cudakern::conv
