// Generated from templates/matmul/wgmma.cu.j2 by `python -m codegen`. Do not edit.
#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED
#include "matmul/wgmma.cuh"

namespace cudakern::matmul {

using cute::Int;

struct matmul_wgmma_sm90_bf16_128x208x64_coop_s5
    : Wgmma<Tiling<Arithmetic::bf16, cute::Shape<Int<128>, Int<208>, Int<64>>,
                   sm90::Schedule::coop, /*stages=*/5>,
            /*store buffers=*/4> {};

const Kernel& matmul_wgmma_sm90_bf16_128x208x64_coop_s5_kernel() {
  return wgmma_kernel<matmul_wgmma_sm90_bf16_128x208x64_coop_s5, /*shared bytes=*/232448>();
}

struct matmul_wgmma_sm90_f16_128x208x64_coop_s5
    : Wgmma<Tiling<Arithmetic::f16, cute::Shape<Int<128>, Int<208>, Int<64>>,
                   sm90::Schedule::coop, /*stages=*/5>,
            /*store buffers=*/4> {};

const Kernel& matmul_wgmma_sm90_f16_128x208x64_coop_s5_kernel() {
  return wgmma_kernel<matmul_wgmma_sm90_f16_128x208x64_coop_s5, /*shared bytes=*/232448>();
}

}  // namespace cudakern::matmul
