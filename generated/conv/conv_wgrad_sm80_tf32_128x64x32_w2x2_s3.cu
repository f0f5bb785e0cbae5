// Generated from templates/conv/mma.cu.j2 by `python -m codegen`. Do not edit.
#include "conv/mma_gradient.cuh"

namespace cudakern::conv {

const Kernel& conv_wgrad_sm80_tf32_128x64x32_w2x2_s3_kernel() {
  using Tiling = sm80::Tiling<f32, 128, 64, 32, /*warps=*/2, 2, /*stages=*/3>;
  static_assert(Tiling::kSharedBytes == 73728, "codegen miscounts the shared memory");
  return wgrad_kernel<Tiling>();
}

}  // namespace cudakern::conv
