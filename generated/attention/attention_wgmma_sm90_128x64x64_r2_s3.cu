// Generated from templates/attention/wgmma.cu.j2 by `python -m codegen`. Do not edit.
#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED
#include "attention/wgmma.cuh"

namespace cudakern::attention {

struct attention_wgmma_sm90_bf16_128x64x64_r2_s3 {
  using Block = WgmmaBlock<bf16, /*D=*/64, /*rows of a warpgroup=*/1, /*row groups=*/2,
                           /*query tiles=*/2, /*stages=*/3>;
  static constexpr int kBlocksPerSm = 1;
};

const Kernel& attention_wgmma_sm90_bf16_128x64x64_r2_s3_kernel() {
  return fused_kernel<attention_wgmma_sm90_bf16_128x64x64_r2_s3, /*shared bytes=*/229376>();
}

struct attention_wgmma_sm90_f16_128x64x64_r2_s3 {
  using Block = WgmmaBlock<f16, /*D=*/64, /*rows of a warpgroup=*/1, /*row groups=*/2,
                           /*query tiles=*/2, /*stages=*/3>;
  static constexpr int kBlocksPerSm = 1;
};

const Kernel& attention_wgmma_sm90_f16_128x64x64_r2_s3_kernel() {
  return fused_kernel<attention_wgmma_sm90_f16_128x64x64_r2_s3, /*shared bytes=*/229376>();
}

}  // namespace cudakern::attention
