// Generated from templates/matmul/wgmma.cu.j2 by `python -m codegen`. Do not edit.
#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED
#include "matmul/wgmma.cuh"

namespace cudakern::matmul {

using cute::Int;

struct matmul_wgmma_sm90_bf16_128x144x64_coop_s6
    : Wgmma<Tiling<Arithmetic::bf16, cute::Shape<Int<128>, Int<144>, Int<64>>,
                   sm90::Schedule::coop, /*stages=*/6>,
            /*store buffers=*/5> {};

const Kernel& matmul_wgmma_sm90_bf16_128x144x64_coop_s6_kernel() {
  return wgmma_kernel<matmul_wgmma_sm90_bf16_128x144x64_coop_s6, /*shared bytes=*/230400>();
}

struct matmul_wgmma_sm90_f16_128x144x64_coop_s6
    : Wgmma<Tiling<Arithmetic::f16, cute::Shape<Int<128>, Int<144>, Int<64>>,
                   sm90::Schedule::coop, /*stages=*/6>,
            /*store buffers=*/5> {};

const Kernel& matmul_wgmma_sm90_f16_128x144x64_coop_s6_kernel() {
  return wgmma_kernel<matmul_wgmma_sm90_f16_128x144x64_coop_s6, /*shared bytes=*/230400>();
}

}  // namespace cudakern::matmul
