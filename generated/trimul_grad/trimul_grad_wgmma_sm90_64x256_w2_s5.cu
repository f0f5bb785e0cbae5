// Generated from templates/trimul_grad/streamed.cu.j2 by `python -m codegen`. Do not edit.
#include "pairwise/sm90.cuh"
#include "trimul_grad/streamed.cuh"

namespace cudakern::trimul_grad {

struct trimul_grad_wgmma_sm90_f16_64x256_w2_s5 {
  using Math = Arithmetic<Sm90, f16, /*terms=*/1>;
  using Project = ProjectBackward<Math, /*C=*/256, /*warpgroups=*/2, /*stages=*/5>;
  using Output = OutputBackward<Math, /*C and H=*/256, /*warpgroups=*/2, /*stages=*/5>;
};

const Kernel& trimul_grad_wgmma_sm90_f16_64x256_w2_s5_kernel() {
  return streamed_kernel<trimul_grad_wgmma_sm90_f16_64x256_w2_s5, /*shared bytes=*/180224>();
}

}  // namespace cudakern::trimul_grad
