// Generated from templates/conv/wgmma.cu.j2 by `python -m codegen`. Do not edit.
#include "conv/forward.cuh"

namespace cudakern::conv {

struct conv_wgmma_sm90_tf32_64x64_pingpong
    : Forward<Tile<f32, /*channels=*/64, /*columns=*/64, sm90::Schedule::pingpong>> {};

const Kernel& conv_wgmma_sm90_tf32_64x64_pingpong_kernel() {
  return wgmma_kernel<conv_wgmma_sm90_tf32_64x64_pingpong, /*shared bytes=*/232448>();
}

}  // namespace cudakern::conv
