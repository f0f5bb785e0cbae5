// Generated from templates/matmul/mma.cu.j2 by `python -m codegen`. Do not edit.
#include "matmul/mma.cuh"

namespace cudakern::matmul {

const Kernel& matmul_mma_sm80_fp8_128x64x64_w2x2_s3_kernel() {
  using Tiling = sm80::Tiling<e4m3, 128, 64, 64, /*warps=*/2, 2, /*stages=*/3>;
  static_assert(Tiling::kSharedBytes == 36864, "codegen miscounts the shared memory");
  return mma_kernel<Arithmetic::fp8, Tiling>();
}

}  // namespace cudakern::matmul
