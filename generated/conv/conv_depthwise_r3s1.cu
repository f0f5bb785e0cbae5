// Generated from templates/conv/depthwise.cu.j2 by `python -m codegen`. Do not edit.
#include "conv/depthwise.cuh"

namespace cudakern::conv {

struct conv_depthwise_bf16_4x4_forward_r3s1
    : Strips<bf16, Pass::forward, /*taps=*/3, /*stride=*/1, /*channels=*/4, /*cells=*/4,
             /*warps an SM=*/12> {};

const Kernel& conv_depthwise_bf16_4x4_forward_r3s1_kernel() {
  return depthwise_variant<conv_depthwise_bf16_4x4_forward_r3s1>();
}

struct conv_depthwise_bf16_4x4_weight_grad_r3s1
    : Strips<bf16, Pass::weight_grad, /*taps=*/3, /*stride=*/1, /*channels=*/4, /*cells=*/4,
             /*warps an SM=*/12> {};

const Kernel& conv_depthwise_bf16_4x4_weight_grad_r3s1_kernel() {
  return depthwise_variant<conv_depthwise_bf16_4x4_weight_grad_r3s1>();
}

struct conv_depthwise_f16_4x4_forward_r3s1
    : Strips<f16, Pass::forward, /*taps=*/3, /*stride=*/1, /*channels=*/4, /*cells=*/4,
             /*warps an SM=*/12> {};

const Kernel& conv_depthwise_f16_4x4_forward_r3s1_kernel() {
  return depthwise_variant<conv_depthwise_f16_4x4_forward_r3s1>();
}

struct conv_depthwise_f16_4x4_weight_grad_r3s1
    : Strips<f16, Pass::weight_grad, /*taps=*/3, /*stride=*/1, /*channels=*/4, /*cells=*/4,
             /*warps an SM=*/12> {};

const Kernel& conv_depthwise_f16_4x4_weight_grad_r3s1_kernel() {
  return depthwise_variant<conv_depthwise_f16_4x4_weight_grad_r3s1>();
}

struct conv_depthwise_f32_2x4_forward_r3s1
    : Strips<f32, Pass::forward, /*taps=*/3, /*stride=*/1, /*channels=*/2, /*cells=*/4,
             /*warps an SM=*/16> {};

const Kernel& conv_depthwise_f32_2x4_forward_r3s1_kernel() {
  return depthwise_variant<conv_depthwise_f32_2x4_forward_r3s1>();
}

struct conv_depthwise_f32_2x4_weight_grad_r3s1
    : Strips<f32, Pass::weight_grad, /*taps=*/3, /*stride=*/1, /*channels=*/2, /*cells=*/4,
             /*warps an SM=*/16> {};

const Kernel& conv_depthwise_f32_2x4_weight_grad_r3s1_kernel() {
  return depthwise_variant<conv_depthwise_f32_2x4_weight_grad_r3s1>();
}

}  // namespace cudakern::conv
