// The C++ type of each DType that kernels compute in.
#pragma once

#include "core/problem.hpp"
#include "cutlass/bfloat16.h"
#include "cutlass/half.h"

namespace cudakern {

using f16 = cutlass::half_t;
using bf16 = cutlass::bfloat16_t;
using f32 = float;
using f64 = double;

template <class Element>
constexpr DType dtype_of() {
  if constexpr (std::is_same_v<Element, f16>) return DType::f16;
  if constexpr (std::is_same_v<Element, bf16>) return DType::bf16;
  if constexpr (std::is_same_v<Element, f32>) return DType::f32;
  if constexpr (std::is_same_v<Element, f64>) return DType::f64;
}

}  // namespace cudakern
