// Generated from templates/matmul/wgmma.cu.j2 by `python -m codegen`. Do not edit.
#include "matmul/wgmma.cuh"

namespace cudakern::matmul {

using cute::Int;

struct matmul_wgmma_sm90_bf16_128x128x64_pingpong_s6
    : Wgmma<Tiling<Arithmetic::bf16, cute::Shape<Int<128>, Int<128>, Int<64>>,
                   sm90::Schedule::pingpong, /*stages=*/6>,
            /*store buffers=*/2> {};

const Kernel& matmul_wgmma_sm90_bf16_128x128x64_pingpong_s6_kernel() {
  return wgmma_kernel<matmul_wgmma_sm90_bf16_128x128x64_pingpong_s6, /*shared bytes=*/230400>();
}

struct matmul_wgmma_sm90_f16_128x128x64_pingpong_s6
    : Wgmma<Tiling<Arithmetic::f16, cute::Shape<Int<128>, Int<128>, Int<64>>,
                   sm90::Schedule::pingpong, /*stages=*/6>,
            /*store buffers=*/2> {};

const Kernel& matmul_wgmma_sm90_f16_128x128x64_pingpong_s6_kernel() {
  return wgmma_kernel<matmul_wgmma_sm90_f16_128x128x64_pingpong_s6, /*shared bytes=*/230400>();
}

}  // namespace cudakern::matmul
