// matmul_tile: any strides, alignment and float type, tiled through shared memory.
//
// For each step along K, all threads copy a tile of A and of B into shared memory. Then each thread
// adds the outer products of 4 rows and 4 columns to its 16 sums. A value fetched once from global
// memory so serves a whole row or column of the tile.
//
//   | A: TileK x (TileM + 4) | B: TileK x (TileN + 4) |    in the type of the sums
#pragma once

#include "matmul/simt.cuh"

namespace cudakern::matmul {

template <int kM, int kN, int kK>
struct Tiled {
  static constexpr int kTileM = kM, kTileN = kN;
  static constexpr int kEach = 4;  // rows, and columns, of a thread
  static constexpr int kThreads = (kM / kEach) * (kN / kEach);
  static_assert(kM % kEach == 0 && kN % kEach == 0, "threads take 4 x 4 outputs");
  static_assert(kM * kK % kThreads == 0 && kN * kK % kThreads == 0, "threads copy equal shares");
  static_assert(kThreads % kM == 0 && kThreads % kN == 0 && kThreads % kK == 0,
                "the threads cover whole lines of a tile");

  template <class In, class Out>
  static __device__ void compute(const Gemm& gemm, const SimtTile<In, Out>& tile) {
    using Sum = std::conditional_t<std::is_same_v<In, double>, double, float>;
    // The padding keeps rows 16-byte aligned, and spreads a column over 8 banks.
    __shared__ __align__(16) Sum a[kK][kM + 4], b[kK][kN + 4];
    int row = threadIdx.x / (kN / kEach) * kEach, column = threadIdx.x % (kN / kEach) * kEach;

    Sum totals[kEach][kEach] = {}, sums[kEach][kEach] = {};
    for (int64_t first_k = 0; first_k < gemm.k; first_k += kK) {
      copy_tile<kM>(tile.a, gemm.a, tile.m, gemm.m, first_k, gemm.k, a);
      copy_tile<kN>(tile.b, gemm.b, tile.n, gemm.n, first_k, gemm.k, b);
      __syncthreads();
#pragma unroll 8
      for (int k = 0; k < kK; ++k) {
        for_each_output([&](int i, int j) { sums[i][j] += a[k][row + i] * b[k][column + j]; });
      }
      for_each_output([&](int i, int j) { carry(sums[i][j], totals[i][j]); });
      __syncthreads();  // everyone has read the tiles that the next step overwrites
    }

    for_each_output([&](int i, int j) {
      int64_t m = tile.m + row + i, n = tile.n + column + j;
      if (m >= gemm.m || n >= gemm.n) return;
      Sum rest = sums[i][j] + (tile.bias ? Sum(tile.bias[n * gemm.bias_stride]) : Sum(0));
      tile.out[m * gemm.out.row + n * gemm.out.column] = Out(totals[i][j] + rest);
    });
  }

 private:
  template <class Body>
  static __device__ void for_each_output(Body&& body) {
#pragma unroll
    for (int i = 0; i < kEach * kEach; ++i) body(i / kEach, i % kEach);
  }

  /// Moves `sum` into `total` and keeps what was rounded away (Kahan's summation), so that the
  /// error does not grow with K. An infinite total has no remainder; computing one would give NaN.
  template <class Sum>
  static __device__ void carry(Sum& sum, Sum& total) {
    Sum next = total + sum;
    sum = isfinite(next) ? sum - (next - total) : Sum(0);
    total = next;
  }

  /// Neighbouring threads follow the smaller stride. What lies past an edge reads as zero.
  template <int kRows, class In, class Sum>
  static __device__ void copy_tile(const In* from, const Strides& strides, int64_t first_row,
                                   int64_t rows, int64_t first_k, int64_t depth,
                                   Sum (&to)[kK][kRows + 4]) {
    bool along_k = strides.column <= strides.row;
    int row = along_k ? threadIdx.x / kK : threadIdx.x % kRows;
    int k = along_k ? threadIdx.x % kK : threadIdx.x / kRows;
    int row_step = along_k ? kThreads / kK : 0, k_step = along_k ? 0 : kThreads / kRows;
    int rows_left = min(rows - first_row, int64_t{kRows}),
        k_left = min(depth - first_k, int64_t{kK});
    from += (first_row + row) * strides.row + (first_k + k) * strides.column;
#pragma unroll
    for (int i = 0; i < kRows * kK / kThreads; ++i, row += row_step, k += k_step) {
      to[k][row] = row < rows_left && k < k_left ? Sum(*from) : Sum(0);
      from += row_step * strides.row + k_step * strides.column;
    }
  }
};

}  // namespace cudakern::matmul
