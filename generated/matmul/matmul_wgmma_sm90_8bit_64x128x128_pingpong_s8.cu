// Generated from templates/matmul/wgmma.cu.j2 by `python -m codegen`. Do not edit.
#include "matmul/wgmma.cuh"

namespace cudakern::matmul {

using cute::Int;

struct matmul_wgmma_sm90_i8_64x128x128_pingpong_s8
    : Wgmma<Tiling<Arithmetic::i8, cute::Shape<Int<64>, Int<128>, Int<128>>,
                   sm90::Schedule::pingpong, /*stages=*/8>,
            /*store buffers=*/2> {};

const Kernel& matmul_wgmma_sm90_i8_64x128x128_pingpong_s8_kernel() {
  return wgmma_kernel<matmul_wgmma_sm90_i8_64x128x128_pingpong_s8, /*shared bytes=*/230400>();
}

struct matmul_wgmma_sm90_fp8fast_64x128x128_pingpong_s8
    : Wgmma<Tiling<Arithmetic::fp8fast, cute::Shape<Int<64>, Int<128>, Int<128>>,
                   sm90::Schedule::pingpong, /*stages=*/8>,
            /*store buffers=*/2> {};

const Kernel& matmul_wgmma_sm90_fp8fast_64x128x128_pingpong_s8_kernel() {
  return wgmma_kernel<matmul_wgmma_sm90_fp8fast_64x128x128_pingpong_s8, /*shared bytes=*/230400>();
}

}  // namespace cudakern::matmul
