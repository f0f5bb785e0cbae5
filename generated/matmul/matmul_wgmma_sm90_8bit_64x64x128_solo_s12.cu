// Generated from templates/matmul/wgmma.cu.j2 by `python -m codegen`. Do not edit.
#include "matmul/wgmma.cuh"

namespace cudakern::matmul {

using cute::Int;

struct matmul_wgmma_sm90_i8_64x64x128_solo_s12
    : Wgmma<Tiling<Arithmetic::i8, cute::Shape<Int<64>, Int<64>, Int<128>>,
                   sm90::Schedule::solo, /*stages=*/12>,
            /*store buffers=*/1> {};

const Kernel& matmul_wgmma_sm90_i8_64x64x128_solo_s12_kernel() {
  return wgmma_kernel<matmul_wgmma_sm90_i8_64x64x128_solo_s12, /*shared bytes=*/205824>();
}

struct matmul_wgmma_sm90_fp8_64x64x128_solo_s12
    : Wgmma<Tiling<Arithmetic::fp8, cute::Shape<Int<64>, Int<64>, Int<128>>,
                   sm90::Schedule::solo, /*stages=*/12>,
            /*store buffers=*/1> {};

const Kernel& matmul_wgmma_sm90_fp8_64x64x128_solo_s12_kernel() {
  return wgmma_kernel<matmul_wgmma_sm90_fp8_64x64x128_solo_s12, /*shared bytes=*/205824>();
}

}  // namespace cudakern::matmul
