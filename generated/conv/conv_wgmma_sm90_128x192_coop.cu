// Generated from templates/conv/wgmma.cu.j2 by `python -m codegen`. Do not edit.
#include "conv/forward.cuh"

namespace cudakern::conv {

struct conv_wgmma_sm90_bf16_128x192_coop
    : Forward<Tile<bf16, /*channels=*/128, /*columns=*/192, sm90::Schedule::coop>> {};

const Kernel& conv_wgmma_sm90_bf16_128x192_coop_kernel() {
  return wgmma_kernel<conv_wgmma_sm90_bf16_128x192_coop, /*shared bytes=*/232448>();
}

struct conv_wgmma_sm90_f16_128x192_coop
    : Forward<Tile<f16, /*channels=*/128, /*columns=*/192, sm90::Schedule::coop>> {};

const Kernel& conv_wgmma_sm90_f16_128x192_coop_kernel() {
  return wgmma_kernel<conv_wgmma_sm90_f16_128x192_coop, /*shared bytes=*/232448>();
}

}  // namespace cudakern::conv
