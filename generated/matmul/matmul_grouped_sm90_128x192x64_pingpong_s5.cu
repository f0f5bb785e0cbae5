// Generated from templates/matmul/wgmma.cu.j2 by `python -m codegen`. Do not edit.
#include "matmul/grouped.cuh"

namespace cudakern::matmul {

using cute::Int;

struct matmul_grouped_sm90_bf16_128x192x64_pingpong_s5
    : Grouped<Tiling<Arithmetic::bf16, cute::Shape<Int<128>, Int<192>, Int<64>>,
                   sm90::Schedule::pingpong, /*stages=*/5>,
            /*store buffers=*/1> {};

const Kernel& matmul_grouped_sm90_bf16_128x192x64_pingpong_s5_kernel() {
  return wgmma_kernel<matmul_grouped_sm90_bf16_128x192x64_pingpong_s5, /*shared bytes=*/222208>();
}

struct matmul_grouped_sm90_f16_128x192x64_pingpong_s5
    : Grouped<Tiling<Arithmetic::f16, cute::Shape<Int<128>, Int<192>, Int<64>>,
                   sm90::Schedule::pingpong, /*stages=*/5>,
            /*store buffers=*/1> {};

const Kernel& matmul_grouped_sm90_f16_128x192x64_pingpong_s5_kernel() {
  return wgmma_kernel<matmul_grouped_sm90_f16_128x192x64_pingpong_s5, /*shared bytes=*/222208>();
}

}  // namespace cudakern::matmul
