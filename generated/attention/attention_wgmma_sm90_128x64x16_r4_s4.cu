// Generated from templates/attention/wgmma.cu.j2 by `python -m codegen`. Do not edit.
#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED
#include "attention/wgmma.cuh"

namespace cudakern::attention {

struct attention_wgmma_sm90_bf16_128x64x16_r4_s4 {
  using Block = WgmmaBlock<bf16, /*D=*/16, /*rows of a warpgroup=*/2, /*row groups=*/2,
                           /*query tiles=*/2, /*stages=*/4>;
  static constexpr int kBlocksPerSm = 1;
};

const Kernel& attention_wgmma_sm90_bf16_128x64x16_r4_s4_kernel() {
  return fused_kernel<attention_wgmma_sm90_bf16_128x64x16_r4_s4, /*shared bytes=*/228352>();
}

struct attention_wgmma_sm90_f16_128x64x16_r4_s4 {
  using Block = WgmmaBlock<f16, /*D=*/16, /*rows of a warpgroup=*/2, /*row groups=*/2,
                           /*query tiles=*/2, /*stages=*/4>;
  static constexpr int kBlocksPerSm = 1;
};

const Kernel& attention_wgmma_sm90_f16_128x64x16_r4_s4_kernel() {
  return fused_kernel<attention_wgmma_sm90_f16_128x64x16_r4_s4, /*shared bytes=*/228352>();
}

}  // namespace cudakern::attention
