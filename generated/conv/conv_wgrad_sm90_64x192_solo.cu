// Generated from templates/conv/wgmma.cu.j2 by `python -m codegen`. Do not edit.
#include "conv/gradient.cuh"

namespace cudakern::conv {

struct conv_wgrad_sm90_bf16_64x192_solo
    : Gradient<Tile<bf16, /*channels=*/64, /*columns=*/192, sm90::Schedule::solo>> {};

const Kernel& conv_wgrad_sm90_bf16_64x192_solo_kernel() {
  return wgmma_kernel<conv_wgrad_sm90_bf16_64x192_solo, /*shared bytes=*/232448>();
}

struct conv_wgrad_sm90_f16_64x192_solo
    : Gradient<Tile<f16, /*channels=*/64, /*columns=*/192, sm90::Schedule::solo>> {};

const Kernel& conv_wgrad_sm90_f16_64x192_solo_kernel() {
  return wgmma_kernel<conv_wgrad_sm90_f16_64x192_solo, /*shared bytes=*/232448>();
}

}  // namespace cudakern::conv
