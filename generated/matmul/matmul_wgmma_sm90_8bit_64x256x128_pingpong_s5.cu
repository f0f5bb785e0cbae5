// Generated from templates/matmul/wgmma.cu.j2 by `python -m codegen`. Do not edit.
#include "matmul/wgmma.cuh"

namespace cudakern::matmul {

using cute::Int;

struct matmul_wgmma_sm90_fp8fast_64x256x128_pingpong_s5
    : Wgmma<Tiling<Arithmetic::fp8fast, cute::Shape<Int<64>, Int<256>, Int<128>>,
                   sm90::Schedule::pingpong, /*stages=*/5>,
            /*store buffers=*/1> {};

const Kernel& matmul_wgmma_sm90_fp8fast_64x256x128_pingpong_s5_kernel() {
  return wgmma_kernel<matmul_wgmma_sm90_fp8fast_64x256x128_pingpong_s5, /*shared bytes=*/222208>();
}

}  // namespace cudakern::matmul
