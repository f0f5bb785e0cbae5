// What the SIMT kernels share: the walk over tiles, and their registration.
#pragma once

#include "core/element.cuh"
#include "matmul/simt.hpp"

namespace cudakern::matmul {

/// One tile's corner, and its batch item's matrices.
template <class In, class Out>
struct SimtTile {
  int64_t m, n;
  const In *a, *b, *bias;
  Out* out;
};

/// Calls `body` on each of this block's tiles. Offsets are 64-bit and the grid is flat, so neither
/// the number of elements nor that of batch items is limited.
template <class In, class Out, int kTileM, int kTileN, class Body>
__device__ void for_each_tile(const SimtParams& params, Body&& body) {
  const auto& [gemm, pointers] = params;
  int64_t rows = ceil_div(gemm.m, kTileM), columns = ceil_div(gemm.n, kTileN);
  int64_t tiles = rows * columns * gemm.batch[0] * gemm.batch[1];
  for (int64_t tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    int64_t item = tile / (rows * columns);
    int64_t inner = item % gemm.batch[0], outer = item / gemm.batch[0];
    auto offset = [=](const Strides& s) { return inner * s.batch[0] + outer * s.batch[1]; };
    body(SimtTile<In, Out>{tile / columns % rows * kTileM, tile % columns * kTileN,
                           static_cast<const In*>(pointers.a) + offset(gemm.a),
                           static_cast<const In*>(pointers.b) + offset(gemm.b),
                           static_cast<const In*>(pointers.bias),
                           static_cast<Out*>(pointers.out) + offset(gemm.out)});
  }
}

// Two blocks to an SM, so that one computes while the other loads. fp64 needs the registers.
template <class Variant, class In, class Out>
__global__ void __launch_bounds__(Variant::kThreads, sizeof(In) == 8 ? 1 : 2)
    simt_kernel(const SimtParams params) {
  for_each_tile<In, Out, Variant::kTileM, Variant::kTileN>(
      params, [&](const SimtTile<In, Out>& tile) { Variant::compute(params.gemm, tile); });
}

template <class Variant, class In, class Out>
SimtKernel::Instance simt_instance() {
  static const Entry entry(simt_kernel<Variant, In, Out>);
  return {dtype_of<In>(), dtype_of<Out>(), &entry};
}

}  // namespace cudakern::matmul
