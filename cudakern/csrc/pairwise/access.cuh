// Device code for any kernel on pair tensors: a pair's coordinates, loads of an element
// whose type is known only at run time, and reductions within a warp.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "pairwise/tensors.hpp"

namespace cudakern::pairwise {

/// A load of one element that may still be in flight. It gives zero if the tensor is absent. Each
/// element size has its own registers, since a load into a register that another load may fill
/// would wait for that load.
class PendingLoad {
 public:
  PendingLoad() = default;

  __device__ PendingLoad(const TypedAddress& tensor, int64_t offset) {
    const char* at = tensor.data + offset;
    __builtin_assume(__isGlobal(at));
    int bytes = tensor.data ? tensor.element_bytes : 0;
    if (bytes == 1) one_ = *reinterpret_cast<const uint8_t*>(at);
    if (bytes == 2) two_ = *reinterpret_cast<const uint16_t*>(at);
    if (bytes == 4) four_ = *reinterpret_cast<const uint32_t*>(at);
    if (bytes == 8) eight_ = *reinterpret_cast<const uint64_t*>(at);
  }

  template <class Real = float>
  __device__ Real value(const TypedAddress& tensor) const {
    float single = __uint_as_float(four_ | two_ << 16), half = __half2float(__ushort_as_half(two_));
    if (tensor.dtype == DType::f16 || tensor.dtype == DType::bf16 || tensor.dtype == DType::f32) {
      return tensor.dtype == DType::f16 ? half : single;
    }
    if (tensor.dtype == DType::f64) return __longlong_as_double(eight_);
    int unused = tensor.dtype == DType::u8 ? 0 : 64 - 8 * tensor.element_bytes;
    return int64_t((one_ | two_ | four_ | eight_) << unused) >> unused;
  }

 private:
  uint32_t one_ = 0, two_ = 0, four_ = 0;
  uint64_t eight_ = 0;
};

/// An absent tensor reads as `absent` everywhere.
template <class Real>
__device__ __forceinline__ Real read(const TypedAddress& tensor, int64_t offset, Real absent = 0) {
  return tensor.data ? PendingLoad(tensor, offset).value<Real>(tensor) : absent;
}

/// The coordinates of the first of a warp's kWarpPairs pairs, which are consecutive in one row.
struct PairCoord {
  int item, pair;  // `pair` counts from the start of the item's plane
  int row, column;

  __device__ PairCoord(const Grid& grid, int tile, int warp) {
    grid.item_tiles(item, pair, tile);
    pair = pair * kTilePairs + warp * kWarpPairs;
    grid.pitch(row, column, pair);
  }

  __device__ bool is_inside(const Grid& grid, int pair_in_warp) const {
    return row < grid.rows && column + pair_in_warp < grid.columns;
  }

  /// Padding reads the nearest real pair, so loads need no guard. The padding's mask is zero, and
  /// if that pair is not finite, the padding spoils only sums that the pair spoils anyway. The row
  /// and column strides must fit in `Stride`.
  template <class Stride = int64_t>
  __device__ int64_t offset(const Grid& grid, const PairTensor& pairs, int pair_in_warp) const {
    auto along = [](unsigned index, Stride stride) { return uint64_t{index} * stride; };
    return unsigned(item) * pairs.item + along(min(row, grid.rows - 1), pairs.row) +
           along(min(column + pair_in_warp, grid.columns - 1), pairs.column);
  }
};

/// Only one thread adds to `sum`. The atomic is there so that the thread need not wait for a load.
template <class Value>
__device__ __forceinline__ void accumulate(Value* sum, Value term, bool is_first) {
  if (is_first) {
    *sum = term;
  } else {
    atomicAdd(sum, term);
  }
}

template <int kLanes, class Real>
__device__ __forceinline__ Real sum_over_lanes(Real value) {
#pragma unroll
  for (int step = 1; step < kLanes; step *= 2) value += __shfl_xor_sync(~0u, value, step);
  return value;
}

template <int kLanes>
__device__ __forceinline__ float max_over_lanes(float value) {
#pragma unroll
  for (int step = 1; step < kLanes; step *= 2) {
    value = fmaxf(value, __shfl_xor_sync(~0u, value, step));
  }
  return value;
}

/// Combines each of 8 values over a warp's 8 quads, in a fixed order. Quad i gets value i's result.
template <class Real, class Combine>
__device__ __forceinline__ Real reduce_over_quads(Real (&values)[8], Combine combine) {
#pragma unroll
  for (int half = 4; half > 0; half /= 2) {
    bool is_upper = threadIdx.x & 4 * half;
#pragma unroll
    for (int i = 0; i < half; ++i) {
      Real kept = is_upper ? values[half + i] : values[i];
      Real sent = is_upper ? values[i] : values[half + i];
      values[i] = combine(kept, __shfl_xor_sync(~0u, sent, 4 * half));
    }
  }
  return values[0];
}

template <class Real>
__device__ __forceinline__ Real sum_over_quads(Real (&values)[8]) {
  return reduce_over_quads(values, [](Real one, Real other) { return one + other; });
}

}  // namespace cudakern::pairwise
