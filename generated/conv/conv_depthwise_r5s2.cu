// Generated from templates/conv/depthwise.cu.j2 by `python -m codegen`. Do not edit.
#include "conv/depthwise.cuh"

namespace cudakern::conv {

struct conv_depthwise_bf16_2x4_forward_r5s2
    : Strips<bf16, Pass::forward, /*taps=*/5, /*stride=*/2, /*channels=*/2, /*cells=*/4,
             /*warps an SM=*/8> {};

const Kernel& conv_depthwise_bf16_2x4_forward_r5s2_kernel() {
  return depthwise_variant<conv_depthwise_bf16_2x4_forward_r5s2>();
}

struct conv_depthwise_bf16_2x4_weight_grad_r5s2
    : Strips<bf16, Pass::weight_grad, /*taps=*/5, /*stride=*/2, /*channels=*/2, /*cells=*/4,
             /*warps an SM=*/8> {};

const Kernel& conv_depthwise_bf16_2x4_weight_grad_r5s2_kernel() {
  return depthwise_variant<conv_depthwise_bf16_2x4_weight_grad_r5s2>();
}

struct conv_depthwise_bf16_2x2_transposed_r5s2
    : Strips<bf16, Pass::transposed, /*taps=*/5, /*stride=*/2, /*channels=*/2, /*cells=*/2,
             /*warps an SM=*/12> {};

const Kernel& conv_depthwise_bf16_2x2_transposed_r5s2_kernel() {
  return depthwise_variant<conv_depthwise_bf16_2x2_transposed_r5s2>();
}

struct conv_depthwise_f16_2x4_forward_r5s2
    : Strips<f16, Pass::forward, /*taps=*/5, /*stride=*/2, /*channels=*/2, /*cells=*/4,
             /*warps an SM=*/8> {};

const Kernel& conv_depthwise_f16_2x4_forward_r5s2_kernel() {
  return depthwise_variant<conv_depthwise_f16_2x4_forward_r5s2>();
}

struct conv_depthwise_f16_2x4_weight_grad_r5s2
    : Strips<f16, Pass::weight_grad, /*taps=*/5, /*stride=*/2, /*channels=*/2, /*cells=*/4,
             /*warps an SM=*/8> {};

const Kernel& conv_depthwise_f16_2x4_weight_grad_r5s2_kernel() {
  return depthwise_variant<conv_depthwise_f16_2x4_weight_grad_r5s2>();
}

struct conv_depthwise_f16_2x2_transposed_r5s2
    : Strips<f16, Pass::transposed, /*taps=*/5, /*stride=*/2, /*channels=*/2, /*cells=*/2,
             /*warps an SM=*/12> {};

const Kernel& conv_depthwise_f16_2x2_transposed_r5s2_kernel() {
  return depthwise_variant<conv_depthwise_f16_2x2_transposed_r5s2>();
}

struct conv_depthwise_f32_1x4_forward_r5s2
    : Strips<f32, Pass::forward, /*taps=*/5, /*stride=*/2, /*channels=*/1, /*cells=*/4,
             /*warps an SM=*/12> {};

const Kernel& conv_depthwise_f32_1x4_forward_r5s2_kernel() {
  return depthwise_variant<conv_depthwise_f32_1x4_forward_r5s2>();
}

struct conv_depthwise_f32_1x4_weight_grad_r5s2
    : Strips<f32, Pass::weight_grad, /*taps=*/5, /*stride=*/2, /*channels=*/1, /*cells=*/4,
             /*warps an SM=*/12> {};

const Kernel& conv_depthwise_f32_1x4_weight_grad_r5s2_kernel() {
  return depthwise_variant<conv_depthwise_f32_1x4_weight_grad_r5s2>();
}

struct conv_depthwise_f32_2x2_transposed_r5s2
    : Strips<f32, Pass::transposed, /*taps=*/5, /*stride=*/2, /*channels=*/2, /*cells=*/2,
             /*warps an SM=*/8> {};

const Kernel& conv_depthwise_f32_2x2_transposed_r5s2_kernel() {
  return depthwise_variant<conv_depthwise_f32_2x2_transposed_r5s2>();
}

}  // namespace cudakern::conv
