// Generated from templates/matmul/wgmma.cu.j2 by `python -m codegen`. Do not edit.
#include "matmul/wgmma.cuh"

namespace cudakern::matmul {

using cute::Int;

// A and B each K-major or MN-major, chosen at run time.
struct matmul_wgmma_sm90_bf16_64x32x128_solo_s9
    : Wgmma<sm90::Tiling<bf16, cute::Shape<Int<64>, Int<32>, Int<128>>,
                         sm90::Schedule::solo, /*stages=*/9>,
            /*store buffers=*/1> {};

const Kernel& matmul_wgmma_sm90_bf16_64x32x128_solo_s9_kernel() {
  return wgmma_kernel<matmul_wgmma_sm90_bf16_64x32x128_solo_s9, /*shared bytes=*/226304>();
}

// A and B each K-major or MN-major, chosen at run time.
struct matmul_wgmma_sm90_f16_64x32x128_solo_s9
    : Wgmma<sm90::Tiling<f16, cute::Shape<Int<64>, Int<32>, Int<128>>,
                         sm90::Schedule::solo, /*stages=*/9>,
            /*store buffers=*/1> {};

const Kernel& matmul_wgmma_sm90_f16_64x32x128_solo_s9_kernel() {
  return wgmma_kernel<matmul_wgmma_sm90_f16_64x32x128_solo_s9, /*shared bytes=*/226304>();
}

}  // namespace cudakern::matmul
