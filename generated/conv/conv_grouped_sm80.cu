// Generated from templates/conv/grouped.cu.j2 by `python -m codegen`. Do not edit.
#include "conv/grouped.cuh"

namespace cudakern::conv {

const Kernel& conv_grouped_sm80_bf16_64x8_kernel() {
  return grouped_variant<bf16, /*group width=*/8, /*shared bytes=*/73792>();
}

const Kernel& conv_grouped_sm80_bf16_64x16_kernel() {
  return grouped_variant<bf16, /*group width=*/16, /*shared bytes=*/73792>();
}

const Kernel& conv_grouped_sm80_bf16_64x32_kernel() {
  return grouped_variant<bf16, /*group width=*/32, /*shared bytes=*/73792>();
}

const Kernel& conv_grouped_sm80_f16_64x8_kernel() {
  return grouped_variant<f16, /*group width=*/8, /*shared bytes=*/73792>();
}

const Kernel& conv_grouped_sm80_f16_64x16_kernel() {
  return grouped_variant<f16, /*group width=*/16, /*shared bytes=*/73792>();
}

const Kernel& conv_grouped_sm80_f16_64x32_kernel() {
  return grouped_variant<f16, /*group width=*/32, /*shared bytes=*/73792>();
}

}  // namespace cudakern::conv
