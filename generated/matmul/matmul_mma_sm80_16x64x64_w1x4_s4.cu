// Generated from templates/matmul/mma.cu.j2 by `python -m codegen`. Do not edit.
#include "matmul/mma.cuh"

namespace cudakern::matmul {

const Kernel& matmul_mma_sm80_bf16_16x64x64_w1x4_s4_kernel() {
  using Tiling = sm80::Tiling<bf16, 16, 64, 64, /*warps=*/1, 4, /*stages=*/4>;
  static_assert(Tiling::kSharedBytes == 40960, "codegen miscounts the shared memory");
  return mma_kernel<Arithmetic::bf16, Tiling>();
}

const Kernel& matmul_mma_sm80_f16_16x64x64_w1x4_s4_kernel() {
  using Tiling = sm80::Tiling<f16, 16, 64, 64, /*warps=*/1, 4, /*stages=*/4>;
  static_assert(Tiling::kSharedBytes == 40960, "codegen miscounts the shared memory");
  return mma_kernel<Arithmetic::f16, Tiling>();
}

}  // namespace cudakern::matmul
