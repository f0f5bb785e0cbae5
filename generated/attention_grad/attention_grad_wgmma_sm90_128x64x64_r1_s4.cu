// Generated from templates/attention_grad/wgmma.cu.j2 by `python -m codegen`. Do not edit.
#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED
#include "attention_grad/fused.cuh"
#include "attention_grad/sm90.cuh"

namespace cudakern::attention_grad {

struct attention_grad_wgmma_sm90_bf16_128x64x64_r1_s4 {
  using Gpu = Sm90<bf16, /*D=*/64, /*tiles=*/2, /*row groups=*/1, /*rows of a warpgroup=*/1, /*passes=*/3>;
};

const Kernel& attention_grad_wgmma_sm90_bf16_128x64x64_r1_s4_kernel() {
  return fused_kernel<attention_grad_wgmma_sm90_bf16_128x64x64_r1_s4, /*shared bytes=*/203776>();
}

struct attention_grad_wgmma_sm90_f16_128x64x64_r1_s4 {
  using Gpu = Sm90<f16, /*D=*/64, /*tiles=*/2, /*row groups=*/1, /*rows of a warpgroup=*/1, /*passes=*/3>;
};

const Kernel& attention_grad_wgmma_sm90_f16_128x64x64_r1_s4_kernel() {
  return fused_kernel<attention_grad_wgmma_sm90_f16_128x64x64_r1_s4, /*shared bytes=*/203776>();
}

}  // namespace cudakern::attention_grad
