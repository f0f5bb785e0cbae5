// Generated from templates/matmul/wgmma.cu.j2 by `python -m codegen`. Do not edit.
#include "matmul/wgmma.cuh"

namespace cudakern::matmul {

using cute::Int;

struct matmul_wgmma_sm90_tf32x3_64x32x64_solo_s8
    : Wgmma<Tiling<Arithmetic::tf32x3, cute::Shape<Int<64>, Int<32>, Int<64>>,
                   sm90::Schedule::solo, /*stages=*/8>,
            /*store buffers=*/0> {};

const Kernel& matmul_wgmma_sm90_tf32x3_64x32x64_solo_s8_kernel() {
  return wgmma_kernel<matmul_wgmma_sm90_tf32x3_64x32x64_solo_s8, /*shared bytes=*/197632>();
}

}  // namespace cudakern::matmul
