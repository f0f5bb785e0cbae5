// Generated from templates/matmul/wgmma.cu.j2 by `python -m codegen`. Do not edit.
#include "matmul/wgmma.cuh"

namespace cudakern::matmul {

using cute::Int;

struct matmul_wgmma_sm90_fp8_128x192x128_coop_s5
    : Wgmma<Tiling<Arithmetic::fp8, cute::Shape<Int<128>, Int<192>, Int<128>>,
                   sm90::Schedule::coop, /*stages=*/5>,
            /*store buffers=*/1> {};

const Kernel& matmul_wgmma_sm90_fp8_128x192x128_coop_s5_kernel() {
  return wgmma_kernel<matmul_wgmma_sm90_fp8_128x192x128_coop_s5, /*shared bytes=*/222208>();
}

}  // namespace cudakern::matmul
