// Generated from templates/matmul/wgmma.cu.j2 by `python -m codegen`. Do not edit.
#include "matmul/rounding.cuh"

namespace cudakern::matmul {

using cute::Int;

struct matmul_rounding_sm90_bf16_64x64x64_solo_s8
    : Rounding<Tiling<Arithmetic::bf16, cute::Shape<Int<64>, Int<64>, Int<64>>,
                   sm90::Schedule::solo, /*stages=*/8>,
            /*store buffers=*/1> {};

const Kernel& matmul_rounding_sm90_bf16_64x64x64_solo_s8_kernel() {
  return wgmma_kernel<matmul_rounding_sm90_bf16_64x64x64_solo_s8, /*shared bytes=*/205824>();
}

struct matmul_rounding_sm90_f16_64x64x64_solo_s8
    : Rounding<Tiling<Arithmetic::f16, cute::Shape<Int<64>, Int<64>, Int<64>>,
                   sm90::Schedule::solo, /*stages=*/8>,
            /*store buffers=*/1> {};

const Kernel& matmul_rounding_sm90_f16_64x64x64_solo_s8_kernel() {
  return wgmma_kernel<matmul_rounding_sm90_f16_64x64x64_solo_s8, /*shared bytes=*/205824>();
}

}  // namespace cudakern::matmul
