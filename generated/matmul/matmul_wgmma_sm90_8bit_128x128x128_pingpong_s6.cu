// Generated from templates/matmul/wgmma.cu.j2 by `python -m codegen`. Do not edit.
#include "matmul/wgmma.cuh"

namespace cudakern::matmul {

using cute::Int;

struct matmul_wgmma_sm90_i8_128x128x128_pingpong_s6
    : Wgmma<Tiling<Arithmetic::i8, cute::Shape<Int<128>, Int<128>, Int<128>>,
                   sm90::Schedule::pingpong, /*stages=*/6>,
            /*store buffers=*/2> {};

const Kernel& matmul_wgmma_sm90_i8_128x128x128_pingpong_s6_kernel() {
  return wgmma_kernel<matmul_wgmma_sm90_i8_128x128x128_pingpong_s6, /*shared bytes=*/230400>();
}

struct matmul_wgmma_sm90_fp8fast_128x128x128_pingpong_s6
    : Wgmma<Tiling<Arithmetic::fp8fast, cute::Shape<Int<128>, Int<128>, Int<128>>,
                   sm90::Schedule::pingpong, /*stages=*/6>,
            /*store buffers=*/2> {};

const Kernel& matmul_wgmma_sm90_fp8fast_128x128x128_pingpong_s6_kernel() {
  return wgmma_kernel<matmul_wgmma_sm90_fp8fast_128x128x128_pingpong_s6, /*shared bytes=*/230400>();
}

}  // namespace cudakern::matmul
