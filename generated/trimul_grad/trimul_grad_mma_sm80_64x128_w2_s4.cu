// Generated from templates/trimul_grad/streamed.cu.j2 by `python -m codegen`. Do not edit.
#include "pairwise/sm80.cuh"
#include "trimul_grad/streamed.cuh"

namespace cudakern::trimul_grad {

struct trimul_grad_mma_sm80_bf16_64x128_w2_s4 {
  using Math = Arithmetic<Sm80, bf16, /*terms=*/1>;
  using Project = ProjectBackward<Math, /*C=*/128, /*warpgroups=*/2, /*stages=*/4>;
  using Output = OutputBackward<Math, /*C and H=*/128, /*warpgroups=*/2, /*stages=*/4>;
};

const Kernel& trimul_grad_mma_sm80_bf16_64x128_w2_s4_kernel() {
  return streamed_kernel<trimul_grad_mma_sm80_bf16_64x128_w2_s4, /*shared bytes=*/77824>();
}

struct trimul_grad_mma_sm80_f16_64x128_w2_s4 {
  using Math = Arithmetic<Sm80, f16, /*terms=*/1>;
  using Project = ProjectBackward<Math, /*C=*/128, /*warpgroups=*/2, /*stages=*/4>;
  using Output = OutputBackward<Math, /*C and H=*/128, /*warpgroups=*/2, /*stages=*/4>;
};

const Kernel& trimul_grad_mma_sm80_f16_64x128_w2_s4_kernel() {
  return streamed_kernel<trimul_grad_mma_sm80_f16_64x128_w2_s4, /*shared bytes=*/79872>();
}

}  // namespace cudakern::trimul_grad
