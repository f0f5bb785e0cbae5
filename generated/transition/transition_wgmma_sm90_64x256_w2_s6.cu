// Generated from templates/transition/fused.cu.j2 by `python -m codegen`. Do not edit.
#include "pairwise/sm90.cuh"
#include "transition/fused.cuh"

namespace cudakern::transition {

struct transition_wgmma_sm90_bf16_64x256_w2_s6 {
  using Math = Arithmetic<Sm90, bf16, /*terms=*/1>;
  using Stage = TransitionStage<Math, /*C=*/256, /*warpgroups=*/2, /*stages=*/6>;
};

const Kernel& transition_wgmma_sm90_bf16_64x256_w2_s6_kernel() {
  return fused_kernel<transition_wgmma_sm90_bf16_64x256_w2_s6, /*shared bytes=*/219136>();
}

struct transition_wgmma_sm90_f16_64x256_w2_s6 {
  using Math = Arithmetic<Sm90, f16, /*terms=*/1>;
  using Stage = TransitionStage<Math, /*C=*/256, /*warpgroups=*/2, /*stages=*/6>;
};

const Kernel& transition_wgmma_sm90_f16_64x256_w2_s6_kernel() {
  return fused_kernel<transition_wgmma_sm90_f16_64x256_w2_s6, /*shared bytes=*/222208>();
}

}  // namespace cudakern::transition
