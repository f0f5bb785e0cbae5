// Generated from templates/matmul/wgmma.cu.j2 by `python -m codegen`. Do not edit.
#include "matmul/wgmma.cuh"

namespace cudakern::matmul {

using cute::Int;

struct matmul_wgmma_sm90_i8_64x32x128_solo_s16
    : Wgmma<Tiling<Arithmetic::i8, cute::Shape<Int<64>, Int<32>, Int<128>>,
                   sm90::Schedule::solo, /*stages=*/16>,
            /*store buffers=*/1> {};

const Kernel& matmul_wgmma_sm90_i8_64x32x128_solo_s16_kernel() {
  return wgmma_kernel<matmul_wgmma_sm90_i8_64x32x128_solo_s16, /*shared bytes=*/201728>();
}

struct matmul_wgmma_sm90_fp8_64x32x128_solo_s16
    : Wgmma<Tiling<Arithmetic::fp8, cute::Shape<Int<64>, Int<32>, Int<128>>,
                   sm90::Schedule::solo, /*stages=*/16>,
            /*store buffers=*/1> {};

const Kernel& matmul_wgmma_sm90_fp8_64x32x128_solo_s16_kernel() {
  return wgmma_kernel<matmul_wgmma_sm90_fp8_64x32x128_solo_s16, /*shared bytes=*/201728>();
}

}  // namespace cudakern::matmul
