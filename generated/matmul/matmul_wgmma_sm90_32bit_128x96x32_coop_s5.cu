// Generated from templates/matmul/wgmma.cu.j2 by `python -m codegen`. Do not edit.
#include "matmul/wgmma.cuh"

namespace cudakern::matmul {

using cute::Int;

struct matmul_wgmma_sm90_tf32x3_128x96x32_coop_s5
    : Wgmma<Tiling<Arithmetic::tf32x3, cute::Shape<Int<128>, Int<96>, Int<32>>,
                   sm90::Schedule::coop, /*stages=*/5>,
            /*store buffers=*/0> {};

const Kernel& matmul_wgmma_sm90_tf32x3_128x96x32_coop_s5_kernel() {
  return wgmma_kernel<matmul_wgmma_sm90_tf32x3_128x96x32_coop_s5, /*shared bytes=*/205824>();
}

}  // namespace cudakern::matmul
