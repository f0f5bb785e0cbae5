// Generated from templates/pairwise_grad/fused.cu.j2 by `python -m codegen`. Do not edit.
#include "pairwise/sm90.cuh"
#include "pairwise_grad/fused.cuh"

namespace cudakern::pairwise_grad {

struct pairwise_grad_wgmma_sm90_bf16_64x128_w3_s10 {
  using Math = Arithmetic<Sm90, bf16, /*terms=*/1>;
  using Tile = LayerBackward<Math, /*C=*/128, /*warpgroups=*/3, /*stages=*/10>;
};

const Kernel& pairwise_grad_wgmma_sm90_bf16_64x128_w3_s10_kernel() {
  return fused_kernel<pairwise_grad_wgmma_sm90_bf16_64x128_w3_s10, /*shared bytes=*/183296>();
}

}  // namespace cudakern::pairwise_grad
