// Generated from templates/transition/fused.cu.j2 by `python -m codegen`. Do not edit.
#include "pairwise/sm80.cuh"
#include "transition/fused.cuh"

namespace cudakern::transition {

struct transition_mma_sm80_f16x2_64x64_w2_s5 {
  using Math = Arithmetic<Sm80, f16, /*terms=*/2>;
  using Stage = TransitionStage<Math, /*C=*/64, /*warpgroups=*/2, /*stages=*/5>;
};

const Kernel& transition_mma_sm80_f16x2_64x64_w2_s5_kernel() {
  return fused_kernel<transition_mma_sm80_f16x2_64x64_w2_s5, /*shared bytes=*/88064>();
}

}  // namespace cudakern::transition
