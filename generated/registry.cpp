// Generated from templates/registry.cpp.j2 by `python -m codegen`. Do not edit.
#include "core/registry.hpp"

// The symbols are weak, so a build may leave out any file and its rows read as not built.
namespace cudakern::activation_grad {
[[gnu::weak]] Traits traits(const Problem&);
[[gnu::weak]] const Kernel& activation_grad_pointwise_kernel();
}  // namespace cudakern::activation_grad

namespace cudakern::attention {
[[gnu::weak]] Traits traits(const Problem&);
[[gnu::weak]] const Kernel& attention_plain_kernel();
[[gnu::weak]] const Kernel& attention_wgmma_sm90_bf16_128x64x16_r4_s4_kernel();
[[gnu::weak]] const Kernel& attention_wgmma_sm90_bf16_128x64x32_r4_s3_kernel();
[[gnu::weak]] const Kernel& attention_wgmma_sm90_bf16_128x64x64_r2_s3_kernel();
[[gnu::weak]] const Kernel& attention_wgmma_sm90_f16_128x64x16_r4_s4_kernel();
[[gnu::weak]] const Kernel& attention_wgmma_sm90_f16_128x64x32_r4_s3_kernel();
[[gnu::weak]] const Kernel& attention_wgmma_sm90_f16_128x64x64_r2_s3_kernel();
[[gnu::weak]] const Kernel& attention_wgmma_sm90_tf32_128x64x32_r2_s3_kernel();
[[gnu::weak]] const Kernel& attention_mma_sm80_bf16_128x32x32_r2_s2_kernel();
[[gnu::weak]] const Kernel& attention_mma_sm80_bf16_64x32x64_r2_s2_kernel();
[[gnu::weak]] const Kernel& attention_mma_sm80_f16_128x32x32_r2_s2_kernel();
[[gnu::weak]] const Kernel& attention_mma_sm80_f16_64x32x64_r2_s2_kernel();
[[gnu::weak]] const Kernel& attention_mma_sm80_tf32_128x32x32_r2_s2_kernel();
[[gnu::weak]] const Kernel& attention_mma_sm80_tf32_64x32x64_r2_s2_kernel();
[[gnu::weak]] const Kernel& attention_mma_sm80_tf32x3_64x32x32_r2_s2_kernel();
[[gnu::weak]] const Kernel& attention_mma_sm80_tf32_64x32x64_r1_s2_kernel();
[[gnu::weak]] const Kernel& attention_mma_sm80_tf32x3_64x32x32_r1_s2_kernel();
[[gnu::weak]] const Kernel& attention_mma_sm80_tf32x3_64x32x64_r1_s2_kernel();
}  // namespace cudakern::attention

namespace cudakern::attention_grad {
[[gnu::weak]] Traits traits(const Problem&);
[[gnu::weak]] const Kernel& attention_grad_plain_kernel();
[[gnu::weak]] const Kernel& attention_grad_wgmma_sm90_bf16_64x64x32_r3_s5_kernel();
[[gnu::weak]] const Kernel& attention_grad_wgmma_sm90_bf16_128x64x64_r1_s4_kernel();
[[gnu::weak]] const Kernel& attention_grad_mma_sm80_bf16_128x32x32_r2_s3_kernel();
[[gnu::weak]] const Kernel& attention_grad_mma_sm80_bf16_128x32x64_r1_s3_kernel();
[[gnu::weak]] const Kernel& attention_grad_wgmma_sm90_f16_64x64x32_r3_s5_kernel();
[[gnu::weak]] const Kernel& attention_grad_wgmma_sm90_f16_128x64x64_r1_s4_kernel();
[[gnu::weak]] const Kernel& attention_grad_mma_sm80_f16_128x32x32_r2_s3_kernel();
[[gnu::weak]] const Kernel& attention_grad_mma_sm80_f16_128x32x64_r1_s3_kernel();
[[gnu::weak]] const Kernel& attention_grad_wgmma_sm90_bf16_64x64x32_r3_s4_kernel();
[[gnu::weak]] const Kernel& attention_grad_mma_sm80_tf32_128x32x32_r1_s3_kernel();
[[gnu::weak]] const Kernel& attention_grad_mma_sm80_tf32_128x32x64_r1_s3_kernel();
[[gnu::weak]] const Kernel& attention_grad_mma_sm80_tf32x3_128x32x32_r1_s3_kernel();
[[gnu::weak]] const Kernel& attention_grad_mma_sm80_tf32x3_128x32x64_r1_s3_kernel();
}  // namespace cudakern::attention_grad

namespace cudakern::batch_norm {
[[gnu::weak]] Traits traits(const Problem&);
[[gnu::weak]] const Kernel& batch_norm_sweep_kernel();
[[gnu::weak]] const Kernel& batch_norm_cluster_sm90_kernel();
}  // namespace cudakern::batch_norm

namespace cudakern::conv {
[[gnu::weak]] Traits traits(const Problem&);
[[gnu::weak]] const Kernel& conv_direct_kernel();
[[gnu::weak]] const Kernel& conv_tile_kernel();
[[gnu::weak]] const Kernel& conv_matmul_kernel();
[[gnu::weak]] const Kernel& conv_wgmma_sm90_bf16_128x128_pingpong_kernel();
[[gnu::weak]] const Kernel& conv_wgmma_sm90_bf16_128x160_pingpong_kernel();
[[gnu::weak]] const Kernel& conv_wgmma_sm90_bf16_128x192_coop_kernel();
[[gnu::weak]] const Kernel& conv_wgmma_sm90_bf16_128x256_coop_kernel();
[[gnu::weak]] const Kernel& conv_wgmma_sm90_bf16_64x256_pingpong_kernel();
[[gnu::weak]] const Kernel& conv_wgmma_sm90_bf16_64x128_pingpong_kernel();
[[gnu::weak]] const Kernel& conv_wgmma_sm90_bf16_64x64_pingpong_kernel();
[[gnu::weak]] const Kernel& conv_wgrad_sm90_bf16_128x128_coop_kernel();
[[gnu::weak]] const Kernel& conv_wgrad_sm90_bf16_128x192_coop_kernel();
[[gnu::weak]] const Kernel& conv_wgrad_sm90_bf16_128x256_coop_kernel();
[[gnu::weak]] const Kernel& conv_wgrad_sm90_bf16_64x192_solo_kernel();
[[gnu::weak]] const Kernel& conv_wgrad_sm90_bf16_64x64_solo_kernel();
[[gnu::weak]] const Kernel& conv_wgmma_sm90_f16_128x128_pingpong_kernel();
[[gnu::weak]] const Kernel& conv_wgmma_sm90_f16_128x160_pingpong_kernel();
[[gnu::weak]] const Kernel& conv_wgmma_sm90_f16_128x192_coop_kernel();
[[gnu::weak]] const Kernel& conv_wgmma_sm90_f16_128x256_coop_kernel();
[[gnu::weak]] const Kernel& conv_wgmma_sm90_f16_64x256_pingpong_kernel();
[[gnu::weak]] const Kernel& conv_wgmma_sm90_f16_64x128_pingpong_kernel();
[[gnu::weak]] const Kernel& conv_wgmma_sm90_f16_64x64_pingpong_kernel();
[[gnu::weak]] const Kernel& conv_wgrad_sm90_f16_128x128_coop_kernel();
[[gnu::weak]] const Kernel& conv_wgrad_sm90_f16_128x192_coop_kernel();
[[gnu::weak]] const Kernel& conv_wgrad_sm90_f16_128x256_coop_kernel();
[[gnu::weak]] const Kernel& conv_wgrad_sm90_f16_64x192_solo_kernel();
[[gnu::weak]] const Kernel& conv_wgrad_sm90_f16_64x64_solo_kernel();
[[gnu::weak]] const Kernel& conv_wgmma_sm90_tf32_128x128_pingpong_kernel();
[[gnu::weak]] const Kernel& conv_wgmma_sm90_tf32_128x256_coop_kernel();
[[gnu::weak]] const Kernel& conv_wgmma_sm90_tf32_64x128_pingpong_kernel();
[[gnu::weak]] const Kernel& conv_wgmma_sm90_tf32_64x64_pingpong_kernel();
[[gnu::weak]] const Kernel& conv_depthwise_bf16_4x4_forward_r3s1_kernel();
[[gnu::weak]] const Kernel& conv_depthwise_bf16_4x2_forward_r3s2_kernel();
[[gnu::weak]] const Kernel& conv_depthwise_bf16_2x7_forward_r5s1_kernel();
[[gnu::weak]] const Kernel& conv_depthwise_bf16_2x4_forward_r5s2_kernel();
[[gnu::weak]] const Kernel& conv_depthwise_bf16_4x4_weight_grad_r3s1_kernel();
[[gnu::weak]] const Kernel& conv_depthwise_bf16_4x2_weight_grad_r3s2_kernel();
[[gnu::weak]] const Kernel& conv_depthwise_bf16_2x7_weight_grad_r5s1_kernel();
[[gnu::weak]] const Kernel& conv_depthwise_bf16_2x4_weight_grad_r5s2_kernel();
[[gnu::weak]] const Kernel& conv_depthwise_bf16_2x2_transposed_r3s2_kernel();
[[gnu::weak]] const Kernel& conv_depthwise_bf16_2x2_transposed_r5s2_kernel();
[[gnu::weak]] const Kernel& conv_depthwise_bf16_2x4_forward_r7s1_kernel();
[[gnu::weak]] const Kernel& conv_depthwise_bf16_1x7_weight_grad_r7s1_kernel();
[[gnu::weak]] const Kernel& conv_depthwise_f16_4x4_forward_r3s1_kernel();
[[gnu::weak]] const Kernel& conv_depthwise_f16_4x2_forward_r3s2_kernel();
[[gnu::weak]] const Kernel& conv_depthwise_f16_2x7_forward_r5s1_kernel();
[[gnu::weak]] const Kernel& conv_depthwise_f16_2x4_forward_r5s2_kernel();
[[gnu::weak]] const Kernel& conv_depthwise_f16_4x4_weight_grad_r3s1_kernel();
[[gnu::weak]] const Kernel& conv_depthwise_f16_4x2_weight_grad_r3s2_kernel();
[[gnu::weak]] const Kernel& conv_depthwise_f16_2x7_weight_grad_r5s1_kernel();
[[gnu::weak]] const Kernel& conv_depthwise_f16_2x4_weight_grad_r5s2_kernel();
[[gnu::weak]] const Kernel& conv_depthwise_f16_2x2_transposed_r3s2_kernel();
[[gnu::weak]] const Kernel& conv_depthwise_f16_2x2_transposed_r5s2_kernel();
[[gnu::weak]] const Kernel& conv_depthwise_f16_2x4_forward_r7s1_kernel();
[[gnu::weak]] const Kernel& conv_depthwise_f16_1x7_weight_grad_r7s1_kernel();
[[gnu::weak]] const Kernel& conv_depthwise_f32_2x4_forward_r3s1_kernel();
[[gnu::weak]] const Kernel& conv_depthwise_f32_2x2_forward_r3s2_kernel();
[[gnu::weak]] const Kernel& conv_depthwise_f32_1x7_forward_r5s1_kernel();
[[gnu::weak]] const Kernel& conv_depthwise_f32_1x4_forward_r5s2_kernel();
[[gnu::weak]] const Kernel& conv_depthwise_f32_2x4_weight_grad_r3s1_kernel();
[[gnu::weak]] const Kernel& conv_depthwise_f32_2x2_weight_grad_r3s2_kernel();
[[gnu::weak]] const Kernel& conv_depthwise_f32_1x7_weight_grad_r5s1_kernel();
[[gnu::weak]] const Kernel& conv_depthwise_f32_1x4_weight_grad_r5s2_kernel();
[[gnu::weak]] const Kernel& conv_depthwise_f32_2x2_transposed_r3s2_kernel();
[[gnu::weak]] const Kernel& conv_depthwise_f32_2x2_transposed_r5s2_kernel();
[[gnu::weak]] const Kernel& conv_depthwise_f32_1x4_forward_r7s1_kernel();
[[gnu::weak]] const Kernel& conv_depthwise_f32_1x7_weight_grad_r7s1_kernel();
[[gnu::weak]] const Kernel& conv_grouped_sm80_bf16_64x8_kernel();
[[gnu::weak]] const Kernel& conv_grouped_sm80_bf16_64x16_kernel();
[[gnu::weak]] const Kernel& conv_grouped_sm80_bf16_64x32_kernel();
[[gnu::weak]] const Kernel& conv_grouped_sm80_f16_64x8_kernel();
[[gnu::weak]] const Kernel& conv_grouped_sm80_f16_64x16_kernel();
[[gnu::weak]] const Kernel& conv_grouped_sm80_f16_64x32_kernel();
[[gnu::weak]] const Kernel& conv_mma_sm80_bf16_128x128x32_w2x2_s3_kernel();
[[gnu::weak]] const Kernel& conv_mma_sm80_bf16_128x128x64_w2x2_s3_kernel();
[[gnu::weak]] const Kernel& conv_mma_sm80_bf16_256x64x32_w4x1_s4_kernel();
[[gnu::weak]] const Kernel& conv_mma_sm80_bf16_128x64x64_w2x2_s3_kernel();
[[gnu::weak]] const Kernel& conv_mma_sm80_bf16_64x64x64_w2x2_s3_kernel();
[[gnu::weak]] const Kernel& conv_wgrad_sm80_bf16_128x128x32_w2x2_s3_kernel();
[[gnu::weak]] const Kernel& conv_wgrad_sm80_bf16_128x128x64_w2x2_s3_kernel();
[[gnu::weak]] const Kernel& conv_wgrad_sm80_bf16_64x64x64_w2x2_s3_kernel();
[[gnu::weak]] const Kernel& conv_mma_sm80_f16_128x128x32_w2x2_s3_kernel();
[[gnu::weak]] const Kernel& conv_mma_sm80_f16_128x128x64_w2x2_s3_kernel();
[[gnu::weak]] const Kernel& conv_mma_sm80_f16_256x64x32_w4x1_s4_kernel();
[[gnu::weak]] const Kernel& conv_mma_sm80_f16_128x64x64_w2x2_s3_kernel();
[[gnu::weak]] const Kernel& conv_mma_sm80_f16_64x64x64_w2x2_s3_kernel();
[[gnu::weak]] const Kernel& conv_wgrad_sm80_f16_128x128x32_w2x2_s3_kernel();
[[gnu::weak]] const Kernel& conv_wgrad_sm80_f16_128x128x64_w2x2_s3_kernel();
[[gnu::weak]] const Kernel& conv_wgrad_sm80_f16_64x64x64_w2x2_s3_kernel();
[[gnu::weak]] const Kernel& conv_mma_sm80_tf32_128x128x16_w2x2_s3_kernel();
[[gnu::weak]] const Kernel& conv_mma_sm80_tf32_128x64x16_w2x2_s4_kernel();
[[gnu::weak]] const Kernel& conv_wgrad_sm80_tf32_128x128x32_w2x2_s3_kernel();
[[gnu::weak]] const Kernel& conv_wgrad_sm80_tf32_128x64x32_w2x2_s3_kernel();
[[gnu::weak]] const Kernel& conv_wgrad_sm80_tf32_64x64x32_w2x2_s3_kernel();
[[gnu::weak]] const Kernel& conv_stencil_bf16_128x4x1x7_forward_kernel();
[[gnu::weak]] const Kernel& conv_stencil_bf16_128x1x4x7_forward_kernel();
[[gnu::weak]] const Kernel& conv_stencil_bf16_256x1x1x14_forward_kernel();
[[gnu::weak]] const Kernel& conv_stencil_bf16_256x1x1x7_forward_kernel();
[[gnu::weak]] const Kernel& conv_stencil_bf16_128x4x1x7_weight_grad_kernel();
[[gnu::weak]] const Kernel& conv_stencil_bf16_128x1x4x7_weight_grad_kernel();
[[gnu::weak]] const Kernel& conv_stencil_bf16_256x1x1x14_weight_grad_kernel();
[[gnu::weak]] const Kernel& conv_stencil_bf16_256x1x1x7_weight_grad_kernel();
[[gnu::weak]] const Kernel& conv_stencil_f16_128x4x1x7_forward_kernel();
[[gnu::weak]] const Kernel& conv_stencil_f16_128x1x4x7_forward_kernel();
[[gnu::weak]] const Kernel& conv_stencil_f16_256x1x1x14_forward_kernel();
[[gnu::weak]] const Kernel& conv_stencil_f16_256x1x1x7_forward_kernel();
[[gnu::weak]] const Kernel& conv_stencil_f16_128x4x1x7_weight_grad_kernel();
[[gnu::weak]] const Kernel& conv_stencil_f16_128x1x4x7_weight_grad_kernel();
[[gnu::weak]] const Kernel& conv_stencil_f16_256x1x1x14_weight_grad_kernel();
[[gnu::weak]] const Kernel& conv_stencil_f16_256x1x1x7_weight_grad_kernel();
[[gnu::weak]] const Kernel& conv_stencil_f32_128x4x1x7_forward_kernel();
[[gnu::weak]] const Kernel& conv_stencil_f32_128x1x4x7_forward_kernel();
[[gnu::weak]] const Kernel& conv_stencil_f32_256x1x1x15_forward_kernel();
[[gnu::weak]] const Kernel& conv_stencil_f32_256x1x1x7_forward_kernel();
[[gnu::weak]] const Kernel& conv_stencil_f32_128x4x1x7_weight_grad_kernel();
[[gnu::weak]] const Kernel& conv_stencil_f32_128x1x4x7_weight_grad_kernel();
[[gnu::weak]] const Kernel& conv_stencil_f32_256x1x1x15_weight_grad_kernel();
[[gnu::weak]] const Kernel& conv_stencil_f32_256x1x1x7_weight_grad_kernel();
}  // namespace cudakern::conv

