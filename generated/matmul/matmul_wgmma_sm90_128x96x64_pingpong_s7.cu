// Generated from templates/matmul/wgmma.cu.j2 by `python -m codegen`. Do not edit.
#include "matmul/wgmma.cuh"

namespace cudakern::matmul {

using cute::Int;

struct matmul_wgmma_sm90_bf16_128x96x64_pingpong_s7
    : Wgmma<Tiling<Arithmetic::bf16, cute::Shape<Int<128>, Int<96>, Int<64>>,
                   sm90::Schedule::pingpong, /*stages=*/7>,
            /*store buffers=*/3> {};

const Kernel& matmul_wgmma_sm90_bf16_128x96x64_pingpong_s7_kernel() {
  return wgmma_kernel<matmul_wgmma_sm90_bf16_128x96x64_pingpong_s7, /*shared bytes=*/226304>();
}

struct matmul_wgmma_sm90_f16_128x96x64_pingpong_s7
    : Wgmma<Tiling<Arithmetic::f16, cute::Shape<Int<128>, Int<96>, Int<64>>,
                   sm90::Schedule::pingpong, /*stages=*/7>,
            /*store buffers=*/3> {};

const Kernel& matmul_wgmma_sm90_f16_128x96x64_pingpong_s7_kernel() {
  return wgmma_kernel<matmul_wgmma_sm90_f16_128x96x64_pingpong_s7, /*shared bytes=*/226304>();
}

}  // namespace cudakern::matmul
