// A channel's statistics over some of its values, in a form that keeps a small variance beside a
// large mean. A tensor of them has the shape [parts, channels, 4].
#pragma once

namespace cudakern {

template <class Real>
struct alignas(16) Moments {
  Real count, mean, squares;  // `squares` are those of the distances from the mean
  Real unused;

  static __device__ __forceinline__ Real ratio(Real value, Real count) {
    return sizeof(Real) == 4 ? __fdividef(value, count) : value / count;
  }

  /// From the sums of the values' distances from `origin`, which is one of them, and of the
  /// squares.
  static __device__ __forceinline__ Moments around(Real origin, Real count, Real sum,
                                                   Real squares) {
    if (count == 0) return {};
    Real offset = ratio(sum, count), rest = squares - sum * offset;
    return {count, origin + offset, rest < 0 ? 0 : rest};
  }

  /// Those of both sets together.
  __device__ __forceinline__ Moments operator+(const Moments& other) const {
    Real total = count + other.count, share = total > 0 ? ratio(other.count, total) : 0;
    Real gap = other.mean - mean;
    return {total, mean + gap * share, squares + other.squares + gap * share * count * gap};
  }
};

}  // namespace cudakern
