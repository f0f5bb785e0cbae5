// Single elements at any stride, for the kernels that run on CUDA cores.
#pragma once

#include "attention/attention.hpp"
#include "core/aligned_vector.cuh"

namespace cudakern::attention {

/// The tensor holds Element, or fp32 that is rounded to it.
template <class Element>
__device__ Real<Element> read_rounded(const HeadTensor& of, int64_t offset) {
  const char* from = of.data + offset;
  return of.dtype == DType::f32 ? Element(*reinterpret_cast<const float*>(from))
                                : *reinterpret_cast<const Element*>(from);
}

/// To a tensor of any float type.
template <class Value>
__device__ void write_element(const HeadTensor& to, int64_t offset, Value value) {
  char* at = to.data + offset;
  if (to.dtype == DType::f64) *reinterpret_cast<f64*>(at) = value;
  if (to.dtype == DType::f32) *reinterpret_cast<f32*>(at) = value;
  if (to.dtype == DType::f16) *reinterpret_cast<f16*>(at) = f16(float(value));
  if (to.dtype == DType::bf16) *reinterpret_cast<bf16*>(at) = bf16(float(value));
}

/// Takes the fastest coordinate off a flat index.
__device__ inline int take_index(int64_t& index, int extent) {
  int taken = index % extent;
  return index /= extent, taken;
}

}  // namespace cudakern::attention
