// Generated from templates/matmul/wgmma.cu.j2 by `python -m codegen`. Do not edit.
#include "matmul/rounding.cuh"

namespace cudakern::matmul {

using cute::Int;

struct matmul_rounding_sm90_bf16_64x16x64_solo_s10
    : Rounding<Tiling<Arithmetic::bf16, cute::Shape<Int<64>, Int<16>, Int<64>>,
                   sm90::Schedule::solo, /*stages=*/10>,
            /*store buffers=*/1> {};

const Kernel& matmul_rounding_sm90_bf16_64x16x64_solo_s10_kernel() {
  return wgmma_kernel<matmul_rounding_sm90_bf16_64x16x64_solo_s10, /*shared bytes=*/187392>();
}

struct matmul_rounding_sm90_f16_64x16x64_solo_s10
    : Rounding<Tiling<Arithmetic::f16, cute::Shape<Int<64>, Int<16>, Int<64>>,
                   sm90::Schedule::solo, /*stages=*/10>,
            /*store buffers=*/1> {};

const Kernel& matmul_rounding_sm90_f16_64x16x64_solo_s10_kernel() {
  return wgmma_kernel<matmul_rounding_sm90_f16_64x16x64_solo_s10, /*shared bytes=*/187392>();
}

}  // namespace cudakern::matmul
