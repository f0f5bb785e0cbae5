// Generated from templates/matmul/mma.cu.j2 by `python -m codegen`. Do not edit.
#include "matmul/mma.cuh"

namespace cudakern::matmul {

const Kernel& matmul_mma_sm80_bf16_128x256x32_w2x4_s4_kernel() {
  using Tiling = sm80::Tiling<bf16, 128, 256, 32, /*warps=*/2, 4, /*stages=*/4>;
  static_assert(Tiling::kSharedBytes == 98304, "codegen miscounts the shared memory");
  return mma_kernel<Arithmetic::bf16, Tiling>();
}

const Kernel& matmul_mma_sm80_f16_128x256x32_w2x4_s4_kernel() {
  using Tiling = sm80::Tiling<f16, 128, 256, 32, /*warps=*/2, 4, /*stages=*/4>;
  static_assert(Tiling::kSharedBytes == 98304, "codegen miscounts the shared memory");
  return mma_kernel<Arithmetic::f16, Tiling>();
}

}  // namespace cudakern::matmul
