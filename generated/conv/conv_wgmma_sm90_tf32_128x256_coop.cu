// Generated from templates/conv/wgmma.cu.j2 by `python -m codegen`. Do not edit.
#include "conv/forward.cuh"

namespace cudakern::conv {

struct conv_wgmma_sm90_tf32_128x256_coop
    : Forward<Tile<f32, /*channels=*/128, /*columns=*/256, sm90::Schedule::coop>> {};

const Kernel& conv_wgmma_sm90_tf32_128x256_coop_kernel() {
  return wgmma_kernel<conv_wgmma_sm90_tf32_128x256_coop, /*shared bytes=*/232448>();
}

}  // namespace cudakern::conv
