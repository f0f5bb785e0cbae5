// Generated from templates/matmul/wgmma.cu.j2 by `python -m codegen`. Do not edit.
#include "matmul/wgmma.cuh"

namespace cudakern::matmul {

using cute::Int;

struct matmul_wgmma_sm90_i8_64x16x128_solo_s10
    : Wgmma<Tiling<Arithmetic::i8, cute::Shape<Int<64>, Int<16>, Int<128>>,
                   sm90::Schedule::solo, /*stages=*/10>,
            /*store buffers=*/1> {};

const Kernel& matmul_wgmma_sm90_i8_64x16x128_solo_s10_kernel() {
  return wgmma_kernel<matmul_wgmma_sm90_i8_64x16x128_solo_s10, /*shared bytes=*/105472>();
}

struct matmul_wgmma_sm90_fp8_64x16x128_solo_s10
    : Wgmma<Tiling<Arithmetic::fp8, cute::Shape<Int<64>, Int<16>, Int<128>>,
                   sm90::Schedule::solo, /*stages=*/10>,
            /*store buffers=*/1> {};

const Kernel& matmul_wgmma_sm90_fp8_64x16x128_solo_s10_kernel() {
  return wgmma_kernel<matmul_wgmma_sm90_fp8_64x16x128_solo_s10, /*shared bytes=*/105472>();
}

}  // namespace cudakern::matmul
