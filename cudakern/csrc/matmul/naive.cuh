// matmul_naive: one thread an output, straight from global memory. It is here to be read.
//
// Neighbouring threads take neighbouring columns, so their stores coalesce. Nothing else is done
// for speed: a block reads each row of A and B once for every output that needs it.
#pragma once

#include "matmul/simt.cuh"

namespace cudakern::matmul {

template <int kM, int kN>
struct Naive {
  static constexpr int kTileM = kM, kTileN = kN, kThreads = kM * kN;

  template <class In, class Out>
  static __device__ void compute(const Gemm& gemm, const SimtTile<In, Out>& tile) {
    // One long chain of additions loses digits, so sum in a type wider than the result.
    using Sum = std::conditional_t<sizeof(Out) == 2, float, double>;

    int64_t m = tile.m + threadIdx.x / kN;
    int64_t n = tile.n + threadIdx.x % kN;
    if (m >= gemm.m || n >= gemm.n) return;

    Sum sum = 0;
    for (int64_t k = 0; k < gemm.k; ++k) {
      Sum a = Sum(tile.a[m * gemm.a.row + k * gemm.a.column]);
      Sum b = Sum(tile.b[n * gemm.b.row + k * gemm.b.column]);
      sum += a * b;
    }
    if (tile.bias) sum += Sum(tile.bias[n * gemm.bias_stride]);
    tile.out[m * gemm.out.row + n * gemm.out.column] = Out(sum);
  }
};

}  // namespace cudakern::matmul
