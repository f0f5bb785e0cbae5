// Generated from templates/conv/depthwise.cu.j2 by `python -m codegen`. Do not edit.
#include "conv/depthwise.cuh"

namespace cudakern::conv {

struct conv_depthwise_bf16_2x7_forward_r5s1
    : Strips<bf16, Pass::forward, /*taps=*/5, /*stride=*/1, /*channels=*/2, /*cells=*/7,
             /*warps an SM=*/8> {};

const Kernel& conv_depthwise_bf16_2x7_forward_r5s1_kernel() {
  return depthwise_variant<conv_depthwise_bf16_2x7_forward_r5s1>();
}

struct conv_depthwise_bf16_2x7_weight_grad_r5s1
    : Strips<bf16, Pass::weight_grad, /*taps=*/5, /*stride=*/1, /*channels=*/2, /*cells=*/7,
             /*warps an SM=*/8> {};

const Kernel& conv_depthwise_bf16_2x7_weight_grad_r5s1_kernel() {
  return depthwise_variant<conv_depthwise_bf16_2x7_weight_grad_r5s1>();
}

struct conv_depthwise_f16_2x7_forward_r5s1
    : Strips<f16, Pass::forward, /*taps=*/5, /*stride=*/1, /*channels=*/2, /*cells=*/7,
             /*warps an SM=*/8> {};

const Kernel& conv_depthwise_f16_2x7_forward_r5s1_kernel() {
  return depthwise_variant<conv_depthwise_f16_2x7_forward_r5s1>();
}

struct conv_depthwise_f16_2x7_weight_grad_r5s1
    : Strips<f16, Pass::weight_grad, /*taps=*/5, /*stride=*/1, /*channels=*/2, /*cells=*/7,
             /*warps an SM=*/8> {};

const Kernel& conv_depthwise_f16_2x7_weight_grad_r5s1_kernel() {
  return depthwise_variant<conv_depthwise_f16_2x7_weight_grad_r5s1>();
}

struct conv_depthwise_f32_1x7_forward_r5s1
    : Strips<f32, Pass::forward, /*taps=*/5, /*stride=*/1, /*channels=*/1, /*cells=*/7,
             /*warps an SM=*/12> {};

const Kernel& conv_depthwise_f32_1x7_forward_r5s1_kernel() {
  return depthwise_variant<conv_depthwise_f32_1x7_forward_r5s1>();
}

struct conv_depthwise_f32_1x7_weight_grad_r5s1
    : Strips<f32, Pass::weight_grad, /*taps=*/5, /*stride=*/1, /*channels=*/1, /*cells=*/7,
             /*warps an SM=*/12> {};

const Kernel& conv_depthwise_f32_1x7_weight_grad_r5s1_kernel() {
  return depthwise_variant<conv_depthwise_f32_1x7_weight_grad_r5s1>();
}

}  // namespace cudakern::conv
