// Generated from templates/matmul/mma.cu.j2 by `python -m codegen`. Do not edit.
#include "matmul/mma.cuh"

namespace cudakern::matmul {

const Kernel& matmul_mma_sm80_bf16_128x256x64_w2x4_s2_kernel() {
  using Tiling = sm80::Tiling<bf16, 128, 256, 64, /*warps=*/2, 4, /*stages=*/2>;
  static_assert(Tiling::kSharedBytes == 98304, "codegen miscounts the shared memory");
  return mma_kernel<Arithmetic::bf16, Tiling>();
}

}  // namespace cudakern::matmul
