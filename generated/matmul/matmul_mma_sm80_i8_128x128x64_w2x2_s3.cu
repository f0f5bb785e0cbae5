// Generated from templates/matmul/mma.cu.j2 by `python -m codegen`. Do not edit.
#include "matmul/mma.cuh"

namespace cudakern::matmul {

const Kernel& matmul_mma_sm80_i8_128x128x64_w2x2_s3_kernel() {
  using Tiling = sm80::Tiling<i8, 128, 128, 64, /*warps=*/2, 2, /*stages=*/3>;
  static_assert(Tiling::kSharedBytes == 49152, "codegen miscounts the shared memory");
  return mma_kernel<Arithmetic::i8, Tiling>();
}

}  // namespace cudakern::matmul
