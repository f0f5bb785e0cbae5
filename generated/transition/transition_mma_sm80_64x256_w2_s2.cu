// Generated from templates/transition/fused.cu.j2 by `python -m codegen`. Do not edit.
#include "pairwise/sm80.cuh"
#include "transition/fused.cuh"

namespace cudakern::transition {

struct transition_mma_sm80_bf16_64x256_w2_s2 {
  using Math = Arithmetic<Sm80, bf16, /*terms=*/1>;
  using Stage = TransitionStage<Math, /*C=*/256, /*warpgroups=*/2, /*stages=*/2>;
};

const Kernel& transition_mma_sm80_bf16_64x256_w2_s2_kernel() {
  return fused_kernel<transition_mma_sm80_bf16_64x256_w2_s2, /*shared bytes=*/94208>();
}

struct transition_mma_sm80_f16_64x256_w2_s2 {
  using Math = Arithmetic<Sm80, f16, /*terms=*/1>;
  using Stage = TransitionStage<Math, /*C=*/256, /*warpgroups=*/2, /*stages=*/2>;
};

const Kernel& transition_mma_sm80_f16_64x256_w2_s2_kernel() {
  return fused_kernel<transition_mma_sm80_f16_64x256_w2_s2, /*shared bytes=*/95232>();
}

}  // namespace cudakern::transition
