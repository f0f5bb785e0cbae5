// Generated from templates/matmul/wgmma.cu.j2 by `python -m codegen`. Do not edit.
#include "matmul/wgmma.cuh"

namespace cudakern::matmul {

using cute::Int;

struct matmul_wgmma_sm90_bf16_64x16x256_solo_s5
    : Wgmma<Tiling<Arithmetic::bf16, cute::Shape<Int<64>, Int<16>, Int<256>>,
                   sm90::Schedule::solo, /*stages=*/5>,
            /*store buffers=*/1> {};

const Kernel& matmul_wgmma_sm90_bf16_64x16x256_solo_s5_kernel() {
  return wgmma_kernel<matmul_wgmma_sm90_bf16_64x16x256_solo_s5, /*shared bytes=*/207872>();
}

struct matmul_wgmma_sm90_f16_64x16x256_solo_s5
    : Wgmma<Tiling<Arithmetic::f16, cute::Shape<Int<64>, Int<16>, Int<256>>,
                   sm90::Schedule::solo, /*stages=*/5>,
            /*store buffers=*/1> {};

const Kernel& matmul_wgmma_sm90_f16_64x16x256_solo_s5_kernel() {
  return wgmma_kernel<matmul_wgmma_sm90_f16_64x16x256_solo_s5, /*shared bytes=*/207872>();
}

}  // namespace cudakern::matmul
