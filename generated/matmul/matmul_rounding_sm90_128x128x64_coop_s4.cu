// Generated from templates/matmul/wgmma.cu.j2 by `python -m codegen`. Do not edit.
#include "matmul/rounding.cuh"

namespace cudakern::matmul {

using cute::Int;

struct matmul_rounding_sm90_bf16_128x128x64_coop_s4
    : Rounding<Tiling<Arithmetic::bf16, cute::Shape<Int<128>, Int<128>, Int<64>>,
                   sm90::Schedule::coop, /*stages=*/4>,
            /*store buffers=*/2> {};

const Kernel& matmul_rounding_sm90_bf16_128x128x64_coop_s4_kernel() {
  return wgmma_kernel<matmul_rounding_sm90_bf16_128x128x64_coop_s4, /*shared bytes=*/230400>();
}

struct matmul_rounding_sm90_f16_128x128x64_coop_s4
    : Rounding<Tiling<Arithmetic::f16, cute::Shape<Int<128>, Int<128>, Int<64>>,
                   sm90::Schedule::coop, /*stages=*/4>,
            /*store buffers=*/2> {};

const Kernel& matmul_rounding_sm90_f16_128x128x64_coop_s4_kernel() {
  return wgmma_kernel<matmul_rounding_sm90_f16_128x128x64_coop_s4, /*shared bytes=*/230400>();
}

}  // namespace cudakern::matmul
