// Generated from templates/conv/mma.cu.j2 by `python -m codegen`. Do not edit.
#include "conv/mma_forward.cuh"

namespace cudakern::conv {

const Kernel& conv_mma_sm80_bf16_64x64x64_w2x2_s3_kernel() {
  using Tiling = sm80::Tiling<bf16, 64, 64, 64, /*warps=*/2, 2, /*stages=*/3>;
  static_assert(Tiling::kSharedBytes == 49152, "codegen miscounts the shared memory");
  return mma_kernel<Tiling>();
}

const Kernel& conv_mma_sm80_f16_64x64x64_w2x2_s3_kernel() {
  using Tiling = sm80::Tiling<f16, 64, 64, 64, /*warps=*/2, 2, /*stages=*/3>;
  static_assert(Tiling::kSharedBytes == 49152, "codegen miscounts the shared memory");
  return mma_kernel<Tiling>();
}

}  // namespace cudakern::conv
