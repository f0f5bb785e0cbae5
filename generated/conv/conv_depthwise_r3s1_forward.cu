// Generated from templates/conv/depthwise.cu.j2 by `python -m codegen`. Do not edit.
#include "conv/depthwise.cuh"

namespace cudakern::conv {

struct conv_depthwise_bf16_2x7_forward_r3s1
    : Strips<bf16, Pass::forward, /*taps=*/3, /*stride=*/1, /*channels=*/2, /*cells=*/7,
             /*blocks an SM=*/2> {};

const Kernel& conv_depthwise_bf16_2x7_forward_r3s1_kernel() {
  return depthwise_variant<conv_depthwise_bf16_2x7_forward_r3s1>();
}

struct conv_depthwise_bf16_2x4_forward_r3s1
    : Strips<bf16, Pass::forward, /*taps=*/3, /*stride=*/1, /*channels=*/2, /*cells=*/4,
             /*blocks an SM=*/2> {};

const Kernel& conv_depthwise_bf16_2x4_forward_r3s1_kernel() {
  return depthwise_variant<conv_depthwise_bf16_2x4_forward_r3s1>();
}

struct conv_depthwise_bf16_4x2_forward_r3s1
    : Strips<bf16, Pass::forward, /*taps=*/3, /*stride=*/1, /*channels=*/4, /*cells=*/2,
             /*blocks an SM=*/2> {};

const Kernel& conv_depthwise_bf16_4x2_forward_r3s1_kernel() {
  return depthwise_variant<conv_depthwise_bf16_4x2_forward_r3s1>();
}

struct conv_depthwise_bf16_4x7_forward_r3s1
    : Strips<bf16, Pass::forward, /*taps=*/3, /*stride=*/1, /*channels=*/4, /*cells=*/7,
             /*blocks an SM=*/1> {};

const Kernel& conv_depthwise_bf16_4x7_forward_r3s1_kernel() {
  return depthwise_variant<conv_depthwise_bf16_4x7_forward_r3s1>();
}

}  // namespace cudakern::conv
