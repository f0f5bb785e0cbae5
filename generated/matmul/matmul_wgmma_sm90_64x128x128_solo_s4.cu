// Generated from templates/matmul/wgmma.cu.j2 by `python -m codegen`. Do not edit.
#include "matmul/wgmma.cuh"

namespace cudakern::matmul {

using cute::Int;

struct matmul_wgmma_sm90_bf16_64x128x128_solo_s4
    : Wgmma<Tiling<Arithmetic::bf16, cute::Shape<Int<64>, Int<128>, Int<128>>,
                   sm90::Schedule::solo, /*stages=*/4>,
            /*store buffers=*/2> {};

const Kernel& matmul_wgmma_sm90_bf16_64x128x128_solo_s4_kernel() {
  return wgmma_kernel<matmul_wgmma_sm90_bf16_64x128x128_solo_s4, /*shared bytes=*/214016>();
}

struct matmul_wgmma_sm90_f16_64x128x128_solo_s4
    : Wgmma<Tiling<Arithmetic::f16, cute::Shape<Int<64>, Int<128>, Int<128>>,
                   sm90::Schedule::solo, /*stages=*/4>,
            /*store buffers=*/2> {};

const Kernel& matmul_wgmma_sm90_f16_64x128x128_solo_s4_kernel() {
  return wgmma_kernel<matmul_wgmma_sm90_f16_64x128x128_solo_s4, /*shared bytes=*/214016>();
}

}  // namespace cudakern::matmul