namespace cudakern::matmul {
[[gnu::weak]] Traits traits(const Problem&);
[[gnu::weak]] const Kernel& matmul_naive_kernel();
[[gnu::weak]] const Kernel& matmul_tile_kernel();
[[gnu::weak]] const Kernel& matmul_wgmma_sm90_bf16_128x192x64_pingpong_s5_kernel();
[[gnu::weak]] const Kernel& matmul_wgmma_sm90_bf16_128x160x64_pingpong_s5_kernel();
[[gnu::weak]] const Kernel& matmul_wgmma_sm90_bf16_128x128x64_pingpong_s6_kernel();
[[gnu::weak]] const Kernel& matmul_wgmma_sm90_bf16_128x256x64_coop_s4_kernel();
[[gnu::weak]] const Kernel& matmul_wgmma_sm90_bf16_128x224x64_coop_s4_kernel();
[[gnu::weak]] const Kernel& matmul_wgmma_sm90_bf16_128x208x64_coop_s5_kernel();
[[gnu::weak]] const Kernel& matmul_wgmma_sm90_bf16_128x96x64_pingpong_s7_kernel();
[[gnu::weak]] const Kernel& matmul_wgmma_sm90_bf16_64x256x64_pingpong_s5_kernel();
[[gnu::weak]] const Kernel& matmul_wgmma_sm90_bf16_64x224x64_pingpong_s5_kernel();
[[gnu::weak]] const Kernel& matmul_wgmma_sm90_bf16_64x192x64_pingpong_s6_kernel();
[[gnu::weak]] const Kernel& matmul_wgmma_sm90_bf16_64x160x64_pingpong_s7_kernel();
[[gnu::weak]] const Kernel& matmul_wgmma_sm90_bf16_64x128x64_pingpong_s8_kernel();
[[gnu::weak]] const Kernel& matmul_wgmma_sm90_bf16_64x64x128_pingpong_s6_kernel();
[[gnu::weak]] const Kernel& matmul_wgmma_sm90_bf16_64x96x128_solo_s5_kernel();
[[gnu::weak]] const Kernel& matmul_wgmma_sm90_bf16_64x32x128_solo_s9_kernel();
[[gnu::weak]] const Kernel& matmul_wgmma_sm90_bf16_64x16x128_solo_s5_kernel();
[[gnu::weak]] const Kernel& matmul_wgmma_sm90_bf16_64x16x256_solo_s5_kernel();
[[gnu::weak]] const Kernel& matmul_rounding_sm90_bf16_64x16x64_solo_s10_kernel();
[[gnu::weak]] const Kernel& matmul_rounding_sm90_bf16_64x64x64_solo_s8_kernel();
[[gnu::weak]] const Kernel& matmul_rounding_sm90_bf16_128x128x64_coop_s4_kernel();
[[gnu::weak]] const Kernel& matmul_grouped_sm90_bf16_128x192x64_pingpong_s5_kernel();
[[gnu::weak]] const Kernel& matmul_grouped_sm90_bf16_128x128x64_pingpong_s6_kernel();
[[gnu::weak]] const Kernel& matmul_grouped_sm90_bf16_64x256x64_pingpong_s5_kernel();
[[gnu::weak]] const Kernel& matmul_grouped_sm90_bf16_64x128x64_pingpong_s8_kernel();
[[gnu::weak]] const Kernel& matmul_wgmma_sm90_f16_128x192x64_pingpong_s5_kernel();
[[gnu::weak]] const Kernel& matmul_wgmma_sm90_f16_128x160x64_pingpong_s5_kernel();
[[gnu::weak]] const Kernel& matmul_wgmma_sm90_f16_128x128x64_pingpong_s6_kernel();
[[gnu::weak]] const Kernel& matmul_wgmma_sm90_f16_128x256x64_coop_s4_kernel();
[[gnu::weak]] const Kernel& matmul_wgmma_sm90_f16_128x224x64_coop_s4_kernel();
[[gnu::weak]] const Kernel& matmul_wgmma_sm90_f16_128x208x64_coop_s5_kernel();
[[gnu::weak]] const Kernel& matmul_wgmma_sm90_f16_128x96x64_pingpong_s7_kernel();
[[gnu::weak]] const Kernel& matmul_wgmma_sm90_f16_64x256x64_pingpong_s5_kernel();
[[gnu::weak]] const Kernel& matmul_wgmma_sm90_f16_64x224x64_pingpong_s5_kernel();
[[gnu::weak]] const Kernel& matmul_wgmma_sm90_f16_64x192x64_pingpong_s6_kernel();
[[gnu::weak]] const Kernel& matmul_wgmma_sm90_f16_64x160x64_pingpong_s7_kernel();
[[gnu::weak]] const Kernel& matmul_wgmma_sm90_f16_64x128x64_pingpong_s8_kernel();
[[gnu::weak]] const Kernel& matmul_wgmma_sm90_f16_64x64x128_pingpong_s6_kernel();
[[gnu::weak]] const Kernel& matmul_wgmma_sm90_f16_64x96x128_solo_s5_kernel();
[[gnu::weak]] const Kernel& matmul_wgmma_sm90_f16_64x32x128_solo_s9_kernel();
[[gnu::weak]] const Kernel& matmul_wgmma_sm90_f16_64x16x128_solo_s5_kernel();
[[gnu::weak]] const Kernel& matmul_wgmma_sm90_f16_64x16x256_solo_s5_kernel();
[[gnu::weak]] const Kernel& matmul_rounding_sm90_f16_64x16x64_solo_s10_kernel();
[[gnu::weak]] const Kernel& matmul_rounding_sm90_f16_64x64x64_solo_s8_kernel();
[[gnu::weak]] const Kernel& matmul_rounding_sm90_f16_128x128x64_coop_s4_kernel();
[[gnu::weak]] const Kernel& matmul_grouped_sm90_f16_128x192x64_pingpong_s5_kernel();
[[gnu::weak]] const Kernel& matmul_grouped_sm90_f16_128x128x64_pingpong_s6_kernel();
[[gnu::weak]] const Kernel& matmul_grouped_sm90_f16_64x256x64_pingpong_s5_kernel();
[[gnu::weak]] const Kernel& matmul_grouped_sm90_f16_64x128x64_pingpong_s8_kernel();
[[gnu::weak]] const Kernel& matmul_wgmma_sm90_i8_128x256x128_coop_s4_kernel();
[[gnu::weak]] const Kernel& matmul_wgmma_sm90_i8_128x128x128_pingpong_s6_kernel();
[[gnu::weak]] const Kernel& matmul_wgmma_sm90_i8_64x128x128_pingpong_s8_kernel();
[[gnu::weak]] const Kernel& matmul_wgmma_sm90_fp8fast_128x256x128_coop_s4_kernel();
[[gnu::weak]] const Kernel& matmul_wgmma_sm90_fp8fast_128x128x128_pingpong_s6_kernel();
[[gnu::weak]] const Kernel& matmul_wgmma_sm90_fp8fast_64x128x128_pingpong_s8_kernel();
[[gnu::weak]] const Kernel& matmul_wgmma_sm90_tf32_128x256x32_coop_s4_kernel();
[[gnu::weak]] const Kernel& matmul_wgmma_sm90_tf32_128x128x32_pingpong_s6_kernel();
[[gnu::weak]] const Kernel& matmul_wgmma_sm90_tf32_64x128x32_pingpong_s8_kernel();
[[gnu::weak]] const Kernel& matmul_wgmma_sm90_i8_128x192x128_pingpong_s5_kernel();
[[gnu::weak]] const Kernel& matmul_wgmma_sm90_fp8fast_128x192x128_pingpong_s5_kernel();
[[gnu::weak]] const Kernel& matmul_wgmma_sm90_tf32_64x256x32_pingpong_s5_kernel();
[[gnu::weak]] const Kernel& matmul_wgmma_sm90_fp8_256x128x128_coop_s4_kernel();
[[gnu::weak]] const Kernel& matmul_wgmma_sm90_fp8_128x128x128_coop_s6_kernel();
[[gnu::weak]] const Kernel& matmul_wgmma_sm90_fp8_128x64x128_coop_s8_kernel();
[[gnu::weak]] const Kernel& matmul_wgmma_sm90_tf32x3_128x128x32_coop_s4_kernel();
[[gnu::weak]] const Kernel& matmul_wgmma_sm90_tf32x3_128x96x32_coop_s5_kernel();
[[gnu::weak]] const Kernel& matmul_wgmma_sm90_tf32x3_128x64x32_coop_s6_kernel();
[[gnu::weak]] const Kernel& matmul_wgmma_sm90_tf32x3_128x32x32_coop_s9_kernel();
[[gnu::weak]] const Kernel& matmul_wgmma_sm90_i8_64x64x128_solo_s12_kernel();
[[gnu::weak]] const Kernel& matmul_wgmma_sm90_i8_64x16x128_solo_s10_kernel();
[[gnu::weak]] const Kernel& matmul_wgmma_sm90_fp8_64x64x128_solo_s12_kernel();
[[gnu::weak]] const Kernel& matmul_wgmma_sm90_fp8_64x16x128_solo_s10_kernel();
[[gnu::weak]] const Kernel& matmul_wgmma_sm90_tf32_64x64x32_solo_s12_kernel();
[[gnu::weak]] const Kernel& matmul_wgmma_sm90_tf32_64x16x32_solo_s10_kernel();
[[gnu::weak]] const Kernel& matmul_wgmma_sm90_i8_64x32x128_solo_s16_kernel();
[[gnu::weak]] const Kernel& matmul_wgmma_sm90_fp8_64x32x128_solo_s16_kernel();
[[gnu::weak]] const Kernel& matmul_wgmma_sm90_tf32x3_128x16x32_coop_s10_kernel();
[[gnu::weak]] const Kernel& matmul_mma_sm80_bf16_128x256x32_w2x4_s4_kernel();
[[gnu::weak]] const Kernel& matmul_mma_sm80_bf16_128x128x64_w2x2_s3_kernel();
[[gnu::weak]] const Kernel& matmul_mma_sm80_bf16_128x128x32_w2x2_s3_kernel();
[[gnu::weak]] const Kernel& matmul_mma_sm80_bf16_64x64x64_w2x2_s3_kernel();
[[gnu::weak]] const Kernel& matmul_mma_sm80_bf16_16x64x64_w1x4_s4_kernel();
[[gnu::weak]] const Kernel& matmul_mma_sm80_f16_128x256x32_w2x4_s4_kernel();
[[gnu::weak]] const Kernel& matmul_mma_sm80_f16_128x128x64_w2x2_s3_kernel();
[[gnu::weak]] const Kernel& matmul_mma_sm80_f16_128x128x32_w2x2_s3_kernel();
[[gnu::weak]] const Kernel& matmul_mma_sm80_f16_64x64x64_w2x2_s3_kernel();
[[gnu::weak]] const Kernel& matmul_mma_sm80_f16_16x64x64_w1x4_s4_kernel();
[[gnu::weak]] const Kernel& matmul_mma_sm80_i8_128x128x64_w2x2_s3_kernel();
[[gnu::weak]] const Kernel& matmul_mma_sm80_i8_32x64x128_w1x4_s4_kernel();
[[gnu::weak]] const Kernel& matmul_mma_sm80_fp8_128x64x64_w2x2_s3_kernel();
[[gnu::weak]] const Kernel& matmul_mma_sm80_fp8_32x64x128_w1x4_s4_kernel();
[[gnu::weak]] const Kernel& matmul_mma_sm80_tf32_128x128x16_w2x2_s3_kernel();
[[gnu::weak]] const Kernel& matmul_mma_sm80_tf32_32x64x32_w1x4_s4_kernel();
}  // namespace cudakern::matmul

namespace cudakern::max_pool {
[[gnu::weak]] Traits traits(const Problem&);
[[gnu::weak]] const Kernel& max_pool_window_kernel();
}  // namespace cudakern::max_pool

namespace cudakern::msa {
[[gnu::weak]] Traits traits(const Problem&);
[[gnu::weak]] const Kernel& msa_composed_kernel();
}  // namespace cudakern::msa

namespace cudakern::pairwise_grad {
[[gnu::weak]] Traits traits(const Problem&);
[[gnu::weak]] const Kernel& pairwise_grad_composed_kernel();
[[gnu::weak]] const Kernel& pairwise_grad_simt_kernel();
[[gnu::weak]] const Kernel& pairwise_grad_wgmma_sm90_bf16_64x128_w3_s10_kernel();
[[gnu::weak]] const Kernel& pairwise_grad_wgmma_sm90_f16_64x128_w2_s10_kernel();
[[gnu::weak]] const Kernel& pairwise_grad_wgmma_sm90_bf16_64x256_w2_s5_kernel();
[[gnu::weak]] const Kernel& pairwise_grad_mma_sm80_bf16_64x128_w2_s4_kernel();
[[gnu::weak]] const Kernel& pairwise_grad_wgmma_sm90_f16_64x256_w2_s5_kernel();
[[gnu::weak]] const Kernel& pairwise_grad_mma_sm80_f16_64x128_w2_s4_kernel();
}  // namespace cudakern::pairwise_grad

namespace cudakern::pointwise {
[[gnu::weak]] Traits traits(const Problem&);
[[gnu::weak]] const Kernel& pointwise_map_bf16_kernel();
[[gnu::weak]] const Kernel& pointwise_mix_bf16_kernel();
[[gnu::weak]] const Kernel& pointwise_map_f16_kernel();
[[gnu::weak]] const Kernel& pointwise_mix_f16_kernel();
[[gnu::weak]] const Kernel& pointwise_map_f32_kernel();
[[gnu::weak]] const Kernel& pointwise_mix_f32_kernel();
[[gnu::weak]] const Kernel& pointwise_map_f64_kernel();
[[gnu::weak]] const Kernel& pointwise_mix_f64_kernel();
[[gnu::weak]] const Kernel& pointwise_map_i8_kernel();
[[gnu::weak]] const Kernel& pointwise_map_i16_kernel();
[[gnu::weak]] const Kernel& pointwise_map_i32_kernel();
[[gnu::weak]] const Kernel& pointwise_map_i64_kernel();
[[gnu::weak]] const Kernel& pointwise_map_u8_kernel();
[[gnu::weak]] const Kernel& pointwise_map_boolean_kernel();
[[gnu::weak]] const Kernel& pointwise_compiled_kernel();
}  // namespace cudakern::pointwise

