// An fp32 value as the sum of two TF32 terms, which hold 22 of its 24 bits.
#pragma once

#include <cstdint>

namespace cudakern::matmul {

struct Terms {
  uint32_t high, low;

  static __device__ __forceinline__ Terms of(uint32_t bits) {
    float value = __uint_as_float(bits), high = __uint_as_float(rounded(bits));
    return {rounded(bits), rounded(__float_as_uint(value - high))};
  }

  /// Whether of() would fail: the value is not finite, or would not be once rounded.
  static __device__ __forceinline__ bool is_extreme(uint32_t bits) {
    return !(fabsf(__uint_as_float(bits)) < 3.4e38f);
  }

  static __device__ __forceinline__ Terms of_any(uint32_t bits) {
    if (!is_extreme(bits)) return of(bits);
    float value = __uint_as_float(bits);
    if (isfinite(value))
      return {bits & kKept, rounded(__float_as_uint(value - __uint_as_float(bits & kKept)))};
    // A high term meets the other operand's low ones, which may be 0 or of either sign. So an
    // infinity goes in the low term, which meets only the high ones.
    return {__float_as_uint(copysignf(1, value)), isnan(value) ? 0x7fc00000 : bits};
  }

 private:
  static constexpr uint32_t kKept = 0xffffe000;

  static __device__ __forceinline__ uint32_t rounded(uint32_t bits) {
    return (bits + 0x1000) & kKept;
  }
};

}  // namespace cudakern::matmul
