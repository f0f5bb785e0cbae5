// Generated from templates/conv/wgmma.cu.j2 by `python -m codegen`. Do not edit.
#include "conv/gradient.cuh"

namespace cudakern::conv {

struct conv_wgrad_sm90_bf16_256x64_coop
    : Gradient<Tile<bf16, /*channels=*/256, /*columns=*/64, sm90::Schedule::coop>> {};

const Kernel& conv_wgrad_sm90_bf16_256x64_coop_kernel() {
  return wgmma_kernel<conv_wgrad_sm90_bf16_256x64_coop, /*shared bytes=*/232448>();
}

}  // namespace cudakern::conv
