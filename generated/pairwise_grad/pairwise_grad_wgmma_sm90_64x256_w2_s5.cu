// Generated from templates/pairwise_grad/fused.cu.j2 by `python -m codegen`. Do not edit.
#include "pairwise/sm90.cuh"
#include "pairwise_grad/fused.cuh"

namespace cudakern::pairwise_grad {

struct pairwise_grad_wgmma_sm90_bf16_64x256_w2_s5 {
  using Math = Arithmetic<Sm90, bf16, /*terms=*/1>;
  using Tile = LayerBackward<Math, /*C=*/256, /*warpgroups=*/2, /*stages=*/5>;
};

const Kernel& pairwise_grad_wgmma_sm90_bf16_64x256_w2_s5_kernel() {
  return fused_kernel<pairwise_grad_wgmma_sm90_bf16_64x256_w2_s5, /*shared bytes=*/177152>();
}

struct pairwise_grad_wgmma_sm90_f16_64x256_w2_s5 {
  using Math = Arithmetic<Sm90, f16, /*terms=*/1>;
  using Tile = LayerBackward<Math, /*C=*/256, /*warpgroups=*/2, /*stages=*/5>;
};

const Kernel& pairwise_grad_wgmma_sm90_f16_64x256_w2_s5_kernel() {
  return fused_kernel<pairwise_grad_wgmma_sm90_f16_64x256_w2_s5, /*shared bytes=*/180224>();
}

}  // namespace cudakern::pairwise_grad
