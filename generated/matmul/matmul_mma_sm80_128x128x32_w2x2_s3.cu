// Generated from templates/matmul/mma.cu.j2 by `python -m codegen`. Do not edit.
#include "matmul/mma.cuh"

namespace cudakern::matmul {

const Kernel& matmul_mma_sm80_bf16_128x128x32_w2x2_s3_kernel() {
  using Tiling = sm80::Tiling<bf16, 128, 128, 32, /*warps=*/2, 2, /*stages=*/3>;
  static_assert(Tiling::kSharedBytes == 49152, "codegen miscounts the shared memory");
  return mma_kernel<Arithmetic::bf16, Tiling>();
}

const Kernel& matmul_mma_sm80_f16_128x128x32_w2x2_s3_kernel() {
  using Tiling = sm80::Tiling<f16, 128, 128, 32, /*warps=*/2, 2, /*stages=*/3>;
  static_assert(Tiling::kSharedBytes == 49152, "codegen miscounts the shared memory");
  return mma_kernel<Arithmetic::f16, Tiling>();
}

}  // namespace cudakern::matmul
