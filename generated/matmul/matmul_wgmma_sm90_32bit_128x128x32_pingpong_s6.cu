// Generated from templates/matmul/wgmma.cu.j2 by `python -m codegen`. Do not edit.
#include "matmul/wgmma.cuh"

namespace cudakern::matmul {

using cute::Int;

struct matmul_wgmma_sm90_tf32_128x128x32_pingpong_s6
    : Wgmma<Tiling<Arithmetic::tf32, cute::Shape<Int<128>, Int<128>, Int<32>>,
                   sm90::Schedule::pingpong, /*stages=*/6>,
            /*store buffers=*/0> {};

const Kernel& matmul_wgmma_sm90_tf32_128x128x32_pingpong_s6_kernel() {
  return wgmma_kernel<matmul_wgmma_sm90_tf32_128x128x32_pingpong_s6, /*shared bytes=*/197632>();
}

}  // namespace cudakern::matmul
