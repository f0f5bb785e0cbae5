// Generated from templates/pairwise_grad/fused.cu.j2 by `python -m codegen`. Do not edit.
#include "pairwise/sm80.cuh"
#include "pairwise_grad/fused.cuh"

namespace cudakern::pairwise_grad {

struct pairwise_grad_mma_sm80_bf16_64x128_w2_s4 {
  using Math = Arithmetic<Sm80, bf16, /*terms=*/1>;
  using Tile = LayerBackward<Math, /*C=*/128, /*warpgroups=*/2, /*stages=*/4>;
};

const Kernel& pairwise_grad_mma_sm80_bf16_64x128_w2_s4_kernel() {
  return fused_kernel<pairwise_grad_mma_sm80_bf16_64x128_w2_s4, /*shared bytes=*/77824>();
}

struct pairwise_grad_mma_sm80_f16_64x128_w2_s4 {
  using Math = Arithmetic<Sm80, f16, /*terms=*/1>;
  using Tile = LayerBackward<Math, /*C=*/128, /*warpgroups=*/2, /*stages=*/4>;
};

const Kernel& pairwise_grad_mma_sm80_f16_64x128_w2_s4_kernel() {
  return fused_kernel<pairwise_grad_mma_sm80_f16_64x128_w2_s4, /*shared bytes=*/79872>();
}

}  // namespace cudakern::pairwise_grad
