// Generated from templates/trimul_grad/streamed.cu.j2 by `python -m codegen`. Do not edit.
#include "pairwise/sm90.cuh"
#include "trimul_grad/streamed.cuh"

namespace cudakern::trimul_grad {

struct trimul_grad_wgmma_sm90_f16_64x128_w3_s8 {
  using Math = Arithmetic<Sm90, f16, /*terms=*/1>;
  using Project = ProjectBackward<Math, /*C=*/128, /*warpgroups=*/3, /*stages=*/8>;
  using Output = OutputBackward<Math, /*C and H=*/128, /*warpgroups=*/3, /*stages=*/8>;
};

const Kernel& trimul_grad_wgmma_sm90_f16_64x128_w3_s8_kernel() {
  return streamed_kernel<trimul_grad_wgmma_sm90_f16_64x128_w3_s8, /*shared bytes=*/153600>();
}

}  // namespace cudakern::trimul_grad
