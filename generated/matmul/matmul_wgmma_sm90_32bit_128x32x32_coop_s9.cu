// Generated from templates/matmul/wgmma.cu.j2 by `python -m codegen`. Do not edit.
#include "matmul/wgmma.cuh"

namespace cudakern::matmul {

using cute::Int;

struct matmul_wgmma_sm90_tf32x3_128x32x32_coop_s9
    : Wgmma<Tiling<Arithmetic::tf32x3, cute::Shape<Int<128>, Int<32>, Int<32>>,
                   sm90::Schedule::coop, /*stages=*/9>,
            /*store buffers=*/0> {};

const Kernel& matmul_wgmma_sm90_tf32x3_128x32x32_coop_s9_kernel() {
  return wgmma_kernel<matmul_wgmma_sm90_tf32x3_128x32x32_coop_s9, /*shared bytes=*/222208>();
}

}  // namespace cudakern::matmul
