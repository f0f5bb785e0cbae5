// Generated from templates/attention/wgmma.cu.j2 by `python -m codegen`. Do not edit.
#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED
#include "attention/wgmma.cuh"

namespace cudakern::attention {

struct attention_wgmma_sm90_bf16_64x64x32_r8_s2 {
  using Block = WgmmaBlock<bf16, /*D=*/32, /*rows of a warpgroup=*/2, /*row groups=*/4,
                           /*query tiles=*/1, /*stages=*/2>;
  static constexpr int kBlocksPerSm = 1;
};

const Kernel& attention_wgmma_sm90_bf16_64x64x32_r8_s2_kernel() {
  return fused_kernel<attention_wgmma_sm90_bf16_64x64x32_r8_s2, /*shared bytes=*/167936>();
}

struct attention_wgmma_sm90_f16_64x64x32_r8_s2 {
  using Block = WgmmaBlock<f16, /*D=*/32, /*rows of a warpgroup=*/2, /*row groups=*/4,
                           /*query tiles=*/1, /*stages=*/2>;
  static constexpr int kBlocksPerSm = 1;
};

const Kernel& attention_wgmma_sm90_f16_64x64x32_r8_s2_kernel() {
  return fused_kernel<attention_wgmma_sm90_f16_64x64x32_r8_s2, /*shared bytes=*/167936>();
}

}  // namespace cudakern::attention
