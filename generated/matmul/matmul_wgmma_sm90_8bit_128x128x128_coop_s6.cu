// Generated from templates/matmul/wgmma.cu.j2 by `python -m codegen`. Do not edit.
#include "matmul/wgmma.cuh"

namespace cudakern::matmul {

using cute::Int;

struct matmul_wgmma_sm90_fp8_128x128x128_coop_s6
    : Wgmma<Tiling<Arithmetic::fp8, cute::Shape<Int<128>, Int<128>, Int<128>>,
                   sm90::Schedule::coop, /*stages=*/6>,
            /*store buffers=*/2> {};

const Kernel& matmul_wgmma_sm90_fp8_128x128x128_coop_s6_kernel() {
  return wgmma_kernel<matmul_wgmma_sm90_fp8_128x128x128_coop_s6, /*shared bytes=*/230400>();
}

}  // namespace cudakern::matmul
