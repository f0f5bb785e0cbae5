// Generated from templates/matmul/wgmma.cu.j2 by `python -m codegen`. Do not edit.
#include "matmul/wgmma.cuh"

namespace cudakern::matmul {

using cute::Int;

struct matmul_wgmma_sm90_fp8_256x128x128_coop_s4
    : Wgmma<Tiling<Arithmetic::fp8, cute::Shape<Int<256>, Int<128>, Int<128>>,
                   sm90::Schedule::coop, /*stages=*/4>,
            /*store buffers=*/2> {};

const Kernel& matmul_wgmma_sm90_fp8_256x128x128_coop_s4_kernel() {
  return wgmma_kernel<matmul_wgmma_sm90_fp8_256x128x128_coop_s4, /*shared bytes=*/230400>();
}

}  // namespace cudakern::matmul
