// Generated from templates/transition/fused.cu.j2 by `python -m codegen`. Do not edit.
#include "pairwise/sm80.cuh"
#include "transition/fused.cuh"

namespace cudakern::transition {

struct transition_mma_sm80_f16x2_64x256_w1_s2 {
  using Math = Arithmetic<Sm80, f16, /*terms=*/2>;
  using Stage = TransitionStage<Math, /*C=*/256, /*warpgroups=*/1, /*stages=*/2>;
};

const Kernel& transition_mma_sm80_f16x2_64x256_w1_s2_kernel() {
  return fused_kernel<transition_mma_sm80_f16x2_64x256_w1_s2, /*shared bytes=*/101376>();
}

}  // namespace cudakern::transition
