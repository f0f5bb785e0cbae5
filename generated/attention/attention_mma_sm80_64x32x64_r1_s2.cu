// Generated from templates/attention/mma.cu.j2 by `python -m codegen`. Do not edit.
#include "attention/mma.cuh"

namespace cudakern::attention {

struct attention_mma_sm80_tf32_64x32x64_r1_s2 {
  using Block = MmaBlock<f32, /*terms=*/1, /*D=*/64, /*query tiles=*/1, /*rows=*/1>;
  static constexpr int kBlocksPerSm = 3;
};

const Kernel& attention_mma_sm80_tf32_64x32x64_r1_s2_kernel() {
  return fused_kernel<attention_mma_sm80_tf32_64x32x64_r1_s2, /*shared bytes=*/51328>();
}

struct attention_mma_sm80_tf32x3_64x32x64_r1_s2 {
  using Block = MmaBlock<f32, /*terms=*/2, /*D=*/64, /*query tiles=*/1, /*rows=*/1>;
  static constexpr int kBlocksPerSm = 2;
};

const Kernel& attention_mma_sm80_tf32x3_64x32x64_r1_s2_kernel() {
  return fused_kernel<attention_mma_sm80_tf32x3_64x32x64_r1_s2, /*shared bytes=*/51328>();
}

}  // namespace cudakern::attention
