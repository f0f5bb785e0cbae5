// Generated from templates/transition/fused.cu.j2 by `python -m codegen`. Do not edit.
#include "pairwise/sm90.cuh"
#include "transition/fused.cuh"

namespace cudakern::transition {

struct transition_wgmma_sm90_f16x2_64x64_w3_s12 {
  using Math = Arithmetic<Sm90, f16, /*terms=*/2>;
  using Stage = TransitionStage<Math, /*C=*/64, /*warpgroups=*/3, /*stages=*/12>;
};

const Kernel& transition_wgmma_sm90_f16x2_64x64_w3_s12_kernel() {
  return fused_kernel<transition_wgmma_sm90_f16x2_64x64_w3_s12, /*shared bytes=*/209920>();
}

}  // namespace cudakern::transition
