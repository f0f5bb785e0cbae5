// Generated from templates/attention_grad/wgmma.cu.j2 by `python -m codegen`. Do not edit.
#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED
#include "attention_grad/fused.cuh"
#include "attention_grad/sm90.cuh"

namespace cudakern::attention_grad {

struct attention_grad_wgmma_sm90_bf16_64x64x32_r3_s4 {
  using Gpu = Sm90<bf16, /*D=*/32, /*tiles=*/1, /*row groups=*/3, /*rows of a warpgroup=*/1, /*passes=*/2>;
};

const Kernel& attention_grad_wgmma_sm90_bf16_64x64x32_r3_s4_kernel() {
  return fused_kernel<attention_grad_wgmma_sm90_bf16_64x64x32_r3_s4, /*shared bytes=*/228352>();
}

}  // namespace cudakern::attention_grad
