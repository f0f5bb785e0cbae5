// Generated from templates/conv/mma.cu.j2 by `python -m codegen`. Do not edit.
#include "conv/mma_forward.cuh"

namespace cudakern::conv {

const Kernel& conv_mma_sm80_tf32_128x64x16_w2x2_s4_kernel() {
  using Tiling = sm80::Tiling<f32, 128, 64, 16, /*warps=*/2, 2, /*stages=*/4>;
  static_assert(Tiling::kSharedBytes == 49152, "codegen miscounts the shared memory");
  return mma_kernel<Tiling>();
}

}  // namespace cudakern::conv
