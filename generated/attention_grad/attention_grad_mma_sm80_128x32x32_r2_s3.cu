// Generated from templates/attention_grad/mma.cu.j2 by `python -m codegen`. Do not edit.
#include "attention_grad/fused.cuh"
#include "attention_grad/sm80.cuh"

namespace cudakern::attention_grad {

struct attention_grad_mma_sm80_bf16_128x32x32_r2_s3 {
  using Gpu = Sm80<bf16, /*terms=*/1, /*D=*/32, /*rows=*/2>;
};

const Kernel& attention_grad_mma_sm80_bf16_128x32x32_r2_s3_kernel() {
  return fused_kernel<attention_grad_mma_sm80_bf16_128x32x32_r2_s3, /*shared bytes=*/81280>();
}

struct attention_grad_mma_sm80_f16_128x32x32_r2_s3 {
  using Gpu = Sm80<f16, /*terms=*/1, /*D=*/32, /*rows=*/2>;
};

const Kernel& attention_grad_mma_sm80_f16_128x32x32_r2_s3_kernel() {
  return fused_kernel<attention_grad_mma_sm80_f16_128x32x32_r2_s3, /*shared bytes=*/81280>();
}

}  // namespace cudakern::attention_grad
