// Generated from templates/pairwise_grad/fused.cu.j2 by `python -m codegen`. Do not edit.
#include "pairwise/sm90.cuh"
#include "pairwise_grad/fused.cuh"

namespace cudakern::pairwise_grad {

struct pairwise_grad_wgmma_sm90_f16_64x128_w2_s10 {
  using Math = Arithmetic<Sm90, f16, /*terms=*/1>;
  using Tile = LayerBackward<Math, /*C=*/128, /*warpgroups=*/2, /*stages=*/10>;
};

const Kernel& pairwise_grad_wgmma_sm90_f16_64x128_w2_s10_kernel() {
  return fused_kernel<pairwise_grad_wgmma_sm90_f16_64x128_w2_s10, /*shared bytes=*/184320>();
}

}  // namespace cudakern::pairwise_grad
