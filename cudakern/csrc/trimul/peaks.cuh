// Device code that records and reads the rows' peaks: see peaks.hpp.
#pragma once

#include "pairwise/scale.cuh"
#include "trimul/peaks.hpp"

namespace cudakern::trimul {

/// The peaks of one row of x's pairs, which is a row in each plane of a and of b.
class RowPeaks {
 public:
  __device__ RowPeaks(const Peaks& peaks, int64_t item, int row)
      : first_(reinterpret_cast<float*>(peaks.table.data) +
               (item * peaks.rows + row) * peaks.pitch),
        least_(peaks.least) {
    __builtin_assume(__isGlobal(first_));
  }

  /// Non-negative floats have the same order as their bit patterns, so an integer atomic will do.
  __device__ void record(int channel, float size) const {
    atomicMax(reinterpret_cast<int*>(first_ + channel), __float_as_int(size));
  }

  __device__ bool needs_rescale(int channel) const { return is_out_of_range(first_[channel]); }

  __device__ bool any_of_four_needs_rescale(int first_channel) const {
    float4 four = *reinterpret_cast<const float4*>(first_ + first_channel);
    return is_out_of_range(four.x) | is_out_of_range(four.y) | is_out_of_range(four.z) |
           is_out_of_range(four.w);
  }

  __device__ Scale scale(int channel) const {
    return Scale(needs_rescale(channel) ? first_[channel] : 1 << Scale::kTopExponent);
  }

 private:
  static constexpr float kLargest = 65504;

  /// A row with an infinity spoils all of its sums at any scale.
  __device__ bool is_out_of_range(float peak) const {
    return (peak > 0 && peak < least_) || (peak > kLargest && peak < INFINITY);
  }

  float* first_;
  float least_;
};

}  // namespace cudakern::trimul
