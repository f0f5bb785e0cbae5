// Powers of two that keep fp16 operands in range, and add no rounding error.
//
//   what                   is scaled
//   a channel of a norm    by about its gain or shift; the weights' column has the inverse
//   a row of weights       by its largest element
//   a pair's channels      likewise, once they are normalised, if they may then be small
//   a channel of a or b    by the size that its weights predict. Where the gates, the mask or x
//                          make that wrong, each of its rows is rescaled: see peaks.hpp
//
// A projection's results are scaled back at once, and the contraction's in the output stage.
#pragma once

#include "pairwise/tensors.hpp"

namespace cudakern::pairwise {

struct Scale {
  /// fp16's top exponent, 15, is kept free for values that round up.
  static constexpr int kTopExponent = 14;
  /// This leaves headroom for a normalised value, which is below the square root of the width.
  static constexpr int kChannelExponent = 8;

  float factor, inverse;

  /// The factor maps `size` into [2^exponent, 2^(exponent + 1)), as far as normal floats allow.
  __device__ explicit Scale(float size, int exponent = kTopExponent) {
    int biased = min(max(__float_as_int(size) >> 23 & 0xff, exponent + 1), 253);
    factor = __int_as_float((254 + exponent - biased) << 23);
    inverse = __int_as_float((biased - exponent) << 23);
  }

  static __device__ Scale of_channel(float gain, float shift) {
    return Scale(fmaxf(fabsf(gain), fabsf(shift)), kChannelExponent);
  }
};

}  // namespace cudakern::pairwise
