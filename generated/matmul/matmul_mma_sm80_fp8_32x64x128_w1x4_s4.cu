// Generated from templates/matmul/mma.cu.j2 by `python -m codegen`. Do not edit.
#include "matmul/mma.cuh"

namespace cudakern::matmul {

const Kernel& matmul_mma_sm80_fp8_32x64x128_w1x4_s4_kernel() {
  using Tiling = sm80::Tiling<e4m3, 32, 64, 128, /*warps=*/1, 4, /*stages=*/4>;
  static_assert(Tiling::kSharedBytes == 49152, "codegen miscounts the shared memory");
  return mma_kernel<Arithmetic::fp8, Tiling>();
}

}  // namespace cudakern::matmul
