// Generated from templates/conv/wgmma.cu.j2 by `python -m codegen`. Do not edit.
#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED
#include "conv/forward.cuh"

namespace cudakern::conv {

struct conv_wgmma_sm90_bf16_128x160_pingpong
    : Forward<Tile<bf16, /*channels=*/128, /*columns=*/160, sm90::Schedule::pingpong>> {};

const Kernel& conv_wgmma_sm90_bf16_128x160_pingpong_kernel() {
  return wgmma_kernel<conv_wgmma_sm90_bf16_128x160_pingpong, /*shared bytes=*/232448>();
}

struct conv_wgmma_sm90_f16_128x160_pingpong
    : Forward<Tile<f16, /*channels=*/128, /*columns=*/160, sm90::Schedule::pingpong>> {};

const Kernel& conv_wgmma_sm90_f16_128x160_pingpong_kernel() {
  return wgmma_kernel<conv_wgmma_sm90_f16_128x160_pingpong, /*shared bytes=*/232448>();
}

}  // namespace cudakern::conv
