// Generated from templates/attention/mma.cu.j2 by `python -m codegen`. Do not edit.
#include "attention/mma.cuh"

namespace cudakern::attention {

struct attention_mma_sm80_bf16_64x32x64_r2_s2 {
  using Block = MmaBlock<bf16, /*terms=*/1, /*D=*/64, /*query tiles=*/1, /*rows=*/2>;
  static constexpr int kBlocksPerSm = 2;
};

const Kernel& attention_mma_sm80_bf16_64x32x64_r2_s2_kernel() {
  return fused_kernel<attention_mma_sm80_bf16_64x32x64_r2_s2, /*shared bytes=*/53504>();
}

struct attention_mma_sm80_f16_64x32x64_r2_s2 {
  using Block = MmaBlock<f16, /*terms=*/1, /*D=*/64, /*query tiles=*/1, /*rows=*/2>;
  static constexpr int kBlocksPerSm = 2;
};

const Kernel& attention_mma_sm80_f16_64x32x64_r2_s2_kernel() {
  return fused_kernel<attention_mma_sm80_f16_64x32x64_r2_s2, /*shared bytes=*/53504>();
}

struct attention_mma_sm80_tf32_64x32x64_r2_s2 {
  using Block = MmaBlock<f32, /*terms=*/1, /*D=*/64, /*query tiles=*/1, /*rows=*/2>;
  static constexpr int kBlocksPerSm = 2;
};

const Kernel& attention_mma_sm80_tf32_64x32x64_r2_s2_kernel() {
  return fused_kernel<attention_mma_sm80_tf32_64x32x64_r2_s2, /*shared bytes=*/86272>();
}

}  // namespace cudakern::attention
