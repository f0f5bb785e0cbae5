// Generated from templates/transition/fused.cu.j2 by `python -m codegen`. Do not edit.
#include "pairwise/sm80.cuh"
#include "transition/fused.cuh"

namespace cudakern::transition {

struct transition_mma_sm80_bf16_64x64_w3_s8 {
  using Math = Arithmetic<Sm80, bf16, /*terms=*/1>;
  using Stage = TransitionStage<Math, /*C=*/64, /*warpgroups=*/3, /*stages=*/8>;
};

const Kernel& transition_mma_sm80_bf16_64x64_w3_s8_kernel() {
  return fused_kernel<transition_mma_sm80_bf16_64x64_w3_s8, /*shared bytes=*/70656>();
}

struct transition_mma_sm80_f16_64x64_w3_s8 {
  using Math = Arithmetic<Sm80, f16, /*terms=*/1>;
  using Stage = TransitionStage<Math, /*C=*/64, /*warpgroups=*/3, /*stages=*/8>;
};

const Kernel& transition_mma_sm80_f16_64x64_w3_s8_kernel() {
  return fused_kernel<transition_mma_sm80_f16_64x64_w3_s8, /*shared bytes=*/74752>();
}

}  // namespace cudakern::transition
