// Generated from templates/conv/depthwise.cu.j2 by `python -m codegen`. Do not edit.
#include "conv/depthwise.cuh"

namespace cudakern::conv {

struct conv_depthwise_bf16_4x2_forward_r3s2
    : Strips<bf16, Pass::forward, /*taps=*/3, /*stride=*/2, /*channels=*/4, /*cells=*/2,
             /*warps an SM=*/12> {};

const Kernel& conv_depthwise_bf16_4x2_forward_r3s2_kernel() {
  return depthwise_variant<conv_depthwise_bf16_4x2_forward_r3s2>();
}

struct conv_depthwise_bf16_4x2_weight_grad_r3s2
    : Strips<bf16, Pass::weight_grad, /*taps=*/3, /*stride=*/2, /*channels=*/4, /*cells=*/2,
             /*warps an SM=*/12> {};

const Kernel& conv_depthwise_bf16_4x2_weight_grad_r3s2_kernel() {
  return depthwise_variant<conv_depthwise_bf16_4x2_weight_grad_r3s2>();
}

struct conv_depthwise_bf16_2x2_transposed_r3s2
    : Strips<bf16, Pass::transposed, /*taps=*/3, /*stride=*/2, /*channels=*/2, /*cells=*/2,
             /*warps an SM=*/16> {};

const Kernel& conv_depthwise_bf16_2x2_transposed_r3s2_kernel() {
  return depthwise_variant<conv_depthwise_bf16_2x2_transposed_r3s2>();
}

struct conv_depthwise_f16_4x2_forward_r3s2
    : Strips<f16, Pass::forward, /*taps=*/3, /*stride=*/2, /*channels=*/4, /*cells=*/2,
             /*warps an SM=*/12> {};

const Kernel& conv_depthwise_f16_4x2_forward_r3s2_kernel() {
  return depthwise_variant<conv_depthwise_f16_4x2_forward_r3s2>();
}

struct conv_depthwise_f16_4x2_weight_grad_r3s2
    : Strips<f16, Pass::weight_grad, /*taps=*/3, /*stride=*/2, /*channels=*/4, /*cells=*/2,
             /*warps an SM=*/12> {};

const Kernel& conv_depthwise_f16_4x2_weight_grad_r3s2_kernel() {
  return depthwise_variant<conv_depthwise_f16_4x2_weight_grad_r3s2>();
}

struct conv_depthwise_f16_2x2_transposed_r3s2
    : Strips<f16, Pass::transposed, /*taps=*/3, /*stride=*/2, /*channels=*/2, /*cells=*/2,
             /*warps an SM=*/16> {};

const Kernel& conv_depthwise_f16_2x2_transposed_r3s2_kernel() {
  return depthwise_variant<conv_depthwise_f16_2x2_transposed_r3s2>();
}

struct conv_depthwise_f32_2x2_forward_r3s2
    : Strips<f32, Pass::forward, /*taps=*/3, /*stride=*/2, /*channels=*/2, /*cells=*/2,
             /*warps an SM=*/12> {};

const Kernel& conv_depthwise_f32_2x2_forward_r3s2_kernel() {
  return depthwise_variant<conv_depthwise_f32_2x2_forward_r3s2>();
}

struct conv_depthwise_f32_2x2_weight_grad_r3s2
    : Strips<f32, Pass::weight_grad, /*taps=*/3, /*stride=*/2, /*channels=*/2, /*cells=*/2,
             /*warps an SM=*/12> {};

const Kernel& conv_depthwise_f32_2x2_weight_grad_r3s2_kernel() {
  return depthwise_variant<conv_depthwise_f32_2x2_weight_grad_r3s2>();
}

struct conv_depthwise_f32_2x2_transposed_r3s2
    : Strips<f32, Pass::transposed, /*taps=*/3, /*stride=*/2, /*channels=*/2, /*cells=*/2,
             /*warps an SM=*/16> {};

const Kernel& conv_depthwise_f32_2x2_transposed_r3s2_kernel() {
  return depthwise_variant<conv_depthwise_f32_2x2_transposed_r3s2>();
}

}  // namespace cudakern::conv
