// Generated from templates/matmul/wgmma.cu.j2 by `python -m codegen`. Do not edit.
#include "matmul/wgmma.cuh"

namespace cudakern::matmul {

using cute::Int;

struct matmul_wgmma_sm90_fp8_128x64x128_coop_s8
    : Wgmma<Tiling<Arithmetic::fp8, cute::Shape<Int<128>, Int<64>, Int<128>>,
                   sm90::Schedule::coop, /*stages=*/8>,
            /*store buffers=*/1> {};

const Kernel& matmul_wgmma_sm90_fp8_128x64x128_coop_s8_kernel() {
  return wgmma_kernel<matmul_wgmma_sm90_fp8_128x64x128_coop_s8, /*shared bytes=*/214016>();
}

}  // namespace cudakern::matmul
