// Generated from templates/matmul/wgmma.cu.j2 by `python -m codegen`. Do not edit.
#include "matmul/wgmma.cuh"

namespace cudakern::matmul {

using cute::Int;

struct matmul_wgmma_sm90_bf16_64x64x128_pingpong_s6
    : Wgmma<Tiling<Arithmetic::bf16, cute::Shape<Int<64>, Int<64>, Int<128>>,
                   sm90::Schedule::pingpong, /*stages=*/6>,
            /*store buffers=*/1> {};

const Kernel& matmul_wgmma_sm90_bf16_64x64x128_pingpong_s6_kernel() {
  return wgmma_kernel<matmul_wgmma_sm90_bf16_64x64x128_pingpong_s6, /*shared bytes=*/214016>();
}

struct matmul_wgmma_sm90_f16_64x64x128_pingpong_s6
    : Wgmma<Tiling<Arithmetic::f16, cute::Shape<Int<64>, Int<64>, Int<128>>,
                   sm90::Schedule::pingpong, /*stages=*/6>,
            /*store buffers=*/1> {};

const Kernel& matmul_wgmma_sm90_f16_64x64x128_pingpong_s6_kernel() {
  return wgmma_kernel<matmul_wgmma_sm90_f16_64x64x128_pingpong_s6, /*shared bytes=*/214016>();
}

}  // namespace cudakern::matmul