namespace cudakern::projection {
[[gnu::weak]] Traits traits(const Problem&);
[[gnu::weak]] const Kernel& projection_composed_kernel();
[[gnu::weak]] const Kernel& projection_wgmma_sm90_bf16_64x64_w4_kernel();
[[gnu::weak]] const Kernel& projection_wgmma_sm90_bf16_64x128_w4_kernel();
[[gnu::weak]] const Kernel& projection_wgmma_sm90_bf16_64x256_w3_kernel();
[[gnu::weak]] const Kernel& projection_mma_sm80_bf16_64x128_w3_kernel();
[[gnu::weak]] const Kernel& projection_mma_sm80_bf16_64x256_w2_kernel();
[[gnu::weak]] const Kernel& projection_wgmma_sm90_f16_64x64_w4_kernel();
[[gnu::weak]] const Kernel& projection_wgmma_sm90_f16_64x128_w4_kernel();
[[gnu::weak]] const Kernel& projection_wgmma_sm90_f16_64x256_w2_kernel();
[[gnu::weak]] const Kernel& projection_mma_sm80_f16_64x128_w3_kernel();
[[gnu::weak]] const Kernel& projection_mma_sm80_f16_64x256_w2_kernel();
[[gnu::weak]] const Kernel& projection_wgmma_sm90_f16x2_64x256_w4_kernel();
[[gnu::weak]] const Kernel& projection_mma_sm80_f16x2_64x256_w2_kernel();
}  // namespace cudakern::projection

namespace cudakern::quantize {
[[gnu::weak]] Traits traits(const Problem&);
[[gnu::weak]] const Kernel& quantize_held_kernel();
}  // namespace cudakern::quantize

namespace cudakern::self_attention {
[[gnu::weak]] Traits traits(const Problem&);
[[gnu::weak]] const Kernel& self_attention_composed_kernel();
}  // namespace cudakern::self_attention

namespace cudakern::transition {
[[gnu::weak]] Traits traits(const Problem&);
[[gnu::weak]] const Kernel& transition_composed_kernel();
[[gnu::weak]] const Kernel& transition_wgmma_sm90_bf16_64x64_w4_s12_kernel();
[[gnu::weak]] const Kernel& transition_wgmma_sm90_bf16_64x128_w3_s12_kernel();
[[gnu::weak]] const Kernel& transition_wgmma_sm90_bf16_64x256_w2_s5_kernel();
[[gnu::weak]] const Kernel& transition_mma_sm80_bf16_64x64_w3_s8_kernel();
[[gnu::weak]] const Kernel& transition_mma_sm80_bf16_64x128_w2_s4_kernel();
[[gnu::weak]] const Kernel& transition_mma_sm80_bf16_64x256_w2_s2_kernel();
[[gnu::weak]] const Kernel& transition_wgmma_sm90_f16_64x64_w4_s12_kernel();
[[gnu::weak]] const Kernel& transition_wgmma_sm90_f16_64x128_w3_s12_kernel();
[[gnu::weak]] const Kernel& transition_wgmma_sm90_f16_64x256_w2_s5_kernel();
[[gnu::weak]] const Kernel& transition_mma_sm80_f16_64x64_w3_s8_kernel();
[[gnu::weak]] const Kernel& transition_mma_sm80_f16_64x128_w2_s4_kernel();
[[gnu::weak]] const Kernel& transition_mma_sm80_f16_64x256_w2_s2_kernel();
[[gnu::weak]] const Kernel& transition_wgmma_sm90_f16x2_64x64_w3_s12_kernel();
[[gnu::weak]] const Kernel& transition_wgmma_sm90_f16x2_64x128_w2_s12_kernel();
[[gnu::weak]] const Kernel& transition_wgmma_sm90_f16x2_64x256_w2_s5_kernel();
[[gnu::weak]] const Kernel& transition_mma_sm80_f16x2_64x64_w2_s5_kernel();
[[gnu::weak]] const Kernel& transition_mma_sm80_f16x2_64x128_w2_s5_kernel();
[[gnu::weak]] const Kernel& transition_mma_sm80_f16x2_64x256_w1_s2_kernel();
}  // namespace cudakern::transition

namespace cudakern::trimul {
[[gnu::weak]] Traits traits(const Problem&);
[[gnu::weak]] const Kernel& trimul_plain_kernel();
[[gnu::weak]] const Kernel& trimul_wgmma_sm90_bf16_64x64x64_fused_w4x4_kernel();
[[gnu::weak]] const Kernel& trimul_wgmma_sm90_bf16_64x64x128_fused_w4x3_kernel();
[[gnu::weak]] const Kernel& trimul_wgmma_sm90_bf16_64x128x128_fused_w4x3_kernel();
[[gnu::weak]] const Kernel& trimul_wgmma_sm90_bf16_64x128x128_stored_w4x3_kernel();
[[gnu::weak]] const Kernel& trimul_wgmma_sm90_bf16_64x256x128_stored_w3x3_kernel();
[[gnu::weak]] const Kernel& trimul_wgmma_sm90_bf16_64x256x256_stored_w3x2_kernel();
[[gnu::weak]] const Kernel& trimul_wgmma_sm90_bf16_64x384x128_stored_w2x3_kernel();
[[gnu::weak]] const Kernel& trimul_wgmma_sm90_bf16_64x384x256_stored_w2x2_kernel();
[[gnu::weak]] const Kernel& trimul_wgmma_sm90_bf16_64x768x128_stored_w4x3_kernel();
[[gnu::weak]] const Kernel& trimul_wgmma_sm90_bf16_64x1024x1024_streamed_w4x3_kernel();
[[gnu::weak]] const Kernel& trimul_wgmma_sm90_f16_64x64x64_fused_w4x4_kernel();
[[gnu::weak]] const Kernel& trimul_wgmma_sm90_f16_64x64x128_fused_w4x3_kernel();
[[gnu::weak]] const Kernel& trimul_wgmma_sm90_f16_64x128x128_fused_w4x3_kernel();
[[gnu::weak]] const Kernel& trimul_wgmma_sm90_f16_64x128x128_stored_w4x3_kernel();
[[gnu::weak]] const Kernel& trimul_wgmma_sm90_f16_64x256x128_stored_w3x3_kernel();
[[gnu::weak]] const Kernel& trimul_wgmma_sm90_f16_64x256x256_stored_w3x2_kernel();
[[gnu::weak]] const Kernel& trimul_wgmma_sm90_f16_64x384x128_stored_w2x3_kernel();
[[gnu::weak]] const Kernel& trimul_wgmma_sm90_f16_64x384x256_stored_w2x2_kernel();
[[gnu::weak]] const Kernel& trimul_wgmma_sm90_f16_64x768x128_stored_w4x3_kernel();
[[gnu::weak]] const Kernel& trimul_wgmma_sm90_f16_64x1024x1024_streamed_w4x3_kernel();
[[gnu::weak]] const Kernel& trimul_wgmma_sm90_f16x2_64x768x768_streamed_w4x3_kernel();
[[gnu::weak]] const Kernel& trimul_mma_sm80_bf16_64x64x64_fused_w3x3_kernel();
[[gnu::weak]] const Kernel& trimul_mma_sm80_bf16_64x128x128_stored_w3x3_kernel();
[[gnu::weak]] const Kernel& trimul_mma_sm80_bf16_64x256x256_stored_w2x1_kernel();
[[gnu::weak]] const Kernel& trimul_mma_sm80_bf16_64x512x512_streamed_w2x2_kernel();
[[gnu::weak]] const Kernel& trimul_mma_sm80_f16_64x64x64_fused_w3x3_kernel();
[[gnu::weak]] const Kernel& trimul_mma_sm80_f16_64x128x128_stored_w3x3_kernel();
[[gnu::weak]] const Kernel& trimul_mma_sm80_f16_64x256x256_stored_w2x1_kernel();
[[gnu::weak]] const Kernel& trimul_mma_sm80_f16_64x512x512_streamed_w2x2_kernel();
[[gnu::weak]] const Kernel& trimul_mma_sm80_f16_64x128x128_fused_w3x2_kernel();
}  // namespace cudakern::trimul

namespace cudakern::trimul_grad {
[[gnu::weak]] Traits traits(const Problem&);
[[gnu::weak]] const Kernel& trimul_grad_composed_kernel();
[[gnu::weak]] const Kernel& trimul_grad_wgmma_sm90_bf16_64x64_held_kernel();
[[gnu::weak]] const Kernel& trimul_grad_wgmma_sm90_bf16_64x128_held_kernel();
[[gnu::weak]] const Kernel& trimul_grad_wgmma_sm90_bf16_64x256_sliced_kernel();
[[gnu::weak]] const Kernel& trimul_grad_wgmma_sm90_f16_64x128_w3_s8_kernel();
[[gnu::weak]] const Kernel& trimul_grad_wgmma_sm90_f16_64x256_w2_s5_kernel();
[[gnu::weak]] const Kernel& trimul_grad_mma_sm80_bf16_64x128_w2_s4_kernel();
[[gnu::weak]] const Kernel& trimul_grad_mma_sm80_f16_64x128_w2_s4_kernel();
}  // namespace cudakern::trimul_grad

const std::vector<cudakern::Family>& cudakern::families() {
  static const std::vector<Family> table = {
      {"activation_grad", activation_grad::traits},
      {"attention", attention::traits},
      {"attention_grad", attention_grad::traits},
      {"batch_norm", batch_norm::traits},
      {"conv", conv::traits},
      {"matmul", matmul::traits},
      {"max_pool", max_pool::traits},
      {"msa", msa::traits},
      {"pairwise_grad", pairwise_grad::traits},
      {"pointwise", pointwise::traits},
      {"projection", projection::traits},
      {"quantize", quantize::traits},
      {"self_attention", self_attention::traits},
      {"transition", transition::traits},
      {"trimul", trimul::traits},
      {"trimul_grad", trimul_grad::traits},
  };
  return table;
}

