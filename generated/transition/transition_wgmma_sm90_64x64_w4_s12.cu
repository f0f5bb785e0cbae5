// Generated from templates/transition/fused.cu.j2 by `python -m codegen`. Do not edit.
#include "pairwise/sm90.cuh"
#include "transition/fused.cuh"

namespace cudakern::transition {

struct transition_wgmma_sm90_bf16_64x64_w4_s12 {
  using Math = Arithmetic<Sm90, bf16, /*terms=*/1>;
  using Stage = TransitionStage<Math, /*C=*/64, /*warpgroups=*/4, /*stages=*/12>;
};

const Kernel& transition_wgmma_sm90_bf16_64x64_w4_s12_kernel() {
  return fused_kernel<transition_wgmma_sm90_bf16_64x64_w4_s12, /*shared bytes=*/105472>();
}

struct transition_wgmma_sm90_f16_64x64_w4_s12 {
  using Math = Arithmetic<Sm90, f16, /*terms=*/1>;
  using Stage = TransitionStage<Math, /*C=*/64, /*warpgroups=*/4, /*stages=*/12>;
};

const Kernel& transition_wgmma_sm90_f16_64x64_w4_s12_kernel() {
  return fused_kernel<transition_wgmma_sm90_f16_64x64_w4_s12, /*shared bytes=*/111616>();
}

}  // namespace cudakern::transition
