// Generated from templates/conv/wgmma.cu.j2 by `python -m codegen`. Do not edit.
#include "conv/forward.cuh"

namespace cudakern::conv {

struct conv_wgmma_sm90_bf16_64x128_pingpong
    : Forward<Tile<bf16, /*channels=*/64, /*columns=*/128, sm90::Schedule::pingpong>> {};

const Kernel& conv_wgmma_sm90_bf16_64x128_pingpong_kernel() {
  return wgmma_kernel<conv_wgmma_sm90_bf16_64x128_pingpong, /*shared bytes=*/232448>();
}

struct conv_wgmma_sm90_f16_64x128_pingpong
    : Forward<Tile<f16, /*channels=*/64, /*columns=*/128, sm90::Schedule::pingpong>> {};

const Kernel& conv_wgmma_sm90_f16_64x128_pingpong_kernel() {
  return wgmma_kernel<conv_wgmma_sm90_f16_64x128_pingpong, /*shared bytes=*/232448>();
}

}  // namespace cudakern::conv