const std::vector<cudakern::Variant>& cudakern::variants() {
  // Constants, since the compiler is slow on so many constructors of strings.
  static const struct {
    const char *name, *op, *architecture;
    std::initializer_list<const char*> dtypes;
    std::initializer_list<int> tile;
    const char* schedule;
    int stages, shared_bytes;
    const Kernel& (*kernel)();
  } rows[] = {
      {"activation_grad_pointwise", "activation_grad", "portable", {"bfloat16", "float16", "float32", "float64"},
       {256}, "pointwise", 1, 0, activation_grad::activation_grad_pointwise_kernel},
      {"attention_plain", "attention", "portable", {"bfloat16", "float16", "float32", "float64"},
       {128}, "plain", 1, 0, attention::attention_plain_kernel},
      {"attention_wgmma_sm90_bf16_128x64x16_r4_s4", "attention", "sm90", {"bfloat16", "float32"},
       {128, 64, 16}, "persistent", 4, 228352, attention::attention_wgmma_sm90_bf16_128x64x16_r4_s4_kernel},
      {"attention_wgmma_sm90_bf16_128x64x32_r4_s3", "attention", "sm90", {"bfloat16", "float32"},
       {128, 64, 32}, "persistent", 3, 228352, attention::attention_wgmma_sm90_bf16_128x64x32_r4_s3_kernel},
      {"attention_wgmma_sm90_bf16_128x64x64_r2_s3", "attention", "sm90", {"bfloat16", "float32"},
       {128, 64, 64}, "persistent", 3, 229376, attention::attention_wgmma_sm90_bf16_128x64x64_r2_s3_kernel},
      {"attention_wgmma_sm90_f16_128x64x16_r4_s4", "attention", "sm90", {"float16", "float32"},
       {128, 64, 16}, "persistent", 4, 228352, attention::attention_wgmma_sm90_f16_128x64x16_r4_s4_kernel},
      {"attention_wgmma_sm90_f16_128x64x32_r4_s3", "attention", "sm90", {"float16", "float32"},
       {128, 64, 32}, "persistent", 3, 228352, attention::attention_wgmma_sm90_f16_128x64x32_r4_s3_kernel},
      {"attention_wgmma_sm90_f16_128x64x64_r2_s3", "attention", "sm90", {"float16", "float32"},
       {128, 64, 64}, "persistent", 3, 229376, attention::attention_wgmma_sm90_f16_128x64x64_r2_s3_kernel},
      {"attention_wgmma_sm90_tf32_128x64x32_r2_s3", "attention", "sm90", {"float32"},
       {128, 64, 32}, "persistent", 3, 212992, attention::attention_wgmma_sm90_tf32_128x64x32_r2_s3_kernel},
      {"attention_mma_sm80_bf16_128x32x32_r2_s2", "attention", "portable", {"bfloat16", "float32"},
       {128, 32, 32}, "multistage", 2, 53504, attention::attention_mma_sm80_bf16_128x32x32_r2_s2_kernel},
      {"attention_mma_sm80_bf16_64x32x64_r2_s2", "attention", "portable", {"bfloat16", "float32"},
       {64, 32, 64}, "multistage", 2, 53504, attention::attention_mma_sm80_bf16_64x32x64_r2_s2_kernel},
      {"attention_mma_sm80_f16_128x32x32_r2_s2", "attention", "portable", {"float16", "float32"},
       {128, 32, 32}, "multistage", 2, 53504, attention::attention_mma_sm80_f16_128x32x32_r2_s2_kernel},
      {"attention_mma_sm80_f16_64x32x64_r2_s2", "attention", "portable", {"float16", "float32"},
       {64, 32, 64}, "multistage", 2, 53504, attention::attention_mma_sm80_f16_64x32x64_r2_s2_kernel},
      {"attention_mma_sm80_tf32_128x32x32_r2_s2", "attention", "portable", {"float32"},
       {128, 32, 32}, "multistage", 2, 69888, attention::attention_mma_sm80_tf32_128x32x32_r2_s2_kernel},
      {"attention_mma_sm80_tf32_64x32x64_r2_s2", "attention", "portable", {"float32"},
       {64, 32, 64}, "multistage", 2, 86272, attention::attention_mma_sm80_tf32_64x32x64_r2_s2_kernel},
      {"attention_mma_sm80_tf32x3_64x32x32_r2_s2", "attention", "portable", {"float32"},
       {64, 32, 32}, "multistage", 2, 53504, attention::attention_mma_sm80_tf32x3_64x32x32_r2_s2_kernel},
      {"attention_mma_sm80_tf32_64x32x64_r1_s2", "attention", "portable", {"float32"},
       {64, 32, 64}, "multistage", 2, 51328, attention::attention_mma_sm80_tf32_64x32x64_r1_s2_kernel},
      {"attention_mma_sm80_tf32x3_64x32x32_r1_s2", "attention", "portable", {"float32"},
       {64, 32, 32}, "multistage", 2, 34944, attention::attention_mma_sm80_tf32x3_64x32x32_r1_s2_kernel},
      {"attention_mma_sm80_tf32x3_64x32x64_r1_s2", "attention", "portable", {"float32"},
       {64, 32, 64}, "multistage", 2, 51328, attention::attention_mma_sm80_tf32x3_64x32x64_r1_s2_kernel},
      {"attention_grad_plain", "attention_grad", "portable", {"bfloat16", "float16", "float32", "float64"},
       {128}, "plain", 1, 0, attention_grad::attention_grad_plain_kernel},
      {"attention_grad_wgmma_sm90_bf16_64x64x32_r3_s5", "attention_grad", "sm90", {"bfloat16", "float32"},
       {64, 64, 32}, "persistent", 5, 222208, attention_grad::attention_grad_wgmma_sm90_bf16_64x64x32_r3_s5_kernel},
      {"attention_grad_wgmma_sm90_bf16_128x64x64_r1_s4", "attention_grad", "sm90", {"bfloat16", "float32"},
       {128, 64, 64}, "persistent", 4, 203776, attention_grad::attention_grad_wgmma_sm90_bf16_128x64x64_r1_s4_kernel},
      {"attention_grad_mma_sm80_bf16_128x32x32_r2_s3", "attention_grad", "portable", {"bfloat16", "float32"},
       {128, 32, 32}, "multistage", 3, 81280, attention_grad::attention_grad_mma_sm80_bf16_128x32x32_r2_s3_kernel},
      {"attention_grad_mma_sm80_bf16_128x32x64_r1_s3", "attention_grad", "portable", {"bfloat16", "float32"},
       {128, 32, 64}, "multistage", 3, 60800, attention_grad::attention_grad_mma_sm80_bf16_128x32x64_r1_s3_kernel},
      {"attention_grad_wgmma_sm90_f16_64x64x32_r3_s5", "attention_grad", "sm90", {"float16", "float32"},
       {64, 64, 32}, "persistent", 5, 222208, attention_grad::attention_grad_wgmma_sm90_f16_64x64x32_r3_s5_kernel},
      {"attention_grad_wgmma_sm90_f16_128x64x64_r1_s4", "attention_grad", "sm90", {"float16", "float32"},
       {128, 64, 64}, "persistent", 4, 203776, attention_grad::attention_grad_wgmma_sm90_f16_128x64x64_r1_s4_kernel},
      {"attention_grad_mma_sm80_f16_128x32x32_r2_s3", "attention_grad", "portable", {"float16", "float32"},
       {128, 32, 32}, "multistage", 3, 81280, attention_grad::attention_grad_mma_sm80_f16_128x32x32_r2_s3_kernel},
      {"attention_grad_mma_sm80_f16_128x32x64_r1_s3", "attention_grad", "portable", {"float16", "float32"},
       {128, 32, 64}, "multistage", 3, 60800, attention_grad::attention_grad_mma_sm80_f16_128x32x64_r1_s3_kernel},
      {"attention_grad_wgmma_sm90_bf16_64x64x32_r3_s4", "attention_grad", "sm90", {"bfloat16", "float32"},
       {64, 64, 32}, "persistent", 4, 228352, attention_grad::attention_grad_wgmma_sm90_bf16_64x64x32_r3_s4_kernel},
      {"attention_grad_mma_sm80_tf32_128x32x32_r1_s3", "attention_grad", "portable", {"float32"},
       {128, 32, 32}, "multistage", 3, 60800, attention_grad::attention_grad_mma_sm80_tf32_128x32x32_r1_s3_kernel},
      {"attention_grad_mma_sm80_tf32_128x32x64_r1_s3", "attention_grad", "portable", {"float32"},
       {128, 32, 64}, "multistage", 3, 68992, attention_grad::attention_grad_mma_sm80_tf32_128x32x64_r1_s3_kernel},
      {"attention_grad_mma_sm80_tf32x3_128x32x32_r1_s3", "attention_grad", "portable", {"float32"},
       {128, 32, 32}, "multistage", 3, 44416, attention_grad::attention_grad_mma_sm80_tf32x3_128x32x32_r1_s3_kernel},
      {"attention_grad_mma_sm80_tf32x3_128x32x64_r1_s3", "attention_grad", "portable", {"float32"},
       {128, 32, 64}, "multistage", 3, 68992, attention_grad::attention_grad_mma_sm80_tf32x3_128x32x64_r1_s3_kernel},
      {"batch_norm_sweep", "batch_norm", "portable", {"bfloat16", "float16", "float32", "float64"},
       {256}, "sweep", 1, 0, batch_norm::batch_norm_sweep_kernel},
      {"batch_norm_cluster_sm90", "batch_norm", "sm90", {"bfloat16", "float16", "float32", "float64"},
       {256}, "cluster", 1, 0, batch_norm::batch_norm_cluster_sm90_kernel},
      {"conv_direct", "conv", "portable", {"bfloat16", "float16", "float32", "float64"},
       {1, 1}, "direct", 1, 0, conv::conv_direct_kernel},
      {"conv_tile", "conv", "portable", {"bfloat16", "float16", "float32", "float64"},
       {64, 64}, "tile", 1, 16384, conv::conv_tile_kernel},
      {"conv_matmul", "conv", "portable", {"bfloat16", "float16", "float32"},
       {1, 1}, "matmul", 1, 0, conv::conv_matmul_kernel},
      {"conv_wgmma_sm90_bf16_128x128_pingpong", "conv", "sm90", {"bfloat16"},
       {128, 128}, "pingpong", 1, 232448, conv::conv_wgmma_sm90_bf16_128x128_pingpong_kernel},
      {"conv_wgmma_sm90_bf16_128x160_pingpong", "conv", "sm90", {"bfloat16"},
       {128, 160}, "pingpong", 1, 232448, conv::conv_wgmma_sm90_bf16_128x160_pingpong_kernel},
      {"conv_wgmma_sm90_bf16_128x192_coop", "conv", "sm90", {"bfloat16"},
       {128, 192}, "coop", 1, 232448, conv::conv_wgmma_sm90_bf16_128x192_coop_kernel},
      {"conv_wgmma_sm90_bf16_128x256_coop", "conv", "sm90", {"bfloat16"},
       {128, 256}, "coop", 1, 232448, conv::conv_wgmma_sm90_bf16_128x256_coop_kernel},
      {"conv_wgmma_sm90_bf16_64x256_pingpong", "conv", "sm90", {"bfloat16"},
       {64, 256}, "pingpong", 1, 232448, conv::conv_wgmma_sm90_bf16_64x256_pingpong_kernel},
      {"conv_wgmma_sm90_bf16_64x128_pingpong", "conv", "sm90", {"bfloat16"},
       {64, 128}, "pingpong", 1, 232448, conv::conv_wgmma_sm90_bf16_64x128_pingpong_kernel},
      {"conv_wgmma_sm90_bf16_64x64_pingpong", "conv", "sm90", {"bfloat16"},
       {64, 64}, "pingpong", 1, 232448, conv::conv_wgmma_sm90_bf16_64x64_pingpong_kernel},
      {"conv_wgrad_sm90_bf16_128x128_coop", "conv", "sm90", {"bfloat16", "float32"},
       {128, 128}, "coop", 1, 232448, conv::conv_wgrad_sm90_bf16_128x128_coop_kernel},
      {"conv_wgrad_sm90_bf16_128x192_coop", "conv", "sm90", {"bfloat16", "float32"},
       {128, 192}, "coop", 1, 232448, conv::conv_wgrad_sm90_bf16_128x192_coop_kernel},
      {"conv_wgrad_sm90_bf16_128x256_coop", "conv", "sm90", {"bfloat16", "float32"},
       {128, 256}, "coop", 1, 232448, conv::conv_wgrad_sm90_bf16_128x256_coop_kernel},
      {"conv_wgrad_sm90_bf16_64x192_solo", "conv", "sm90", {"bfloat16", "float32"},
       {64, 192}, "solo", 1, 232448, conv::conv_wgrad_sm90_bf16_64x192_solo_kernel},
      {"conv_wgrad_sm90_bf16_64x64_solo", "conv", "sm90", {"bfloat16", "float32"},
       {64, 64}, "solo", 1, 232448, conv::conv_wgrad_sm90_bf16_64x64_solo_kernel},
      {"conv_wgmma_sm90_f16_128x128_pingpong", "conv", "sm90", {"float16"},
       {128, 128}, "pingpong", 1, 232448, conv::conv_wgmma_sm90_f16_128x128_pingpong_kernel},
      {"conv_wgmma_sm90_f16_128x160_pingpong", "conv", "sm90", {"float16"},
       {128, 160}, "pingpong", 1, 232448, conv::conv_wgmma_sm90_f16_128x160_pingpong_kernel},
      {"conv_wgmma_sm90_f16_128x192_coop", "conv", "sm90", {"float16"},
       {128, 192}, "coop", 1, 232448, conv::conv_wgmma_sm90_f16_128x192_coop_kernel},
      {"conv_wgmma_sm90_f16_128x256_coop", "conv", "sm90", {"float16"},
       {128, 256}, "coop", 1, 232448, conv::conv_wgmma_sm90_f16_128x256_coop_kernel},
      {"conv_wgmma_sm90_f16_64x256_pingpong", "conv", "sm90", {"float16"},
       {64, 256}, "pingpong", 1, 232448, conv::conv_wgmma_sm90_f16_64x256_pingpong_kernel},
      {"conv_wgmma_sm90_f16_64x128_pingpong", "conv", "sm90", {"float16"},
       {64, 128}, "pingpong", 1, 232448, conv::conv_wgmma_sm90_f16_64x128_pingpong_kernel},
      {"conv_wgmma_sm90_f16_64x64_pingpong", "conv", "sm90", {"float16"},
       {64, 64}, "pingpong", 1, 232448, conv::conv_wgmma_sm90_f16_64x64_pingpong_kernel},
      {"conv_wgrad_sm90_f16_128x128_coop", "conv", "sm90", {"float16"},
       {128, 128}, "coop", 1, 232448, conv::conv_wgrad_sm90_f16_128x128_coop_kernel},
      {"conv_wgrad_sm90_f16_128x192_coop", "conv", "sm90", {"float16"},
       {128, 192}, "coop", 1, 232448, conv::conv_wgrad_sm90_f16_128x192_coop_kernel},
      {"conv_wgrad_sm90_f16_128x256_coop", "conv", "sm90", {"float16"},
       {128, 256}, "coop", 1, 232448, conv::conv_wgrad_sm90_f16_128x256_coop_kernel},
      {"conv_wgrad_sm90_f16_64x192_solo", "conv", "sm90", {"float16"},
       {64, 192}, "solo", 1, 232448, conv::conv_wgrad_sm90_f16_64x192_solo_kernel},
      {"conv_wgrad_sm90_f16_64x64_solo", "conv", "sm90", {"float16"},
       {64, 64}, "solo", 1, 232448, conv::conv_wgrad_sm90_f16_64x64_solo_kernel},
      {"conv_wgmma_sm90_tf32_128x128_pingpong", "conv", "sm90", {"float32"},
       {128, 128}, "pingpong", 1, 232448, conv::conv_wgmma_sm90_tf32_128x128_pingpong_kernel},
      {"conv_wgmma_sm90_tf32_128x256_coop", "conv", "sm90", {"float32"},
       {128, 256}, "coop", 1, 232448, conv::conv_wgmma_sm90_tf32_128x256_coop_kernel},
      {"conv_wgmma_sm90_tf32_64x128_pingpong", "conv", "sm90", {"float32"},
       {64, 128}, "pingpong", 1, 232448, conv::conv_wgmma_sm90_tf32_64x128_pingpong_kernel},
      {"conv_wgmma_sm90_tf32_64x64_pingpong", "conv", "sm90", {"float32"},
       {64, 64}, "pingpong", 1, 232448, conv::conv_wgmma_sm90_tf32_64x64_pingpong_kernel},
      {"conv_depthwise_bf16_4x4_forward_r3s1", "conv", "portable", {"bfloat16"},
       {4, 4}, "forward", 1, 4608, conv::conv_depthwise_bf16_4x4_forward_r3s1_kernel},
      {"conv_depthwise_bf16_4x2_forward_r3s2", "conv", "portable", {"bfloat16"},
       {4, 2}, "forward", 1, 4608, conv::conv_depthwise_bf16_4x2_forward_r3s2_kernel},
      {"conv_depthwise_bf16_2x7_forward_r5s1", "conv", "portable", {"bfloat16"},
       {2, 7}, "forward", 1, 6400, conv::conv_depthwise_bf16_2x7_forward_r5s1_kernel},
      {"conv_depthwise_bf16_2x4_forward_r5s2", "conv", "portable", {"bfloat16"},
       {2, 4}, "forward", 1, 6400, conv::conv_depthwise_bf16_2x4_forward_r5s2_kernel},
      {"conv_depthwise_bf16_4x4_weight_grad_r3s1", "conv", "portable", {"bfloat16"},
       {4, 4}, "weight_grad", 1, 18432, conv::conv_depthwise_bf16_4x4_weight_grad_r3s1_kernel},
      {"conv_depthwise_bf16_4x2_weight_grad_r3s2", "conv", "portable", {"bfloat16"},
       {4, 2}, "weight_grad", 1, 18432, conv::conv_depthwise_bf16_4x2_weight_grad_r3s2_kernel},
      {"conv_depthwise_bf16_2x7_weight_grad_r5s1", "conv", "portable", {"bfloat16"},
       {2, 7}, "weight_grad", 1, 10240, conv::conv_depthwise_bf16_2x7_weight_grad_r5s1_kernel},
      {"conv_depthwise_bf16_2x4_weight_grad_r5s2", "conv", "portable", {"bfloat16"},
       {2, 4}, "weight_grad", 1, 10240, conv::conv_depthwise_bf16_2x4_weight_grad_r5s2_kernel},
      {"conv_depthwise_bf16_2x2_transposed_r3s2", "conv", "portable", {"bfloat16"},
       {2, 2}, "transposed", 1, 2304, conv::conv_depthwise_bf16_2x2_transposed_r3s2_kernel},
      {"conv_depthwise_bf16_2x2_transposed_r5s2", "conv", "portable", {"bfloat16"},
       {2, 2}, "transposed", 1, 6400, conv::conv_depthwise_bf16_2x2_transposed_r5s2_kernel},
      {"conv_depthwise_bf16_2x4_forward_r7s1", "conv", "portable", {"bfloat16"},
       {2, 4}, "forward", 1, 12544, conv::conv_depthwise_bf16_2x4_forward_r7s1_kernel},
      {"conv_depthwise_bf16_1x7_weight_grad_r7s1", "conv", "portable", {"bfloat16"},
       {1, 7}, "weight_grad", 1, 10752, conv::conv_depthwise_bf16_1x7_weight_grad_r7s1_kernel},
      {"conv_depthwise_f16_4x4_forward_r3s1", "conv", "portable", {"float16"},
       {4, 4}, "forward", 1, 4608, conv::conv_depthwise_f16_4x4_forward_r3s1_kernel},
      {"conv_depthwise_f16_4x2_forward_r3s2", "conv", "portable", {"float16"},
       {4, 2}, "forward", 1, 4608, conv::conv_depthwise_f16_4x2_forward_r3s2_kernel},
      {"conv_depthwise_f16_2x7_forward_r5s1", "conv", "portable", {"float16"},
       {2, 7}, "forward", 1, 6400, conv::conv_depthwise_f16_2x7_forward_r5s1_kernel},
      {"conv_depthwise_f16_2x4_forward_r5s2", "conv", "portable", {"float16"},
       {2, 4}, "forward", 1, 6400, conv::conv_depthwise_f16_2x4_forward_r5s2_kernel},
      {"conv_depthwise_f16_4x4_weight_grad_r3s1", "conv", "portable", {"float16"},
       {4, 4}, "weight_grad", 1, 18432, conv::conv_depthwise_f16_4x4_weight_grad_r3s1_kernel},
      {"conv_depthwise_f16_4x2_weight_grad_r3s2", "conv", "portable", {"float16"},
       {4, 2}, "weight_grad", 1, 18432, conv::conv_depthwise_f16_4x2_weight_grad_r3s2_kernel},
      {"conv_depthwise_f16_2x7_weight_grad_r5s1", "conv", "portable", {"float16"},
       {2, 7}, "weight_grad", 1, 10240, conv::conv_depthwise_f16_2x7_weight_grad_r5s1_kernel},
      {"conv_depthwise_f16_2x4_weight_grad_r5s2", "conv", "portable", {"float16"},
       {2, 4}, "weight_grad", 1, 10240, conv::conv_depthwise_f16_2x4_weight_grad_r5s2_kernel},
      {"conv_depthwise_f16_2x2_transposed_r3s2", "conv", "portable", {"float16"},
       {2, 2}, "transposed", 1, 2304, conv::conv_depthwise_f16_2x2_transposed_r3s2_kernel},
      {"conv_depthwise_f16_2x2_transposed_r5s2", "conv", "portable", {"float16"},
       {2, 2}, "transposed", 1, 6400, conv::conv_depthwise_f16_2x2_transposed_r5s2_kernel},
      {"conv_depthwise_f16_2x4_forward_r7s1", "conv", "portable", {"float16"},
       {2, 4}, "forward", 1, 12544, conv::conv_depthwise_f16_2x4_forward_r7s1_kernel},
      {"conv_depthwise_f16_1x7_weight_grad_r7s1", "conv", "portable", {"float16"},
       {1, 7}, "weight_grad", 1, 10752, conv::conv_depthwise_f16_1x7_weight_grad_r7s1_kernel},
      {"conv_depthwise_f32_2x4_forward_r3s1", "conv", "portable", {"float32"},
       {2, 4}, "forward", 1, 4608, conv::conv_depthwise_f32_2x4_forward_r3s1_kernel},
      {"conv_depthwise_f32_2x2_forward_r3s2", "conv", "portable", {"float32"},
       {2, 2}, "forward", 1, 4608, conv::conv_depthwise_f32_2x2_forward_r3s2_kernel},
      {"conv_depthwise_f32_1x7_forward_r5s1", "conv", "portable", {"float32"},
       {1, 7}, "forward", 1, 6400, conv::conv_depthwise_f32_1x7_forward_r5s1_kernel},
      {"conv_depthwise_f32_1x4_forward_r5s2", "conv", "portable", {"float32"},
       {1, 4}, "forward", 1, 6400, conv::conv_depthwise_f32_1x4_forward_r5s2_kernel},
      {"conv_depthwise_f32_2x4_weight_grad_r3s1", "conv", "portable", {"float32"},
       {2, 4}, "weight_grad", 1, 6144, conv::conv_depthwise_f32_2x4_weight_grad_r3s1_kernel},
      {"conv_depthwise_f32_2x2_weight_grad_r3s2", "conv", "portable", {"float32"},
       {2, 2}, "weight_grad", 1, 9216, conv::conv_depthwise_f32_2x2_weight_grad_r3s2_kernel},
      {"conv_depthwise_f32_1x7_weight_grad_r5s1", "conv", "portable", {"float32"},
       {1, 7}, "weight_grad", 1, 7680, conv::conv_depthwise_f32_1x7_weight_grad_r5s1_kernel},
      {"conv_depthwise_f32_1x4_weight_grad_r5s2", "conv", "portable", {"float32"},
       {1, 4}, "weight_grad", 1, 7680, conv::conv_depthwise_f32_1x4_weight_grad_r5s2_kernel},
      {"conv_depthwise_f32_2x2_transposed_r3s2", "conv", "portable", {"float32"},
       {2, 2}, "transposed", 1, 4608, conv::conv_depthwise_f32_2x2_transposed_r3s2_kernel},
      {"conv_depthwise_f32_2x2_transposed_r5s2", "conv", "portable", {"float32"},
       {2, 2}, "transposed", 1, 12800, conv::conv_depthwise_f32_2x2_transposed_r5s2_kernel},
      {"conv_depthwise_f32_1x4_forward_r7s1", "conv", "portable", {"float32"},
       {1, 4}, "forward", 1, 12544, conv::conv_depthwise_f32_1x4_forward_r7s1_kernel},
      {"conv_depthwise_f32_1x7_weight_grad_r7s1", "conv", "portable", {"float32"},
       {1, 7}, "weight_grad", 1, 7168, conv::conv_depthwise_f32_1x7_weight_grad_r7s1_kernel},
      {"conv_grouped_sm80_bf16_64x8", "conv", "portable", {"bfloat16"},
       {64, 8}, "forward", 1, 73792, conv::conv_grouped_sm80_bf16_64x8_kernel},
      {"conv_grouped_sm80_bf16_64x16", "conv", "portable", {"bfloat16"},
       {64, 16}, "forward", 1, 73792, conv::conv_grouped_sm80_bf16_64x16_kernel},
      {"conv_grouped_sm80_bf16_64x32", "conv", "portable", {"bfloat16"},
       {64, 32}, "forward", 1, 73792, conv::conv_grouped_sm80_bf16_64x32_kernel},
      {"conv_grouped_sm80_f16_64x8", "conv", "portable", {"float16"},
       {64, 8}, "forward", 1, 73792, conv::conv_grouped_sm80_f16_64x8_kernel},
      {"conv_grouped_sm80_f16_64x16", "conv", "portable", {"float16"},
       {64, 16}, "forward", 1, 73792, conv::conv_grouped_sm80_f16_64x16_kernel},
      {"conv_grouped_sm80_f16_64x32", "conv", "portable", {"float16"},
       {64, 32}, "forward", 1, 73792, conv::conv_grouped_sm80_f16_64x32_kernel},
      {"conv_mma_sm80_bf16_128x128x32_w2x2_s3", "conv", "portable", {"bfloat16"},
       {128, 128, 32}, "multistage", 3, 49152, conv::conv_mma_sm80_bf16_128x128x32_w2x2_s3_kernel},
      {"conv_mma_sm80_bf16_128x128x64_w2x2_s3", "conv", "portable", {"bfloat16"},
       {128, 128, 64}, "multistage", 3, 98304, conv::conv_mma_sm80_bf16_128x128x64_w2x2_s3_kernel},
      {"conv_mma_sm80_bf16_256x64x32_w4x1_s4", "conv", "portable", {"bfloat16"},
       {256, 64, 32}, "multistage", 4, 81920, conv::conv_mma_sm80_bf16_256x64x32_w4x1_s4_kernel},
      {"conv_mma_sm80_bf16_128x64x64_w2x2_s3", "conv", "portable", {"bfloat16"},
       {128, 64, 64}, "multistage", 3, 73728, conv::conv_mma_sm80_bf16_128x64x64_w2x2_s3_kernel},
      {"conv_mma_sm80_bf16_64x64x64_w2x2_s3", "conv", "portable", {"bfloat16"},
       {64, 64, 64}, "multistage", 3, 49152, conv::conv_mma_sm80_bf16_64x64x64_w2x2_s3_kernel},
      {"conv_wgrad_sm80_bf16_128x128x32_w2x2_s3", "conv", "portable", {"bfloat16", "float32"},
       {128, 128, 32}, "multistage", 3, 49152, conv::conv_wgrad_sm80_bf16_128x128x32_w2x2_s3_kernel},
      {"conv_wgrad_sm80_bf16_128x128x64_w2x2_s3", "conv", "portable", {"bfloat16", "float32"},
       {128, 128, 64}, "multistage", 3, 98304, conv::conv_wgrad_sm80_bf16_128x128x64_w2x2_s3_kernel},
      {"conv_wgrad_sm80_bf16_64x64x64_w2x2_s3", "conv", "portable", {"bfloat16", "float32"},
       {64, 64, 64}, "multistage", 3, 49152, conv::conv_wgrad_sm80_bf16_64x64x64_w2x2_s3_kernel},
      {"conv_mma_sm80_f16_128x128x32_w2x2_s3", "conv", "portable", {"float16"},
       {128, 128, 32}, "multistage", 3, 49152, conv::conv_mma_sm80_f16_128x128x32_w2x2_s3_kernel},
      {"conv_mma_sm80_f16_128x128x64_w2x2_s3", "conv", "portable", {"float16"},
       {128, 128, 64}, "multistage", 3, 98304, conv::conv_mma_sm80_f16_128x128x64_w2x2_s3_kernel},
      {"conv_mma_sm80_f16_256x64x32_w4x1_s4", "conv", "portable", {"float16"},
       {256, 64, 32}, "multistage", 4, 81920, conv::conv_mma_sm80_f16_256x64x32_w4x1_s4_kernel},
      {"conv_mma_sm80_f16_128x64x64_w2x2_s3", "conv", "portable", {"float16"},
       {128, 64, 64}, "multistage", 3, 73728, conv::conv_mma_sm80_f16_128x64x64_w2x2_s3_kernel},
      {"conv_mma_sm80_f16_64x64x64_w2x2_s3", "conv", "portable", {"float16"},
       {64, 64, 64}, "multistage", 3, 49152, conv::conv_mma_sm80_f16_64x64x64_w2x2_s3_kernel},
      {"conv_wgrad_sm80_f16_128x128x32_w2x2_s3", "conv", "portable", {"float16"},
       {128, 128, 32}, "multistage", 3, 49152, conv::conv_wgrad_sm80_f16_128x128x32_w2x2_s3_kernel},
      {"conv_wgrad_sm80_f16_128x128x64_w2x2_s3", "conv", "portable", {"float16"},
       {128, 128, 64}, "multistage", 3, 98304, conv::conv_wgrad_sm80_f16_128x128x64_w2x2_s3_kernel},
      {"conv_wgrad_sm80_f16_64x64x64_w2x2_s3", "conv", "portable", {"float16"},
       {64, 64, 64}, "multistage", 3, 49152, conv::conv_wgrad_sm80_f16_64x64x64_w2x2_s3_kernel},
      {"conv_mma_sm80_tf32_128x128x16_w2x2_s3", "conv", "portable", {"float32"},
       {128, 128, 16}, "multistage", 3, 49152, conv::conv_mma_sm80_tf32_128x128x16_w2x2_s3_kernel},
      {"conv_mma_sm80_tf32_128x64x16_w2x2_s4", "conv", "portable", {"float32"},
       {128, 64, 16}, "multistage", 4, 49152, conv::conv_mma_sm80_tf32_128x64x16_w2x2_s4_kernel},
      {"conv_wgrad_sm80_tf32_128x128x32_w2x2_s3", "conv", "portable", {"float32"},
       {128, 128, 32}, "multistage", 3, 98304, conv::conv_wgrad_sm80_tf32_128x128x32_w2x2_s3_kernel},
      {"conv_wgrad_sm80_tf32_128x64x32_w2x2_s3", "conv", "portable", {"float32"},
       {128, 64, 32}, "multistage", 3, 73728, conv::conv_wgrad_sm80_tf32_128x64x32_w2x2_s3_kernel},
      {"conv_wgrad_sm80_tf32_64x64x32_w2x2_s3", "conv", "portable", {"float32"},
       {64, 64, 32}, "multistage", 3, 49152, conv::conv_wgrad_sm80_tf32_64x64x32_w2x2_s3_kernel},
      {"conv_stencil_bf16_128x4x1x7_forward", "conv", "portable", {"bfloat16"},
       {128, 4, 1, 7}, "forward", 1, 49152, conv::conv_stencil_bf16_128x4x1x7_forward_kernel},
      {"conv_stencil_bf16_128x1x4x7_forward", "conv", "portable", {"bfloat16"},
       {128, 1, 4, 7}, "forward", 1, 49152, conv::conv_stencil_bf16_128x1x4x7_forward_kernel},
      {"conv_stencil_bf16_256x1x1x14_forward", "conv", "portable", {"bfloat16"},
       {256, 1, 1, 14}, "forward", 1, 49152, conv::conv_stencil_bf16_256x1x1x14_forward_kernel},
      {"conv_stencil_bf16_256x1x1x7_forward", "conv", "portable", {"bfloat16"},
       {256, 1, 1, 7}, "forward", 1, 49152, conv::conv_stencil_bf16_256x1x1x7_forward_kernel},
      {"conv_stencil_bf16_128x4x1x7_weight_grad", "conv", "portable", {"bfloat16"},
       {128, 4, 1, 7}, "weight_grad", 1, 49152, conv::conv_stencil_bf16_128x4x1x7_weight_grad_kernel},
      {"conv_stencil_bf16_128x1x4x7_weight_grad", "conv", "portable", {"bfloat16"},
       {128, 1, 4, 7}, "weight_grad", 1, 49152, conv::conv_stencil_bf16_128x1x4x7_weight_grad_kernel},
      {"conv_stencil_bf16_256x1x1x14_weight_grad", "conv", "portable", {"bfloat16"},
       {256, 1, 1, 14}, "weight_grad", 1, 49152, conv::conv_stencil_bf16_256x1x1x14_weight_grad_kernel},
      {"conv_stencil_bf16_256x1x1x7_weight_grad", "conv", "portable", {"bfloat16"},
       {256, 1, 1, 7}, "weight_grad", 1, 49152, conv::conv_stencil_bf16_256x1x1x7_weight_grad_kernel},
      {"conv_stencil_f16_128x4x1x7_forward", "conv", "portable", {"float16"},
       {128, 4, 1, 7}, "forward", 1, 49152, conv::conv_stencil_f16_128x4x1x7_forward_kernel},
      {"conv_stencil_f16_128x1x4x7_forward", "conv", "portable", {"float16"},
       {128, 1, 4, 7}, "forward", 1, 49152, conv::conv_stencil_f16_128x1x4x7_forward_kernel},
      {"conv_stencil_f16_256x1x1x14_forward", "conv", "portable", {"float16"},
       {256, 1, 1, 14}, "forward", 1, 49152, conv::conv_stencil_f16_256x1x1x14_forward_kernel},
      {"conv_stencil_f16_256x1x1x7_forward", "conv", "portable", {"float16"},
       {256, 1, 1, 7}, "forward", 1, 49152, conv::conv_stencil_f16_256x1x1x7_forward_kernel},
      {"conv_stencil_f16_128x4x1x7_weight_grad", "conv", "portable", {"float16"},
       {128, 4, 1, 7}, "weight_grad", 1, 49152, conv::conv_stencil_f16_128x4x1x7_weight_grad_kernel},
      {"conv_stencil_f16_128x1x4x7_weight_grad", "conv", "portable", {"float16"},
       {128, 1, 4, 7}, "weight_grad", 1, 49152, conv::conv_stencil_f16_128x1x4x7_weight_grad_kernel},
      {"conv_stencil_f16_256x1x1x14_weight_grad", "conv", "portable", {"float16"},
       {256, 1, 1, 14}, "weight_grad", 1, 49152, conv::conv_stencil_f16_256x1x1x14_weight_grad_kernel},
      {"conv_stencil_f16_256x1x1x7_weight_grad", "conv", "portable", {"float16"},
       {256, 1, 1, 7}, "weight_grad", 1, 49152, conv::conv_stencil_f16_256x1x1x7_weight_grad_kernel},
      {"conv_stencil_f32_128x4x1x7_forward", "conv", "portable", {"float32"},
       {128, 4, 1, 7}, "forward", 1, 49152, conv::conv_stencil_f32_128x4x1x7_forward_kernel},
      {"conv_stencil_f32_128x1x4x7_forward", "conv", "portable", {"float32"},
       {128, 1, 4, 7}, "forward", 1, 49152, conv::conv_stencil_f32_128x1x4x7_forward_kernel},
      {"conv_stencil_f32_256x1x1x15_forward", "conv", "portable", {"float32"},
       {256, 1, 1, 15}, "forward", 1, 49152, conv::conv_stencil_f32_256x1x1x15_forward_kernel},
      {"conv_stencil_f32_256x1x1x7_forward", "conv", "portable", {"float32"},
       {256, 1, 1, 7}, "forward", 1, 49152, conv::conv_stencil_f32_256x1x1x7_forward_kernel},
      {"conv_stencil_f32_128x4x1x7_weight_grad", "conv", "portable", {"float32"},
       {128, 4, 1, 7}, "weight_grad", 1, 49152, conv::conv_stencil_f32_128x4x1x7_weight_grad_kernel},
      {"conv_stencil_f32_128x1x4x7_weight_grad", "conv", "portable", {"float32"},
       {128, 1, 4, 7}, "weight_grad", 1, 49152, conv::conv_stencil_f32_128x1x4x7_weight_grad_kernel},
      {"conv_stencil_f32_256x1x1x15_weight_grad", "conv", "portable", {"float32"},
       {256, 1, 1, 15}, "weight_grad", 1, 49152, conv::conv_stencil_f32_256x1x1x15_weight_grad_kernel},
      {"conv_stencil_f32_256x1x1x7_weight_grad", "conv", "portable", {"float32"},
       {256, 1, 1, 7}, "weight_grad", 1, 49152, conv::conv_stencil_f32_256x1x1x7_weight_grad_kernel},
      {"matmul_naive", "matmul", "portable", {"bfloat16", "float16", "float32", "float64", "int8", "float8_e4m3fn", "float8_e5m2"},
       {8, 32, 1}, "naive", 1, 0, matmul::matmul_naive_kernel},
      {"matmul_tile", "matmul", "portable", {"bfloat16", "float16", "float32", "float64", "int8", "float8_e4m3fn", "float8_e5m2"},
       {64, 64, 32}, "tile", 1, 34816, matmul::matmul_tile_kernel},
      {"matmul_wgmma_sm90_bf16_128x192x64_pingpong_s5", "matmul", "sm90", {"bfloat16"},
       {128, 192, 64}, "pingpong", 5, 222208, matmul::matmul_wgmma_sm90_bf16_128x192x64_pingpong_s5_kernel},
      {"matmul_wgmma_sm90_bf16_128x160x64_pingpong_s5", "matmul", "sm90", {"bfloat16"},
       {128, 160, 64}, "pingpong", 5, 226304, matmul::matmul_wgmma_sm90_bf16_128x160x64_pingpong_s5_kernel},
      {"matmul_wgmma_sm90_bf16_128x128x64_pingpong_s6", "matmul", "sm90", {"bfloat16"},
       {128, 128, 64}, "pingpong", 6, 230400, matmul::matmul_wgmma_sm90_bf16_128x128x64_pingpong_s6_kernel},
      {"matmul_wgmma_sm90_bf16_128x256x64_coop_s4", "matmul", "sm90", {"bfloat16"},
       {128, 256, 64}, "coop", 4, 230400, matmul::matmul_wgmma_sm90_bf16_128x256x64_coop_s4_kernel},
      {"matmul_wgmma_sm90_bf16_128x224x64_coop_s4", "matmul", "sm90", {"bfloat16"},
       {128, 224, 64}, "coop", 4, 230400, matmul::matmul_wgmma_sm90_bf16_128x224x64_coop_s4_kernel},
      {"matmul_wgmma_sm90_bf16_128x208x64_coop_s5", "matmul", "sm90", {"bfloat16"},
       {128, 208, 64}, "coop", 5, 232448, matmul::matmul_wgmma_sm90_bf16_128x208x64_coop_s5_kernel},
      {"matmul_wgmma_sm90_bf16_128x96x64_pingpong_s7", "matmul", "sm90", {"bfloat16"},
       {128, 96, 64}, "pingpong", 7, 226304, matmul::matmul_wgmma_sm90_bf16_128x96x64_pingpong_s7_kernel},
      {"matmul_wgmma_sm90_bf16_64x256x64_pingpong_s5", "matmul", "sm90", {"bfloat16"},
       {64, 256, 64}, "pingpong", 5, 222208, matmul::matmul_wgmma_sm90_bf16_64x256x64_pingpong_s5_kernel},
      {"matmul_wgmma_sm90_bf16_64x224x64_pingpong_s5", "matmul", "sm90", {"bfloat16"},
       {64, 224, 64}, "pingpong", 5, 226304, matmul::matmul_wgmma_sm90_bf16_64x224x64_pingpong_s5_kernel},
      {"matmul_wgmma_sm90_bf16_64x192x64_pingpong_s6", "matmul", "sm90", {"bfloat16"},
       {64, 192, 64}, "pingpong", 6, 230400, matmul::matmul_wgmma_sm90_bf16_64x192x64_pingpong_s6_kernel},
      {"matmul_wgmma_sm90_bf16_64x160x64_pingpong_s7", "matmul", "sm90", {"bfloat16"},
       {64, 160, 64}, "pingpong", 7, 226304, matmul::matmul_wgmma_sm90_bf16_64x160x64_pingpong_s7_kernel},
      {"matmul_wgmma_sm90_bf16_64x128x64_pingpong_s8", "matmul", "sm90", {"bfloat16"},
       {64, 128, 64}, "pingpong", 8, 230400, matmul::matmul_wgmma_sm90_bf16_64x128x64_pingpong_s8_kernel},
      {"matmul_wgmma_sm90_bf16_64x64x128_pingpong_s6", "matmul", "sm90", {"bfloat16"},
       {64, 64, 128}, "pingpong", 6, 214016, matmul::matmul_wgmma_sm90_bf16_64x64x128_pingpong_s6_kernel},
      {"matmul_wgmma_sm90_bf16_64x96x128_solo_s5", "matmul", "sm90", {"bfloat16"},
       {64, 96, 128}, "solo", 5, 218112, matmul::matmul_wgmma_sm90_bf16_64x96x128_solo_s5_kernel},
      {"matmul_wgmma_sm90_bf16_64x32x128_solo_s9", "matmul", "sm90", {"bfloat16"},
       {64, 32, 128}, "solo", 9, 226304, matmul::matmul_wgmma_sm90_bf16_64x32x128_solo_s9_kernel},
      {"matmul_wgmma_sm90_bf16_64x16x128_solo_s5", "matmul", "sm90", {"bfloat16"},
       {64, 16, 128}, "solo", 5, 105472, matmul::matmul_wgmma_sm90_bf16_64x16x128_solo_s5_kernel},
      {"matmul_wgmma_sm90_bf16_64x16x256_solo_s5", "matmul", "sm90", {"bfloat16"},
       {64, 16, 256}, "solo", 5, 207872, matmul::matmul_wgmma_sm90_bf16_64x16x256_solo_s5_kernel},
      {"matmul_rounding_sm90_bf16_64x16x64_solo_s10", "matmul", "sm90", {"bfloat16"},
       {64, 16, 64}, "solo", 10, 187392, matmul::matmul_rounding_sm90_bf16_64x16x64_solo_s10_kernel},
      {"matmul_rounding_sm90_bf16_64x64x64_solo_s8", "matmul", "sm90", {"bfloat16"},
       {64, 64, 64}, "solo", 8, 205824, matmul::matmul_rounding_sm90_bf16_64x64x64_solo_s8_kernel},
      {"matmul_rounding_sm90_bf16_128x128x64_coop_s4", "matmul", "sm90", {"bfloat16"},
       {128, 128, 64}, "coop", 4, 230400, matmul::matmul_rounding_sm90_bf16_128x128x64_coop_s4_kernel},
      {"matmul_grouped_sm90_bf16_128x192x64_pingpong_s5", "matmul", "sm90", {"bfloat16"},
       {128, 192, 64}, "pingpong", 5, 222208, matmul::matmul_grouped_sm90_bf16_128x192x64_pingpong_s5_kernel},
      {"matmul_grouped_sm90_bf16_128x128x64_pingpong_s6", "matmul", "sm90", {"bfloat16"},
       {128, 128, 64}, "pingpong", 6, 230400, matmul::matmul_grouped_sm90_bf16_128x128x64_pingpong_s6_kernel},
      {"matmul_grouped_sm90_bf16_64x256x64_pingpong_s5", "matmul", "sm90", {"bfloat16"},
       {64, 256, 64}, "pingpong", 5, 222208, matmul::matmul_grouped_sm90_bf16_64x256x64_pingpong_s5_kernel},
      {"matmul_grouped_sm90_bf16_64x128x64_pingpong_s8", "matmul", "sm90", {"bfloat16"},
       {64, 128, 64}, "pingpong", 8, 230400, matmul::matmul_grouped_sm90_bf16_64x128x64_pingpong_s8_kernel},
      {"matmul_wgmma_sm90_f16_128x192x64_pingpong_s5", "matmul", "sm90", {"float16"},
       {128, 192, 64}, "pingpong", 5, 222208, matmul::matmul_wgmma_sm90_f16_128x192x64_pingpong_s5_kernel},
      {"matmul_wgmma_sm90_f16_128x160x64_pingpong_s5", "matmul", "sm90", {"float16"},
       {128, 160, 64}, "pingpong", 5, 226304, matmul::matmul_wgmma_sm90_f16_128x160x64_pingpong_s5_kernel},
      {"matmul_wgmma_sm90_f16_128x128x64_pingpong_s6", "matmul", "sm90", {"float16"},
       {128, 128, 64}, "pingpong", 6, 230400, matmul::matmul_wgmma_sm90_f16_128x128x64_pingpong_s6_kernel},
      {"matmul_wgmma_sm90_f16_128x256x64_coop_s4", "matmul", "sm90", {"float16"},
       {128, 256, 64}, "coop", 4, 230400, matmul::matmul_wgmma_sm90_f16_128x256x64_coop_s4_kernel},
      {"matmul_wgmma_sm90_f16_128x224x64_coop_s4", "matmul", "sm90", {"float16"},
       {128, 224, 64}, "coop", 4, 230400, matmul::matmul_wgmma_sm90_f16_128x224x64_coop_s4_kernel},
      {"matmul_wgmma_sm90_f16_128x208x64_coop_s5", "matmul", "sm90", {"float16"},
       {128, 208, 64}, "coop", 5, 232448, matmul::matmul_wgmma_sm90_f16_128x208x64_coop_s5_kernel},
      {"matmul_wgmma_sm90_f16_128x96x64_pingpong_s7", "matmul", "sm90", {"float16"},
       {128, 96, 64}, "pingpong", 7, 226304, matmul::matmul_wgmma_sm90_f16_128x96x64_pingpong_s7_kernel},
      {"matmul_wgmma_sm90_f16_64x256x64_pingpong_s5", "matmul", "sm90", {"float16"},
       {64, 256, 64}, "pingpong", 5, 222208, matmul::matmul_wgmma_sm90_f16_64x256x64_pingpong_s5_kernel},
      {"matmul_wgmma_sm90_f16_64x224x64_pingpong_s5", "matmul", "sm90", {"float16"},
       {64, 224, 64}, "pingpong", 5, 226304, matmul::matmul_wgmma_sm90_f16_64x224x64_pingpong_s5_kernel},
      {"matmul_wgmma_sm90_f16_64x192x64_pingpong_s6", "matmul", "sm90", {"float16"},
       {64, 192, 64}, "pingpong", 6, 230400, matmul::matmul_wgmma_sm90_f16_64x192x64_pingpong_s6_kernel},
      {"matmul_wgmma_sm90_f16_64x160x64_pingpong_s7", "matmul", "sm90", {"float16"},
       {64, 160, 64}, "pingpong", 7, 226304, matmul::matmul_wgmma_sm90_f16_64x160x64_pingpong_s7_kernel},
      {"matmul_wgmma_sm90_f16_64x128x64_pingpong_s8", "matmul", "sm90", {"float16"},
       {64, 128, 64}, "pingpong", 8, 230400, matmul::matmul_wgmma_sm90_f16_64x128x64_pingpong_s8_kernel},
      {"matmul_wgmma_sm90_f16_64x64x128_pingpong_s6", "matmul", "sm90", {"float16"},
       {64, 64, 128}, "pingpong", 6, 214016, matmul::matmul_wgmma_sm90_f16_64x64x128_pingpong_s6_kernel},
      {"matmul_wgmma_sm90_f16_64x96x128_solo_s5", "matmul", "sm90", {"float16"},
       {64, 96, 128}, "solo", 5, 218112, matmul::matmul_wgmma_sm90_f16_64x96x128_solo_s5_kernel},
      {"matmul_wgmma_sm90_f16_64x32x128_solo_s9", "matmul", "sm90", {"float16"},
       {64, 32, 128}, "solo", 9, 226304, matmul::matmul_wgmma_sm90_f16_64x32x128_solo_s9_kernel},
      {"matmul_wgmma_sm90_f16_64x16x128_solo_s5", "matmul", "sm90", {"float16"},
       {64, 16, 128}, "solo", 5, 105472, matmul::matmul_wgmma_sm90_f16_64x16x128_solo_s5_kernel},
      {"matmul_wgmma_sm90_f16_64x16x256_solo_s5", "matmul", "sm90", {"float16"},
       {64, 16, 256}, "solo", 5, 207872, matmul::matmul_wgmma_sm90_f16_64x16x256_solo_s5_kernel},
      {"matmul_rounding_sm90_f16_64x16x64_solo_s10", "matmul", "sm90", {"float16"},
       {64, 16, 64}, "solo", 10, 187392, matmul::matmul_rounding_sm90_f16_64x16x64_solo_s10_kernel},
      {"matmul_rounding_sm90_f16_64x64x64_solo_s8", "matmul", "sm90", {"float16"},
       {64, 64, 64}, "solo", 8, 205824, matmul::matmul_rounding_sm90_f16_64x64x64_solo_s8_kernel},
      {"matmul_rounding_sm90_f16_128x128x64_coop_s4", "matmul", "sm90", {"float16"},
       {128, 128, 64}, "coop", 4, 230400, matmul::matmul_rounding_sm90_f16_128x128x64_coop_s4_kernel},
      {"matmul_grouped_sm90_f16_128x192x64_pingpong_s5", "matmul", "sm90", {"float16"},
       {128, 192, 64}, "pingpong", 5, 222208, matmul::matmul_grouped_sm90_f16_128x192x64_pingpong_s5_kernel},
      {"matmul_grouped_sm90_f16_128x128x64_pingpong_s6", "matmul", "sm90", {"float16"},
       {128, 128, 64}, "pingpong", 6, 230400, matmul::matmul_grouped_sm90_f16_128x128x64_pingpong_s6_kernel},
      {"matmul_grouped_sm90_f16_64x256x64_pingpong_s5", "matmul", "sm90", {"float16"},
       {64, 256, 64}, "pingpong", 5, 222208, matmul::matmul_grouped_sm90_f16_64x256x64_pingpong_s5_kernel},
      {"matmul_grouped_sm90_f16_64x128x64_pingpong_s8", "matmul", "sm90", {"float16"},
       {64, 128, 64}, "pingpong", 8, 230400, matmul::matmul_grouped_sm90_f16_64x128x64_pingpong_s8_kernel},
      {"matmul_wgmma_sm90_i8_128x256x128_coop_s4", "matmul", "sm90", {"int8"},
       {128, 256, 128}, "coop", 4, 230400, matmul::matmul_wgmma_sm90_i8_128x256x128_coop_s4_kernel},
      {"matmul_wgmma_sm90_i8_128x128x128_pingpong_s6", "matmul", "sm90", {"int8"},
       {128, 128, 128}, "pingpong", 6, 230400, matmul::matmul_wgmma_sm90_i8_128x128x128_pingpong_s6_kernel},
      {"matmul_wgmma_sm90_i8_64x128x128_pingpong_s8", "matmul", "sm90", {"int8"},
       {64, 128, 128}, "pingpong", 8, 230400, matmul::matmul_wgmma_sm90_i8_64x128x128_pingpong_s8_kernel},
      {"matmul_wgmma_sm90_fp8fast_128x256x128_coop_s4", "matmul", "sm90", {"float8_e4m3fn", "float8_e5m2"},
       {128, 256, 128}, "coop", 4, 230400, matmul::matmul_wgmma_sm90_fp8fast_128x256x128_coop_s4_kernel},
      {"matmul_wgmma_sm90_fp8fast_128x128x128_pingpong_s6", "matmul", "sm90", {"float8_e4m3fn", "float8_e5m2"},
       {128, 128, 128}, "pingpong", 6, 230400, matmul::matmul_wgmma_sm90_fp8fast_128x128x128_pingpong_s6_kernel},
      {"matmul_wgmma_sm90_fp8fast_64x128x128_pingpong_s8", "matmul", "sm90", {"float8_e4m3fn", "float8_e5m2"},
       {64, 128, 128}, "pingpong", 8, 230400, matmul::matmul_wgmma_sm90_fp8fast_64x128x128_pingpong_s8_kernel},
      {"matmul_wgmma_sm90_tf32_128x256x32_coop_s4", "matmul", "sm90", {"float32"},
       {128, 256, 32}, "coop", 4, 197632, matmul::matmul_wgmma_sm90_tf32_128x256x32_coop_s4_kernel},
      {"matmul_wgmma_sm90_tf32_128x128x32_pingpong_s6", "matmul", "sm90", {"float32"},
       {128, 128, 32}, "pingpong", 6, 197632, matmul::matmul_wgmma_sm90_tf32_128x128x32_pingpong_s6_kernel},
      {"matmul_wgmma_sm90_tf32_64x128x32_pingpong_s8", "matmul", "sm90", {"float32"},
       {64, 128, 32}, "pingpong", 8, 197632, matmul::matmul_wgmma_sm90_tf32_64x128x32_pingpong_s8_kernel},
      {"matmul_wgmma_sm90_i8_128x192x128_pingpong_s5", "matmul", "sm90", {"int8"},
       {128, 192, 128}, "pingpong", 5, 222208, matmul::matmul_wgmma_sm90_i8_128x192x128_pingpong_s5_kernel},
      {"matmul_wgmma_sm90_fp8fast_128x192x128_pingpong_s5", "matmul", "sm90", {"float8_e4m3fn", "float8_e5m2"},
       {128, 192, 128}, "pingpong", 5, 222208, matmul::matmul_wgmma_sm90_fp8fast_128x192x128_pingpong_s5_kernel},
      {"matmul_wgmma_sm90_tf32_64x256x32_pingpong_s5", "matmul", "sm90", {"float32"},
       {64, 256, 32}, "pingpong", 5, 205824, matmul::matmul_wgmma_sm90_tf32_64x256x32_pingpong_s5_kernel},
      {"matmul_wgmma_sm90_fp8_256x128x128_coop_s4", "matmul", "sm90", {"float8_e4m3fn", "float8_e5m2"},
       {256, 128, 128}, "coop", 4, 230400, matmul::matmul_wgmma_sm90_fp8_256x128x128_coop_s4_kernel},
      {"matmul_wgmma_sm90_fp8_128x128x128_coop_s6", "matmul", "sm90", {"float8_e4m3fn", "float8_e5m2"},
       {128, 128, 128}, "coop", 6, 230400, matmul::matmul_wgmma_sm90_fp8_128x128x128_coop_s6_kernel},
      {"matmul_wgmma_sm90_fp8_128x64x128_coop_s8", "matmul", "sm90", {"float8_e4m3fn", "float8_e5m2"},
       {128, 64, 128}, "coop", 8, 214016, matmul::matmul_wgmma_sm90_fp8_128x64x128_coop_s8_kernel},
      {"matmul_wgmma_sm90_tf32x3_128x128x32_coop_s4", "matmul", "sm90", {"float32"},
       {128, 128, 32}, "coop", 4, 197632, matmul::matmul_wgmma_sm90_tf32x3_128x128x32_coop_s4_kernel},
      {"matmul_wgmma_sm90_tf32x3_128x96x32_coop_s5", "matmul", "sm90", {"float32"},
       {128, 96, 32}, "coop", 5, 205824, matmul::matmul_wgmma_sm90_tf32x3_128x96x32_coop_s5_kernel},
      {"matmul_wgmma_sm90_tf32x3_128x64x32_coop_s6", "matmul", "sm90", {"float32"},
       {128, 64, 32}, "coop", 6, 197632, matmul::matmul_wgmma_sm90_tf32x3_128x64x32_coop_s6_kernel},
      {"matmul_wgmma_sm90_tf32x3_128x32x32_coop_s9", "matmul", "sm90", {"float32"},
       {128, 32, 32}, "coop", 9, 222208, matmul::matmul_wgmma_sm90_tf32x3_128x32x32_coop_s9_kernel},
      {"matmul_wgmma_sm90_i8_64x64x128_solo_s12", "matmul", "sm90", {"int8"},
       {64, 64, 128}, "solo", 12, 205824, matmul::matmul_wgmma_sm90_i8_64x64x128_solo_s12_kernel},
      {"matmul_wgmma_sm90_i8_64x16x128_solo_s10", "matmul", "sm90", {"int8"},
       {64, 16, 128}, "solo", 10, 105472, matmul::matmul_wgmma_sm90_i8_64x16x128_solo_s10_kernel},
      {"matmul_wgmma_sm90_fp8_64x64x128_solo_s12", "matmul", "sm90", {"float8_e4m3fn", "float8_e5m2"},
       {64, 64, 128}, "solo", 12, 205824, matmul::matmul_wgmma_sm90_fp8_64x64x128_solo_s12_kernel},
      {"matmul_wgmma_sm90_fp8_64x16x128_solo_s10", "matmul", "sm90", {"float8_e4m3fn", "float8_e5m2"},
       {64, 16, 128}, "solo", 10, 105472, matmul::matmul_wgmma_sm90_fp8_64x16x128_solo_s10_kernel},
      {"matmul_wgmma_sm90_tf32_64x64x32_solo_s12", "matmul", "sm90", {"float32"},
       {64, 64, 32}, "solo", 12, 197632, matmul::matmul_wgmma_sm90_tf32_64x64x32_solo_s12_kernel},
      {"matmul_wgmma_sm90_tf32_64x16x32_solo_s10", "matmul", "sm90", {"float32"},
       {64, 16, 32}, "solo", 10, 103424, matmul::matmul_wgmma_sm90_tf32_64x16x32_solo_s10_kernel},
      {"matmul_wgmma_sm90_i8_64x32x128_solo_s16", "matmul", "sm90", {"int8"},
       {64, 32, 128}, "solo", 16, 201728, matmul::matmul_wgmma_sm90_i8_64x32x128_solo_s16_kernel},
      {"matmul_wgmma_sm90_fp8_64x32x128_solo_s16", "matmul", "sm90", {"float8_e4m3fn", "float8_e5m2"},
       {64, 32, 128}, "solo", 16, 201728, matmul::matmul_wgmma_sm90_fp8_64x32x128_solo_s16_kernel},
      {"matmul_wgmma_sm90_tf32x3_128x16x32_coop_s10", "matmul", "sm90", {"float32"},
       {128, 16, 32}, "coop", 10, 205824, matmul::matmul_wgmma_sm90_tf32x3_128x16x32_coop_s10_kernel},
      {"matmul_mma_sm80_bf16_128x256x32_w2x4_s4", "matmul", "portable", {"bfloat16"},
       {128, 256, 32}, "multistage", 4, 98304, matmul::matmul_mma_sm80_bf16_128x256x32_w2x4_s4_kernel},
      {"matmul_mma_sm80_bf16_128x128x64_w2x2_s3", "matmul", "portable", {"bfloat16"},
       {128, 128, 64}, "multistage", 3, 98304, matmul::matmul_mma_sm80_bf16_128x128x64_w2x2_s3_kernel},
      {"matmul_mma_sm80_bf16_128x128x32_w2x2_s3", "matmul", "portable", {"bfloat16"},
       {128, 128, 32}, "multistage", 3, 49152, matmul::matmul_mma_sm80_bf16_128x128x32_w2x2_s3_kernel},
      {"matmul_mma_sm80_bf16_64x64x64_w2x2_s3", "matmul", "portable", {"bfloat16"},
       {64, 64, 64}, "multistage", 3, 49152, matmul::matmul_mma_sm80_bf16_64x64x64_w2x2_s3_kernel},
      {"matmul_mma_sm80_bf16_16x64x64_w1x4_s4", "matmul", "portable", {"bfloat16"},
       {16, 64, 64}, "multistage", 4, 40960, matmul::matmul_mma_sm80_bf16_16x64x64_w1x4_s4_kernel},
      {"matmul_mma_sm80_f16_128x256x32_w2x4_s4", "matmul", "portable", {"float16"},
       {128, 256, 32}, "multistage", 4, 98304, matmul::matmul_mma_sm80_f16_128x256x32_w2x4_s4_kernel},
      {"matmul_mma_sm80_f16_128x128x64_w2x2_s3", "matmul", "portable", {"float16"},
       {128, 128, 64}, "multistage", 3, 98304, matmul::matmul_mma_sm80_f16_128x128x64_w2x2_s3_kernel},
      {"matmul_mma_sm80_f16_128x128x32_w2x2_s3", "matmul", "portable", {"float16"},
       {128, 128, 32}, "multistage", 3, 49152, matmul::matmul_mma_sm80_f16_128x128x32_w2x2_s3_kernel},
      {"matmul_mma_sm80_f16_64x64x64_w2x2_s3", "matmul", "portable", {"float16"},
       {64, 64, 64}, "multistage", 3, 49152, matmul::matmul_mma_sm80_f16_64x64x64_w2x2_s3_kernel},
      {"matmul_mma_sm80_f16_16x64x64_w1x4_s4", "matmul", "portable", {"float16"},
       {16, 64, 64}, "multistage", 4, 40960, matmul::matmul_mma_sm80_f16_16x64x64_w1x4_s4_kernel},
      {"matmul_mma_sm80_i8_128x128x64_w2x2_s3", "matmul", "portable", {"int8"},
       {128, 128, 64}, "multistage", 3, 49152, matmul::matmul_mma_sm80_i8_128x128x64_w2x2_s3_kernel},
      {"matmul_mma_sm80_i8_32x64x128_w1x4_s4", "matmul", "portable", {"int8"},
       {32, 64, 128}, "multistage", 4, 49152, matmul::matmul_mma_sm80_i8_32x64x128_w1x4_s4_kernel},
      {"matmul_mma_sm80_fp8_128x64x64_w2x2_s3", "matmul", "portable", {"float8_e4m3fn", "float8_e5m2"},
       {128, 64, 64}, "multistage", 3, 36864, matmul::matmul_mma_sm80_fp8_128x64x64_w2x2_s3_kernel},
      {"matmul_mma_sm80_fp8_32x64x128_w1x4_s4", "matmul", "portable", {"float8_e4m3fn", "float8_e5m2"},
       {32, 64, 128}, "multistage", 4, 49152, matmul::matmul_mma_sm80_fp8_32x64x128_w1x4_s4_kernel},
      {"matmul_mma_sm80_tf32_128x128x16_w2x2_s3", "matmul", "portable", {"float32"},
       {128, 128, 16}, "multistage", 3, 49152, matmul::matmul_mma_sm80_tf32_128x128x16_w2x2_s3_kernel},
      {"matmul_mma_sm80_tf32_32x64x32_w1x4_s4", "matmul", "portable", {"float32"},
       {32, 64, 32}, "multistage", 4, 49152, matmul::matmul_mma_sm80_tf32_32x64x32_w1x4_s4_kernel},
      {"max_pool_window", "max_pool", "portable", {"bfloat16", "float16", "float32", "float64"},
       {256}, "window", 1, 0, max_pool::max_pool_window_kernel},
      {"msa_composed", "msa", "portable", {"bfloat16", "float16", "float32", "float64"},
       {128}, "composed", 1, 0, msa::msa_composed_kernel},
      {"pairwise_grad_composed", "pairwise_grad", "portable", {"bfloat16", "float16", "float32", "float64"},
       {128}, "composed", 1, 0, pairwise_grad::pairwise_grad_composed_kernel},
      {"pairwise_grad_simt", "pairwise_grad", "portable", {"bfloat16", "float16", "float32"},
       {256}, "simt", 1, 0, pairwise_grad::pairwise_grad_simt_kernel},
      {"pairwise_grad_wgmma_sm90_bf16_64x128_w3_s10", "pairwise_grad", "sm90", {"bfloat16", "float32"},
       {64, 128}, "fused", 10, 183296, pairwise_grad::pairwise_grad_wgmma_sm90_bf16_64x128_w3_s10_kernel},
      {"pairwise_grad_wgmma_sm90_f16_64x128_w2_s10", "pairwise_grad", "sm90", {"float16", "float32"},
       {64, 128}, "fused", 10, 184320, pairwise_grad::pairwise_grad_wgmma_sm90_f16_64x128_w2_s10_kernel},
      {"pairwise_grad_wgmma_sm90_bf16_64x256_w2_s5", "pairwise_grad", "sm90", {"bfloat16", "float32"},
       {64, 256}, "fused", 5, 177152, pairwise_grad::pairwise_grad_wgmma_sm90_bf16_64x256_w2_s5_kernel},
      {"pairwise_grad_mma_sm80_bf16_64x128_w2_s4", "pairwise_grad", "portable", {"bfloat16", "float32"},
       {64, 128}, "fused", 4, 77824, pairwise_grad::pairwise_grad_mma_sm80_bf16_64x128_w2_s4_kernel},
      {"pairwise_grad_wgmma_sm90_f16_64x256_w2_s5", "pairwise_grad", "sm90", {"float16", "float32"},
       {64, 256}, "fused", 5, 180224, pairwise_grad::pairwise_grad_wgmma_sm90_f16_64x256_w2_s5_kernel},
      {"pairwise_grad_mma_sm80_f16_64x128_w2_s4", "pairwise_grad", "portable", {"float16", "float32"},
       {64, 128}, "fused", 4, 79872, pairwise_grad::pairwise_grad_mma_sm80_f16_64x128_w2_s4_kernel},
      {"pointwise_map_bf16", "pointwise", "portable", {"bfloat16"},
       {256}, "map", 1, 0, pointwise::pointwise_map_bf16_kernel},
      {"pointwise_mix_bf16", "pointwise", "portable", {"bfloat16"},
       {256}, "mix", 1, 0, pointwise::pointwise_mix_bf16_kernel},
      {"pointwise_map_f16", "pointwise", "portable", {"float16"},
       {256}, "map", 1, 0, pointwise::pointwise_map_f16_kernel},
      {"pointwise_mix_f16", "pointwise", "portable", {"float16"},
       {256}, "mix", 1, 0, pointwise::pointwise_mix_f16_kernel},
      {"pointwise_map_f32", "pointwise", "portable", {"float32"},
       {256}, "map", 1, 0, pointwise::pointwise_map_f32_kernel},
      {"pointwise_mix_f32", "pointwise", "portable", {"float32"},
       {256}, "mix", 1, 0, pointwise::pointwise_mix_f32_kernel},
      {"pointwise_map_f64", "pointwise", "portable", {"float64"},
       {256}, "map", 1, 0, pointwise::pointwise_map_f64_kernel},
      {"pointwise_mix_f64", "pointwise", "portable", {"float64"},
       {256}, "mix", 1, 0, pointwise::pointwise_mix_f64_kernel},
      {"pointwise_map_i8", "pointwise", "portable", {"int8"},
       {256}, "map", 1, 0, pointwise::pointwise_map_i8_kernel},
      {"pointwise_map_i16", "pointwise", "portable", {"int16"},
       {256}, "map", 1, 0, pointwise::pointwise_map_i16_kernel},
      {"pointwise_map_i32", "pointwise", "portable", {"int32"},
       {256}, "map", 1, 0, pointwise::pointwise_map_i32_kernel},
      {"pointwise_map_i64", "pointwise", "portable", {"int64"},
       {256}, "map", 1, 0, pointwise::pointwise_map_i64_kernel},
      {"pointwise_map_u8", "pointwise", "portable", {"uint8"},
       {256}, "map", 1, 0, pointwise::pointwise_map_u8_kernel},
      {"pointwise_map_boolean", "pointwise", "portable", {"bool"},
       {256}, "map", 1, 0, pointwise::pointwise_map_boolean_kernel},
      {"pointwise_compiled", "pointwise", "portable", {"bfloat16", "float16", "float32", "float64"},
       {256}, "compiled", 1, 0, pointwise::pointwise_compiled_kernel},
      {"projection_composed", "projection", "portable", {"bfloat16", "float16", "float32", "float64"},
       {128}, "composed", 1, 0, projection::projection_composed_kernel},
      {"projection_wgmma_sm90_bf16_64x64_w4", "projection", "sm90", {"bfloat16", "float32"},
       {64, 64}, "resident", 1, 62464, projection::projection_wgmma_sm90_bf16_64x64_w4_kernel},
      {"projection_wgmma_sm90_bf16_64x128_w4", "projection", "sm90", {"bfloat16", "float32"},
       {64, 128}, "resident", 1, 221184, projection::projection_wgmma_sm90_bf16_64x128_w4_kernel},
      {"projection_wgmma_sm90_bf16_64x256_w3", "projection", "sm90", {"bfloat16", "float32"},
       {64, 256}, "resident", 1, 232448, projection::projection_wgmma_sm90_bf16_64x256_w3_kernel},
      {"projection_mma_sm80_bf16_64x128_w3", "projection", "portable", {"bfloat16", "float32"},
       {64, 128}, "resident", 1, 101376, projection::projection_mma_sm80_bf16_64x128_w3_kernel},
      {"projection_mma_sm80_bf16_64x256_w2", "projection", "portable", {"bfloat16", "float32"},
       {64, 256}, "resident", 1, 101376, projection::projection_mma_sm80_bf16_64x256_w2_kernel},
      {"projection_wgmma_sm90_f16_64x64_w4", "projection", "sm90", {"float16", "float32"},
       {64, 64}, "resident", 1, 62464, projection::projection_wgmma_sm90_f16_64x64_w4_kernel},
      {"projection_wgmma_sm90_f16_64x128_w4", "projection", "sm90", {"float16", "float32"},
       {64, 128}, "resident", 1, 221184, projection::projection_wgmma_sm90_f16_64x128_w4_kernel},
      {"projection_wgmma_sm90_f16_64x256_w2", "projection", "sm90", {"float16", "float32"},
       {64, 256}, "resident", 1, 232448, projection::projection_wgmma_sm90_f16_64x256_w2_kernel},
      {"projection_mma_sm80_f16_64x128_w3", "projection", "portable", {"float16", "float32"},
       {64, 128}, "resident", 1, 101376, projection::projection_mma_sm80_f16_64x128_w3_kernel},
      {"projection_mma_sm80_f16_64x256_w2", "projection", "portable", {"float16", "float32"},
       {64, 256}, "resident", 1, 101376, projection::projection_mma_sm80_f16_64x256_w2_kernel},
      {"projection_wgmma_sm90_f16x2_64x256_w4", "projection", "sm90", {"float32"},
       {64, 256}, "resident", 1, 232448, projection::projection_wgmma_sm90_f16x2_64x256_w4_kernel},
      {"projection_mma_sm80_f16x2_64x256_w2", "projection", "portable", {"float32"},
       {64, 256}, "resident", 1, 101376, projection::projection_mma_sm80_f16x2_64x256_w2_kernel},
      {"quantize_held", "quantize", "portable", {"bfloat16", "float16", "float32"},
       {256}, "held", 1, 0, quantize::quantize_held_kernel},
      {"self_attention_composed", "self_attention", "portable", {"bfloat16", "float16", "float32", "float64"},
       {128}, "composed", 1, 0, self_attention::self_attention_composed_kernel},
      {"transition_composed", "transition", "portable", {"bfloat16", "float16", "float32", "float64"},
       {128}, "composed", 1, 0, transition::transition_composed_kernel},
      {"transition_wgmma_sm90_bf16_64x64_w4_s12", "transition", "sm90", {"bfloat16", "float32"},
       {64, 64}, "fused", 12, 105472, transition::transition_wgmma_sm90_bf16_64x64_w4_s12_kernel},
      {"transition_wgmma_sm90_bf16_64x128_w3_s12", "transition", "sm90", {"bfloat16", "float32"},
       {64, 128}, "fused", 12, 204800, transition::transition_wgmma_sm90_bf16_64x128_w3_s12_kernel},
      {"transition_wgmma_sm90_bf16_64x256_w2_s5", "transition", "sm90", {"bfloat16", "float32"},
       {64, 256}, "fused", 5, 201728, transition::transition_wgmma_sm90_bf16_64x256_w2_s5_kernel},
      {"transition_mma_sm80_bf16_64x64_w3_s8", "transition", "portable", {"bfloat16", "float32"},
       {64, 64}, "fused", 8, 70656, transition::transition_mma_sm80_bf16_64x64_w3_s8_kernel},
      {"transition_mma_sm80_bf16_64x128_w2_s4", "transition", "portable", {"bfloat16", "float32"},
       {64, 128}, "fused", 4, 69632, transition::transition_mma_sm80_bf16_64x128_w2_s4_kernel},
      {"transition_mma_sm80_bf16_64x256_w2_s2", "transition", "portable", {"bfloat16", "float32"},
       {64, 256}, "fused", 2, 94208, transition::transition_mma_sm80_bf16_64x256_w2_s2_kernel},
      {"transition_wgmma_sm90_f16_64x64_w4_s12", "transition", "sm90", {"float16", "float32"},
       {64, 64}, "fused", 12, 111616, transition::transition_wgmma_sm90_f16_64x64_w4_s12_kernel},
      {"transition_wgmma_sm90_f16_64x128_w3_s12", "transition", "sm90", {"float16", "float32"},
       {64, 128}, "fused", 12, 210944, transition::transition_wgmma_sm90_f16_64x128_w3_s12_kernel},
      {"transition_wgmma_sm90_f16_64x256_w2_s5", "transition", "sm90", {"float16", "float32"},
       {64, 256}, "fused", 5, 204800, transition::transition_wgmma_sm90_f16_64x256_w2_s5_kernel},
      {"transition_mma_sm80_f16_64x64_w3_s8", "transition", "portable", {"float16", "float32"},
       {64, 64}, "fused", 8, 74752, transition::transition_mma_sm80_f16_64x64_w3_s8_kernel},
      {"transition_mma_sm80_f16_64x128_w2_s4", "transition", "portable", {"float16", "float32"},
       {64, 128}, "fused", 4, 71680, transition::transition_mma_sm80_f16_64x128_w2_s4_kernel},
      {"transition_mma_sm80_f16_64x256_w2_s2", "transition", "portable", {"float16", "float32"},
       {64, 256}, "fused", 2, 95232, transition::transition_mma_sm80_f16_64x256_w2_s2_kernel},
      {"transition_wgmma_sm90_f16x2_64x64_w3_s12", "transition", "sm90", {"float32"},
       {64, 64}, "fused", 12, 209920, transition::transition_wgmma_sm90_f16x2_64x64_w3_s12_kernel},
      {"transition_wgmma_sm90_f16x2_64x128_w2_s12", "transition", "sm90", {"float32"},
       {64, 128}, "fused", 12, 209920, transition::transition_wgmma_sm90_f16x2_64x128_w2_s12_kernel},
      {"transition_wgmma_sm90_f16x2_64x256_w2_s5", "transition", "sm90", {"float32"},
       {64, 256}, "fused", 5, 219136, transition::transition_wgmma_sm90_f16x2_64x256_w2_s5_kernel},
      {"transition_mma_sm80_f16x2_64x64_w2_s5", "transition", "portable", {"float32"},
       {64, 64}, "fused", 5, 88064, transition::transition_mma_sm80_f16x2_64x64_w2_s5_kernel},
      {"transition_mma_sm80_f16x2_64x128_w2_s5", "transition", "portable", {"float32"},
       {64, 128}, "fused", 5, 88064, transition::transition_mma_sm80_f16x2_64x128_w2_s5_kernel},
      {"transition_mma_sm80_f16x2_64x256_w1_s2", "transition", "portable", {"float32"},
       {64, 256}, "fused", 2, 101376, transition::transition_mma_sm80_f16x2_64x256_w1_s2_kernel},
      {"trimul_plain", "trimul", "portable", {"bfloat16", "float16", "float32", "float64"},
       {16, 128, 128}, "plain", 1, 16640, trimul::trimul_plain_kernel},
      {"trimul_wgmma_sm90_bf16_64x64x64_fused_w4x4", "trimul", "sm90", {"bfloat16", "float32"},
       {64, 64, 64}, "fused", 1, 68608, trimul::trimul_wgmma_sm90_bf16_64x64x64_fused_w4x4_kernel},
      {"trimul_wgmma_sm90_bf16_64x64x128_fused_w4x3", "trimul", "sm90", {"bfloat16", "float32"},
       {64, 64, 128}, "fused", 1, 103424, trimul::trimul_wgmma_sm90_bf16_64x64x128_fused_w4x3_kernel},
      {"trimul_wgmma_sm90_bf16_64x128x128_fused_w4x3", "trimul", "sm90", {"bfloat16", "float32"},
       {64, 128, 128}, "fused", 1, 169984, trimul::trimul_wgmma_sm90_bf16_64x128x128_fused_w4x3_kernel},
      {"trimul_wgmma_sm90_bf16_64x128x128_stored_w4x3", "trimul", "sm90", {"bfloat16", "float32"},
       {64, 128, 128}, "stored", 1, 203776, trimul::trimul_wgmma_sm90_bf16_64x128x128_stored_w4x3_kernel},
      {"trimul_wgmma_sm90_bf16_64x256x128_stored_w3x3", "trimul", "sm90", {"bfloat16", "float32"},
       {64, 256, 128}, "stored", 1, 232448, trimul::trimul_wgmma_sm90_bf16_64x256x128_stored_w3x3_kernel},
      {"trimul_wgmma_sm90_bf16_64x256x256_stored_w3x2", "trimul", "sm90", {"bfloat16", "float32"},
       {64, 256, 256}, "stored", 1, 232448, trimul::trimul_wgmma_sm90_bf16_64x256x256_stored_w3x2_kernel},
      {"trimul_wgmma_sm90_bf16_64x384x128_stored_w2x3", "trimul", "sm90", {"bfloat16", "float32"},
       {64, 384, 128}, "stored", 1, 232448, trimul::trimul_wgmma_sm90_bf16_64x384x128_stored_w2x3_kernel},
      {"trimul_wgmma_sm90_bf16_64x384x256_stored_w2x2", "trimul", "sm90", {"bfloat16", "float32"},
       {64, 384, 256}, "stored", 1, 232448, trimul::trimul_wgmma_sm90_bf16_64x384x256_stored_w2x2_kernel},
      {"trimul_wgmma_sm90_bf16_64x768x128_stored_w4x3", "trimul", "sm90", {"bfloat16", "float32"},
       {64, 768, 128}, "stored", 1, 232448, trimul::trimul_wgmma_sm90_bf16_64x768x128_stored_w4x3_kernel},
      {"trimul_wgmma_sm90_bf16_64x1024x1024_streamed_w4x3", "trimul", "sm90", {"bfloat16", "float32"},
       {64, 1024, 1024}, "streamed", 1, 232448, trimul::trimul_wgmma_sm90_bf16_64x1024x1024_streamed_w4x3_kernel},
      {"trimul_wgmma_sm90_f16_64x64x64_fused_w4x4", "trimul", "sm90", {"float16", "float32"},
       {64, 64, 64}, "fused", 1, 68608, trimul::trimul_wgmma_sm90_f16_64x64x64_fused_w4x4_kernel},
      {"trimul_wgmma_sm90_f16_64x64x128_fused_w4x3", "trimul", "sm90", {"float16", "float32"},
       {64, 64, 128}, "fused", 1, 103424, trimul::trimul_wgmma_sm90_f16_64x64x128_fused_w4x3_kernel},
      {"trimul_wgmma_sm90_f16_64x128x128_fused_w4x3", "trimul", "sm90", {"float16", "float32"},
       {64, 128, 128}, "fused", 1, 169984, trimul::trimul_wgmma_sm90_f16_64x128x128_fused_w4x3_kernel},
      {"trimul_wgmma_sm90_f16_64x128x128_stored_w4x3", "trimul", "sm90", {"float16", "float32"},
       {64, 128, 128}, "stored", 1, 203776, trimul::trimul_wgmma_sm90_f16_64x128x128_stored_w4x3_kernel},
      {"trimul_wgmma_sm90_f16_64x256x128_stored_w3x3", "trimul", "sm90", {"float16", "float32"},
       {64, 256, 128}, "stored", 1, 232448, trimul::trimul_wgmma_sm90_f16_64x256x128_stored_w3x3_kernel},
      {"trimul_wgmma_sm90_f16_64x256x256_stored_w3x2", "trimul", "sm90", {"float16", "float32"},
       {64, 256, 256}, "stored", 1, 232448, trimul::trimul_wgmma_sm90_f16_64x256x256_stored_w3x2_kernel},
      {"trimul_wgmma_sm90_f16_64x384x128_stored_w2x3", "trimul", "sm90", {"float16", "float32"},
       {64, 384, 128}, "stored", 1, 232448, trimul::trimul_wgmma_sm90_f16_64x384x128_stored_w2x3_kernel},
      {"trimul_wgmma_sm90_f16_64x384x256_stored_w2x2", "trimul", "sm90", {"float16", "float32"},
       {64, 384, 256}, "stored", 1, 232448, trimul::trimul_wgmma_sm90_f16_64x384x256_stored_w2x2_kernel},
      {"trimul_wgmma_sm90_f16_64x768x128_stored_w4x3", "trimul", "sm90", {"float16", "float32"},
       {64, 768, 128}, "stored", 1, 232448, trimul::trimul_wgmma_sm90_f16_64x768x128_stored_w4x3_kernel},
      {"trimul_wgmma_sm90_f16_64x1024x1024_streamed_w4x3", "trimul", "sm90", {"float16", "float32"},
       {64, 1024, 1024}, "streamed", 1, 232448, trimul::trimul_wgmma_sm90_f16_64x1024x1024_streamed_w4x3_kernel},
      {"trimul_wgmma_sm90_f16x2_64x768x768_streamed_w4x3", "trimul", "sm90", {"float32"},
       {64, 768, 768}, "streamed", 1, 232448, trimul::trimul_wgmma_sm90_f16x2_64x768x768_streamed_w4x3_kernel},
      {"trimul_mma_sm80_bf16_64x64x64_fused_w3x3", "trimul", "portable", {"bfloat16", "float32"},
       {64, 64, 64}, "fused", 1, 60416, trimul::trimul_mma_sm80_bf16_64x64x64_fused_w3x3_kernel},
      {"trimul_mma_sm80_bf16_64x128x128_stored_w3x3", "trimul", "portable", {"bfloat16", "float32"},
       {64, 128, 128}, "stored", 1, 101376, trimul::trimul_mma_sm80_bf16_64x128x128_stored_w3x3_kernel},
      {"trimul_mma_sm80_bf16_64x256x256_stored_w2x1", "trimul", "portable", {"bfloat16", "float32"},
       {64, 256, 256}, "stored", 1, 101376, trimul::trimul_mma_sm80_bf16_64x256x256_stored_w2x1_kernel},
      {"trimul_mma_sm80_bf16_64x512x512_streamed_w2x2", "trimul", "portable", {"bfloat16", "float32"},
       {64, 512, 512}, "streamed", 1, 101376, trimul::trimul_mma_sm80_bf16_64x512x512_streamed_w2x2_kernel},
      {"trimul_mma_sm80_f16_64x64x64_fused_w3x3", "trimul", "portable", {"float16", "float32"},
       {64, 64, 64}, "fused", 1, 60416, trimul::trimul_mma_sm80_f16_64x64x64_fused_w3x3_kernel},
      {"trimul_mma_sm80_f16_64x128x128_stored_w3x3", "trimul", "portable", {"float16", "float32"},
       {64, 128, 128}, "stored", 1, 101376, trimul::trimul_mma_sm80_f16_64x128x128_stored_w3x3_kernel},
      {"trimul_mma_sm80_f16_64x256x256_stored_w2x1", "trimul", "portable", {"float16", "float32"},
       {64, 256, 256}, "stored", 1, 101376, trimul::trimul_mma_sm80_f16_64x256x256_stored_w2x1_kernel},
      {"trimul_mma_sm80_f16_64x512x512_streamed_w2x2", "trimul", "portable", {"float16", "float32"},
       {64, 512, 512}, "streamed", 1, 101376, trimul::trimul_mma_sm80_f16_64x512x512_streamed_w2x2_kernel},
      {"trimul_mma_sm80_f16_64x128x128_fused_w3x2", "trimul", "portable", {"float16", "float32"},
       {64, 128, 128}, "fused", 1, 101376, trimul::trimul_mma_sm80_f16_64x128x128_fused_w3x2_kernel},
      {"trimul_grad_composed", "trimul_grad", "portable", {"bfloat16", "float16", "float32", "float64"},
       {128}, "composed", 1, 0, trimul_grad::trimul_grad_composed_kernel},
      {"trimul_grad_wgmma_sm90_bf16_64x64_held", "trimul_grad", "sm90", {"bfloat16", "float32"},
       {64, 64}, "held", 1, 100352, trimul_grad::trimul_grad_wgmma_sm90_bf16_64x64_held_kernel},
      {"trimul_grad_wgmma_sm90_bf16_64x128_held", "trimul_grad", "sm90", {"bfloat16", "float32"},
       {64, 128}, "held", 1, 232448, trimul_grad::trimul_grad_wgmma_sm90_bf16_64x128_held_kernel},
      {"trimul_grad_wgmma_sm90_bf16_64x256_sliced", "trimul_grad", "sm90", {"bfloat16", "float32"},
       {64, 256}, "sliced", 1, 214016, trimul_grad::trimul_grad_wgmma_sm90_bf16_64x256_sliced_kernel},
      {"trimul_grad_wgmma_sm90_f16_64x128_w3_s8", "trimul_grad", "sm90", {"float16", "float32"},
       {64, 128}, "streamed", 8, 153600, trimul_grad::trimul_grad_wgmma_sm90_f16_64x128_w3_s8_kernel},
      {"trimul_grad_wgmma_sm90_f16_64x256_w2_s5", "trimul_grad", "sm90", {"float16", "float32"},
       {64, 256}, "streamed", 5, 180224, trimul_grad::trimul_grad_wgmma_sm90_f16_64x256_w2_s5_kernel},
      {"trimul_grad_mma_sm80_bf16_64x128_w2_s4", "trimul_grad", "portable", {"bfloat16", "float32"},
       {64, 128}, "streamed", 4, 77824, trimul_grad::trimul_grad_mma_sm80_bf16_64x128_w2_s4_kernel},
      {"trimul_grad_mma_sm80_f16_64x128_w2_s4", "trimul_grad", "portable", {"float16", "float32"},
       {64, 128}, "streamed", 4, 79872, trimul_grad::trimul_grad_mma_sm80_f16_64x128_w2_s4_kernel},
  };
  static const std::vector<Variant> table = [] {
    std::vector<Variant> found;
    for (const auto& row : rows) {
      found.push_back({row.name, row.op, row.architecture, {row.dtypes.begin(), row.dtypes.end()},
                       row.tile, row.schedule, row.stages, row.shared_bytes, row.kernel});
    }
    return found;
  }();
  return table;
}
