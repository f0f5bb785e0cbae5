// Generated from templates/matmul/wgmma.cu.j2 by `python -m codegen`. Do not edit.
#include "matmul/wgmma.cuh"

namespace cudakern::matmul {

using cute::Int;

// A and B each K-major or MN-major, chosen at run time.
struct matmul_wgmma_sm90_bf16_128x64x64_coop_s8
    : Wgmma<sm90::Tiling<bf16, cute::Shape<Int<128>, Int<64>, Int<64>>,
                         sm90::Schedule::coop, /*stages=*/8>,
            /*store buffers=*/1> {};

const Kernel& matmul_wgmma_sm90_bf16_128x64x64_coop_s8_kernel() {
  return wgmma_kernel<matmul_wgmma_sm90_bf16_128x64x64_coop_s8, /*shared bytes=*/214016>();
}

// A and B each K-major or MN-major, chosen at run time.
struct matmul_wgmma_sm90_f16_128x64x64_coop_s8
    : Wgmma<sm90::Tiling<f16, cute::Shape<Int<128>, Int<64>, Int<64>>,
                         sm90::Schedule::coop, /*stages=*/8>,
            /*store buffers=*/1> {};

const Kernel& matmul_wgmma_sm90_f16_128x64x64_coop_s8_kernel() {
  return wgmma_kernel<matmul_wgmma_sm90_f16_128x64x64_coop_s8, /*shared bytes=*/214016>();
}

}  // namespace cudakern::matmul
