// Reads the values of which each sample has one.
#pragma once

#include "pointwise/mix.hpp"
#include "pointwise/promoted.cuh"

namespace cudakern::pointwise {

template <class Value>
__device__ __forceinline__ Value value_at(const Column& column, int sample) {
  Value value{};
  auto load = [&](auto type) {
    using Bits = typename Unit<decltype(type)::kSize>::Bits;
    value =
        Value(type.widen(*reinterpret_cast<const Bits*>(column.address + sample * column.pitch)));
  };
  if constexpr (kIsFloat<Value>) {
    if_float(column.dtype, load);
  } else {
    if_integer(column.dtype, load);
  }
  return value;
}

/// A negative index counts from the end, as in PyTorch. One out of range gives -1.
__device__ __forceinline__ int partner_of(const Column& permutation, int sample, int samples) {
  int64_t index = value_at<int64_t>(permutation, sample);
  if (index < 0) index += samples;
  return index >= 0 && index < samples ? int(index) : -1;
}

}  // namespace cudakern::pointwise
