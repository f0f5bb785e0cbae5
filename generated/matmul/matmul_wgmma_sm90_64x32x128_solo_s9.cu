// Generated from templates/matmul/wgmma.cu.j2 by `python -m codegen`. Do not edit.
#include "matmul/wgmma.cuh"

namespace cudakern::matmul {

using cute::Int;

struct matmul_wgmma_sm90_bf16_64x32x128_solo_s9
    : Wgmma<Tiling<Arithmetic::bf16, cute::Shape<Int<64>, Int<32>, Int<128>>,
                   sm90::Schedule::solo, /*stages=*/9>,
            /*store buffers=*/1> {};

const Kernel& matmul_wgmma_sm90_bf16_64x32x128_solo_s9_kernel() {
  return wgmma_kernel<matmul_wgmma_sm90_bf16_64x32x128_solo_s9, /*shared bytes=*/226304>();
}

struct matmul_wgmma_sm90_f16_64x32x128_solo_s9
    : Wgmma<Tiling<Arithmetic::f16, cute::Shape<Int<64>, Int<32>, Int<128>>,
                   sm90::Schedule::solo, /*stages=*/9>,
            /*store buffers=*/1> {};

const Kernel& matmul_wgmma_sm90_f16_64x32x128_solo_s9_kernel() {
  return wgmma_kernel<matmul_wgmma_sm90_f16_64x32x128_solo_s9, /*shared bytes=*/226304>();
}

}  // namespace cudakern::matmul
